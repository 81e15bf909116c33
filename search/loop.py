"""The search: propose, wait for review if need be, evaluate, and write everything down as it happens."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import is_outage
from kernelgrove.core.types import Edit, Evaluation, Node, Run, Status, Trace
from kernelgrove.search import judge
from kernelgrove.search.bandit import Patience
from kernelgrove.search.briefs import brief_for
from kernelgrove.search.forest import Forest
from kernelgrove.search.profiles import Profiler
from kernelgrove.search.proposers.base import Proposer
from kernelgrove.search.proposers.batch import several
from kernelgrove.search.proposers.paid import Paid, Retired
from kernelgrove.search.scheduler import Job, Scheduler
from kernelgrove.storage.store import Store

POLL_SECONDS = 0.25


def search(
    store: Store,
    run: Run,
    trace: Trace,
    proposers: Sequence[Proposer],
    evaluator: judge.Evaluates,
    profiler: Profiler | None = None,
    patience: Patience | None = None,
    devices: Callable[[], int] = lambda: 1,
) -> None:
    """Grows every target's tree from what the store holds, until the gains or the budget end or a stop is requested."""
    plant_roots(store, run.id, trace)
    try:
        _Search(store, run, trace, proposers, evaluator, profiler, patience or Patience.on(trace.device)).go(devices)
    finally:
        for proposer in proposers:
            if isinstance(proposer, Paid):
                proposer.close()


def plant_roots(store: Store, run: str, trace: Trace) -> None:
    planted = {node.target for node in store.summaries(run)}
    for target in trace.targets:
        if target.name not in planted:
            original = Edit(Candidate(target.source), "original", "Original", "The model's own code.")
            store.add_node(run, target.name, None, original, unique=True)


class _Search:
    """Only this thread writes results, so a job that Ctrl-C cuts short leaves no false verdict behind."""

    def __init__(
        self,
        store: Store,
        run: Run,
        trace: Trace,
        proposers: Sequence[Proposer],
        evaluator: judge.Evaluates,
        profiler: Profiler | None,
        patience: Patience,
    ) -> None:
        self.store, self.run, self.evaluator, self.profiler = store, run.id, evaluator, profiler
        self.forest = Forest(store, run.id, trace, {p.name for p in proposers if isinstance(p, Paid)})
        self.scheduler = Scheduler(store, self.forest, proposers, patience)
        self.seconds_left = run.settings.minutes * 60 - store.searched_seconds(run.id)
        self.running: list[Job] = []
        self.results: queue.SimpleQueue[tuple[Job, Any]] = queue.SimpleQueue()
        self.shown: tuple[Status, str] | None = None
        self.retired: set[str] = set()
        self.profiled = {node.id for node in self.forest.best.values()}

    def go(self, devices: Callable[[], int]) -> None:
        seen = None
        while True:
            began, request, in_time = time.monotonic(), self.store.requested(self.run), self.seconds_left > 0
            count = devices()
            self.forest.refresh()
            news = seen != (self.forest.revision, request, in_time, count, len(self.running))
            while news and request in (None, "resume") and (job := self.scheduler.next(self.running, in_time, count)):
                self.start(job)
            seen = self.forest.revision, request, in_time, count, len(self.running)
            if ending := self.ending(request, in_time):
                self.store.log(self.run, f"The search ended: {ending}.")
                return
            self.show(request == "pause")
            counts = bool(self.running) and request != "pause"
            self.take_all()
            spent = (time.monotonic() - began) * counts
            self.seconds_left -= spent
            self.store.heartbeat(self.run, spent)

    def ending(self, request: str | None, in_time: bool) -> str:
        """Unless it is told to stop, it waits for work on this machine, and for a model if a person asked for that."""
        if request == "stop":
            return "it was asked to stop" if self.results.empty() else ""
        if request == "pause" or any(not job.is_paid for job in self.running):
            return ""
        if not in_time:
            return "" if any(job.errand for job in self.running) else "its time is up"
        if self.running or self.forest.review.waiting():
            return ""
        limit = self.forest.review.settings.iterations
        if limit is not None and sum(record.tries.total() for record in self.forest.records.values()) >= limit:
            return "its iterations are spent"
        return "no target is gaining any more"

    def show(self, paused: bool) -> None:
        doing = [f"{job.proposer.name} edits" if job.proposer else "evaluating" for job in self.running]
        words = sorted({f"{verb} {job.node.target}" for verb, job in zip(doing, self.running, strict=True)})
        if waiting := len(self.forest.review.waiting()):
            words.append(f"{waiting} {'edit waits' if waiting == 1 else 'edits wait'} for approval")
        message = "; ".join(words)
        status: tuple[Status, str] = ("paused" if paused else "searching", message[:1].upper() + message[1:])
        if status != self.shown:
            self.store.set_status(self.run, *status)
            self.shown = status

    def start(self, job: Job) -> None:
        forest = self.forest
        work: Callable[[], Any]
        if job.proposer:
            brief = brief_for(forest.trace, forest.review, forest.nodes, job.node.id)
            work = (
                partial(several, job.proposer, brief, job.size)
                if job.size > 1
                else partial(job.proposer.propose, brief)
            )
        else:
            target, trusted = forest.nesting.targets[job.node.target], forest.review.is_trusted(job.node.id)
            work = partial(judge.evaluate, self.evaluator, target, forest.nodes[job.node.id], trusted)

        def report() -> None:
            try:
                self.results.put((job, work()))
            except BaseException as error:
                self.results.put((job, error))

        self.running.append(job)
        # A pool's threads are joined at exit, which would make Ctrl-C wait for a model.
        threading.Thread(target=report, daemon=True, name=f"search-{job.node.id}").start()

    def take_all(self) -> None:
        """The trees are read again once for all that has arrived, so the more that is, the less each costs."""
        arrived = []
        with suppress(queue.Empty):
            arrived.append(self.results.get(timeout=POLL_SECONDS))
            arrived += [self.results.get_nowait() for _ in range(self.results.qsize())]
        for job, result in sorted(arrived, key=lambda pair: isinstance(pair[1], BaseException)):
            self.take(job, result)
        if self.profiler and (evaluated := {job.node.target for job, _ in arrived if not job.proposer}):
            self.forest.refresh()
            for name in evaluated:
                self.profile_best(self.profiler, name)

    def profile_best(self, profiler: Profiler, name: str) -> None:
        """A profile holds the card, which a fit needs. Only a model has a use for one of unfitted code."""
        forest, best = self.forest, self.forest.nodes[self.forest.best[name].id]
        if best.id not in self.profiled and (forest.paid or not forest.awaits_fit(name)):
            self.profiled.add(best.id)
            target, trusted = forest.nesting.targets[name], forest.review.is_trusted(best.id)
            judge.ask_for_profile(self.store, profiler, target, best, trusted)

    def take(self, job: Job, result: Evaluation | Edit | list[Edit] | BaseException | None) -> None:
        self.running.remove(job)
        if isinstance(result, Evaluation):
            self.evaluated(self.forest.nodes[job.node.id], result)
        elif isinstance(result, Exception) and job.proposer and not is_outage(result):
            self.failed(job, job.proposer, result)
        elif isinstance(result, BaseException):
            raise result
        elif not result:
            self.scheduler.finished(job, None)
        else:
            for edit in result if isinstance(result, list) else [result]:
                node = self.store.add_node(self.run, job.node.target, job.node.id, edit, unique=True)
                duplicate = node.id in self.forest.nodes
                self.scheduler.finished(job, None if duplicate else node.id, duplicate=duplicate)

    def failed(self, job: Job, proposer: Proposer, error: Exception) -> None:
        if not isinstance(error, Retired):
            self.store.log(self.run, f"{job.node.target}: {proposer.name} made no edit. {str(error) or repr(error)}")
            self.scheduler.finished(job, None, failed=True)
        elif proposer.name not in self.retired:
            self.store.log(self.run, str(error))
            self.retired.add(proposer.name)
            self.scheduler.retire(proposer)

    def evaluated(self, node: Node, evaluation: Evaluation) -> None:
        target = self.forest.nesting.targets[node.target]
        judge.record(self.store, target, node, evaluation)
        outcome = judge.outcome_in_words(evaluation).partition("\n")[0]
        if node.parent is None and evaluation.timing:
            self.store.log(self.run, f"{target.name}: its own code takes {evaluation.timing.compared_ms:.4g} ms")
        else:
            self.store.log(self.run, f"{target.name}: {node.edit.title} ({node.edit.author}): {outcome}")
