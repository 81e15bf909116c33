"""Decides what the search does next. It starts nothing and waits for nothing."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from kernelgrove.search import bandit
from kernelgrove.search.forest import Forest
from kernelgrove.search.playbook.fitter import is_fit
from kernelgrove.search.proposers.base import Proposer
from kernelgrove.search.proposers.paid import Paid
from kernelgrove.search.tree import Family
from kernelgrove.storage.records import Summary
from kernelgrove.storage.store import Store

REPAIRS = 2
"""How often a model may mend a failed edit of its own."""
STRIKES = 3
"""After this many duplicates a proposer is done with a family, and after this many errors in a row with a target."""
_WAYS_ROUND = 3
"""The edits that a free proposer may make of a failed one, such as by dropping an entry."""
_DETOUR = 0.3
"""An edit of anything but the best code must first make up the difference."""
_LEAST_STAKE = 0.01
"""Other recipes and knobs gain a fraction of the stake, which below this no timing of the whole model could show."""
_GPU_JOBS = 3


@dataclass(frozen=True)
class Job:
    """The evaluation of a node, or a proposer's edit of it."""

    node: Summary
    proposer: Proposer | None = None
    errand: str = ""
    """Names a job that is done once in the life of the run: an opening move, or a person's order."""
    size: int = 1
    """How many edits the proposer is asked for."""

    @property
    def is_paid(self) -> bool:
        return isinstance(self.proposer, Paid)


class Scheduler:
    def __init__(self, store: Store, forest: Forest, proposers: Sequence[Proposer], patience: bandit.Patience) -> None:
        self._store, self._forest, self._patience = store, forest, patience
        self._paid = [proposer for proposer in proposers if isinstance(proposer, Paid)]
        self._free = [proposer for proposer in proposers if not isinstance(proposer, Paid)]
        self._unfinished = [(proposer, node) for proposer in self._paid for node in proposer.unfinished()]
        self._errands: set[tuple[int, str]] = set()
        self._ordered: set[int] = set()
        self._dry: Counter[tuple[str, int]] = Counter()
        self._errors: Counter[tuple[str, str]] = Counter()

    def next(self, running: Sequence[Job], in_time: bool, devices: int) -> Job | None:
        """What a person or an agent asked for is done even when the time or the iterations are spent."""
        review, limit = self._forest.review, self._forest.review.settings.iterations
        pending, begun = self._forest.pending, self._forest.evaluated
        evaluating = {job.node.id for job in running if not job.proposer}
        runnable = [node for node in pending if node.id not in evaluating and review.may_run(node.id)]
        if limit is not None and begun + len(evaluating) >= limit:
            runnable = [node for node in runnable if self._was_asked_for(node)]
        elif not in_time:
            runnable = [node for node in runnable if self._was_asked_for(node) or self._is_too_good_to_drop(node)]
        each = _GPU_JOBS if self._forest.trace.device.is_gpu else 1
        room = each * devices - sum(job.size for job in running if not job.is_paid)
        local = room > 0
        if runnable and local:
            return Job(runnable[0])
        if order := self._order(running, local):
            return order
        # A target that is being timed is owed its first edit, or smaller and quicker ones would take every iteration.
        promised = begun + len(pending) + sum(job.size for job in running if job.proposer or job.errand)
        if not in_time or (limit is not None and promised >= limit):
            return None
        if opening := self._opening(running):
            return opening if local else None
        # An evaluation is far quicker than a call, so a model waits to hear how the openings and its own edits fared.
        opened = not any(job.errand.startswith("opening") for job in running)
        unheard = {node.author for node in pending if review.may_run(node.id)}
        paid = [p for p in self._paid if opened and p.name not in unheard and self._has_room(p, running)]
        job = self._resumed(paid) or self._expansion(
            [*paid, *(self._free if local else ())], running, each * (devices - 1)
        )
        if job and job.proposer and job.proposer.name == "tuner" and devices > 1:
            share = math.ceil(room / len(self._forest.open_targets))
            return replace(job, size=min(share, share if limit is None else limit - promised))
        return job

    def finished(self, job: Job, made: int | None, *, duplicate: bool = False, failed: bool = False) -> None:
        """Takes note of a proposal that gave the node `made`, a duplicate, an error, or nothing."""
        assert job.proposer
        name, family = job.proposer.name, self._forest.review.origin(job.node.id).id
        self._errors[name, job.node.target] = self._errors[name, job.node.target] + 1 if failed else 0
        if made is None and not failed:
            self._dry[name, family] += 1 if duplicate else STRIKES
        if made is not None and job.errand.startswith("order"):
            self._ordered.add(made)
        if job.errand and (made is not None or job.errand.startswith("opening") or job.is_paid):
            self._close_errand(job.node.id, job.errand)

    def retire(self, proposer: Proposer) -> None:
        self._paid = [other for other in self._paid if other is not proposer]
        self._free = [other for other in self._free if other is not proposer]

    def _was_asked_for(self, node: Summary) -> bool:
        approved = self._forest.review.is_approved(node.id) and node.author != "tuner"
        return approved or node.author in ("user", "agent") or node.id in self._ordered

    def _is_too_good_to_drop(self, node: Summary) -> bool:
        """Nearly all of a target's gain comes from the playbook's first edit, and from fitting that."""
        is_first = node.author == "playbook" and not self._forest.records[node.target].tries["playbook"]
        return is_first or is_fit(node)

    def _has_room(self, proposer: Paid, running: Sequence[Job]) -> bool:
        return sum(job.proposer is proposer for job in running) < proposer.parallel

    def _is_due(self, node: int, errand: str, running: Sequence[Job]) -> bool:
        if (node, errand) not in self._errands and self._store.attachment(node, errand) is not None:
            self._errands.add((node, errand))
        return (node, errand) not in self._errands and all((j.node.id, j.errand) != (node, errand) for j in running)

    def _close_errand(self, node: int, errand: str) -> None:
        self._store.attach(node, errand, "")

    def _order(self, running: Sequence[Job], local: bool) -> Job | None:
        """A branch is one more edit of that node, by a model if there is one. So is a hint, for a model only."""
        review = self._forest.review
        for number, decision in enumerate(review.decisions):
            node, errand = review.nodes[decision.node], f"order {number}"
            if decision.action not in ("branch", "hint") or not node.outcome or review.is_excluded(node.id):
                continue
            if not self._is_due(node.id, errand, running):
                continue
            if self._paid:
                if self._has_room(self._paid[0], running):
                    return Job(node, self._paid[0], errand)
            elif decision.action == "branch" and (able := [p for p in self._free if self._has_more(p, node)]):
                if local:
                    return Job(node, able[0], errand)
            else:
                self._close_errand(node.id, errand)
                text = f"{node.target}: no proposer in this run can act on the {decision.action} at node {node.id}."
                self._store.log(self._forest.nodes[node.id].run, text)
        return None

    def _opening(self, running: Sequence[Job]) -> Job | None:
        """Every target is timed, and gets each free proposer's first edit, before any gets more."""
        for name in self._forest.open_targets:
            root = self._forest.roots[name]
            if not root.outcome:
                if all(job.node.id != root.id for job in running):
                    return Job(root, errand="opening")
                continue
            for proposer in self._free:
                if self._is_due(root.id, errand := f"opening by {proposer.name}", running):
                    return Job(root, proposer, errand)
        return None

    def _resumed(self, paid: Sequence[Paid]) -> Job | None:
        for proposer, node in self._unfinished:
            if proposer in paid and not self._forest.review.is_excluded(node):
                self._unfinished.remove((proposer, node))
                return Job(self._forest.review.nodes[node], proposer)
        return None

    def _expansion(self, proposers: Sequence[Proposer], running: Sequence[Job], spare: int) -> Job | None:
        """`spare` free edits may be under way without counting against patience: they run on further devices."""
        forest, pending, arms = self._forest, self._forest.pending, []
        at_stake = sum(forest.stakes[name] for name in forest.open_targets)
        # A reviewer is shown one edit of a target at a time, since the next depends on how that one fares.
        waiting = {node.target for node in forest.review.waiting() if node.author != "agent"}
        # The second edit depends on how the first fares, too.
        waiting |= {n.target for n in pending if forest.review.may_run(n.id) and not forest.records[n.target].tries}
        for name in (name for name in forest.open_targets if name not in waiting and proposers):
            record, stake, bottleneck = forest.records[name], forest.stakes[name], forest.bottleneck(name)
            for proposer in (p for p in proposers if self._errors[p.name, name] < STRIKES):
                flying = [job.node.id for job in running if job.proposer is proposer and job.node.target == name]
                is_paid, tree = isinstance(proposer, Paid), forest.trees[name]
                if is_paid and (failure := self._to_repair(proposer, name, flying)):
                    return Job(failure, proposer)
                ahead = len(flying) + sum(node.target == name and node.author == proposer.name for node in pending)
                misses = record.paid_misses if is_paid else record.free_misses
                patience = self._patience.paid if is_paid else self._patience.free
                # A free proposer is quick: it has no cause to ask again before its last answer is in the tree.
                owed = ahead if is_paid else max(ahead - spare, 0)
                if misses + owed >= bandit.allowance(patience, stake, at_stake):
                    continue
                if not is_paid and (flying or stake < _LEAST_STAKE or self._is_fitting(name, running)):
                    continue
                if node := tree.select(proposer.name, partial(self._is_open, proposer), flying):
                    at_best = tree.family(node.id) is tree.family(forest.best[name].id)
                    index = bandit.index(stake, record, proposer.name, ahead, bottleneck) * (1 if at_best else _DETOUR)
                    arms.append((index, Job(node, proposer)))
        return max(arms, key=lambda arm: arm[0])[1] if arms else None

    def _is_fitting(self, target: str, running: Sequence[Job]) -> bool:
        """On a GPU the tuner's first edit chooses the kernels, so what another recipe shows before that is moot."""
        forest = self._forest
        if not forest.trace.device.is_gpu or forest.records[target].tries["tuner"]:
            return False
        tuning = (job.node for job in running if job.proposer and job.proposer.name == "tuner")
        return any(node.target == target for node in (*tuning, *filter(is_fit, forest.pending)))

    def _to_repair(self, proposer: Proposer, target: str, flying: Sequence[int]) -> Summary | None:
        for family in self._forest.trees[target].families:
            node = family.best
            own = family.origin.author == proposer.name and not family.edits[proposer.name] and node.id not in flying
            mendable = node.outcome and 0 < family.failures <= REPAIRS and not self._forest.review.is_excluded(node.id)
            if own and mendable and self._has_more(proposer, node):
                return node
        return None

    def _has_more(self, proposer: Proposer, node: Summary) -> bool:
        family = self._forest.review.origin(node.id).id
        return max(self._dry[proposer.name, family], self._errors[proposer.name, node.target]) < STRIKES

    def _is_open(self, proposer: Proposer, family: Family) -> bool:
        if not self._has_more(proposer, family.best):
            return False
        if family.failures:
            free = not isinstance(proposer, Paid)
            return free and family.failures <= REPAIRS and family.edits[proposer.name] < _WAYS_ROUND
        return True
