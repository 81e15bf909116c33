"""A run's trees as the store last showed them."""

from collections import defaultdict

from kernelgrove.core.types import Node, Trace
from kernelgrove.profiling.nsight.profile import Bottleneck
from kernelgrove.search import bandit
from kernelgrove.search.profiles import profile_of
from kernelgrove.search.review import Review
from kernelgrove.search.reward import headroom
from kernelgrove.search.tree import Tree
from kernelgrove.search.winners import Nesting, contenders, speedup
from kernelgrove.storage.store import Store

_HEAD_START = 4
"""The edits that a target gets before its parts are searched too."""


class Forest:
    def __init__(self, store: Store, run: str, trace: Trace, paid: set[str]) -> None:
        self._store, self._run, self.paid = store, run, paid
        self.trace, self.nesting = trace, Nesting(trace.targets)
        self.nodes: dict[int, Node] = {}
        self.revision: object = None
        self.refresh()

    def refresh(self) -> None:
        if (revision := self._store.revision(self._run)) == self.revision:
            return
        self.revision, self.review = revision, Review(self._store, self._run)
        self.nodes.update((node.id, node) for node in self._store.nodes(self._run, after=max(self.nodes, default=0)))
        by_target = defaultdict(list)
        for summary in self.review.nodes.values():
            by_target[summary.target].append(summary)
            known = self.nodes[summary.id]
            if (summary.outcome, summary.reward) != (known.evaluation and known.evaluation.outcome, known.reward):
                self.nodes[summary.id] = self._store.node(summary.id)
        self.trees = {name: Tree(by_target[name], self.review.is_excluded) for name in self.nesting.targets}
        self.roots = {name: by_target[name][0] for name in self.trees}
        edits = [node for node in self.review.nodes.values() if node.parent is not None]
        self.pending = [node for node in edits if not node.outcome and not self.review.is_excluded(node.id)]
        self.evaluated = sum(bool(node.outcome) for node in edits)
        self._bottlenecks: dict[str, Bottleneck] = {}
        self._weigh()

    def _weigh(self) -> None:
        self.best = {name: next(iter(contenders(self.review, name)), root) for name, root in self.roots.items()}
        self.records = {name: bandit.record_of(tree, self.review, self.paid) for name, tree in self.trees.items()}
        speedups = {name: 1 if node.parent is None else speedup(node) for name, node in self.best.items()}
        headrooms = {t.name: headroom(t, self.nodes[self.best[t.name].id].evaluation) for t in self.trace.targets}
        self.stakes = bandit.stakes(self.nesting, speedups, headrooms)
        _, pinned = self.nesting.held(self.review)
        closed = pinned | self._covered()
        self.open_targets = [
            name
            for name, root in self.roots.items()
            if name not in closed and not self.review.is_excluded(root.id) and root.outcome in (None, "timed")
        ]

    def _covered(self) -> set[str]:
        """The parts of a target that is going well. A paid proposer may want them at once, as something smaller."""
        targets, waiting = self.nesting.targets, {node.target for node in self.pending}
        leading = [
            targets[name]
            for name, root in self.roots.items()
            if not self.paid and not self.review.is_excluded(root.id) and name not in self.review.pins
            if self.records[name].tries.total() < _HEAD_START
            if not root.outcome or name in waiting or self.best[name].parent is not None or self.awaits_fit(name)
        ]
        return {name for name, target in targets.items() if any(target.lies_in(outer) for outer in leading)}

    def awaits_fit(self, target: str) -> bool:
        """On a GPU, how the playbook's code fares at its default knobs says little of how it will once fitted."""
        timed = (node for node in self.trees[target].nodes.values() if node.outcome == "timed")
        is_early = self.trace.device.is_gpu and not self.records[target].tries["tuner"]
        return is_early and any(
            node.author == "playbook" and self.nodes[node.id].edit.candidate.knobs for node in timed
        )

    def bottleneck(self, target: str) -> Bottleneck:
        if target not in self._bottlenecks:
            profile = profile_of(self._store, self.nodes[self.best[target].id])
            self._bottlenecks[target] = profile.diagnosis.bottleneck if profile else "unknown"
        return self._bottlenecks[target]
