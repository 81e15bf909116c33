"""Plans on trial: each is rendered as the package that would be exported, and run in a worker of its own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from kernelgrove.core.export.package import module_name, render_package
from kernelgrove.core.types import Finish, Interval, Measurement, Node, Plan, Run, Target, Trace, Verdict
from kernelgrove.profiling.model.field import SETUP_SECONDS, Entrant, Served
from kernelgrove.profiling.timer import Rounds
from kernelgrove.profiling.workers import WorkerFailed
from kernelgrove.search.baselines import Baselines, in_words
from kernelgrove.search.review import Review
from kernelgrove.storage.store import Store

PLAIN = Finish()
_DUEL_SECONDS = 1.5
_OVERTIME = 6
"""How many times its length a race may go on, while noise hides whether the first entrant beats the second."""


@dataclass(frozen=True)
class Trial:
    nodes: tuple[Node, ...]
    finish: Finish
    entrant: Entrant

    @property
    def plan(self) -> Plan:
        return Plan(tuple(node.id for node in self.nodes), self.finish)


class Trials:
    def __init__(self, store: Store, run: Run, trace: Trace, baselines: Baselines) -> None:
        self.store, self.run, self.baselines = store, run, baselines
        self.field, self.check = baselines.field, baselines.check
        self.targets = {target.name: target for target in trace.targets}
        self.trains = trace.trains
        self.measurements: dict[str, Measurement] = {}

    def say(self, doing: str) -> None:
        self.store.set_status(self.run.id, "finishing", doing)

    def log(self, text: str) -> None:
        self.store.log(self.run.id, text)

    def ranking(self) -> list[Entrant]:
        """The stock modes, fastest first, once the last has been measured."""
        self.say("Waiting for the stock modes")
        self.baselines.wait()
        return self.baselines.ranking

    def trial(self, nodes: Sequence[Node], finish: Finish = PLAIN, name: str = "", limit: float = 0) -> Trial:
        """Nothing runs until it is first used."""
        review = Review(self.store, self.run.id)
        finish = replace(finish, trains=self.trains and finish.compile == "model")
        package = render_package([review.packaged(self.target(node), node) for node in nodes], finish)
        trusted = all(review.is_trusted(node.id) for node in nodes)
        entrant = Entrant(name or finish_name(finish), "eager", package, trusted, limit or SETUP_SECONDS)
        return Trial(tuple(nodes), finish, entrant)

    def target(self, node: Node) -> Target:
        return self.targets[node.target]

    def paths(self, trial: Trial) -> list[str]:
        return list(dict.fromkeys(path for node in trial.nodes for path in self.target(node).paths))

    def verdict(self, trial: Trial) -> Verdict:
        """On a plain trial: each replaced call inside the running model, and then the model's output."""
        try:
            self.field.start(trial.entrant)
            # To look at logits would be to compute them, and so to go around the fused loss.
            heads = {path for t in self.targets.values() if t.guards.get("loss") for path in t.paths}
            paths = [path for path in self.paths(trial) if path not in heads]
            if not (calls := self.check.calls(trial.entrant, paths)).accepted:
                return calls
            outputs = self.check.outputs(trial.entrant)
        except WorkerFailed as failure:
            return Verdict(False, failure.reason)
        return calls if outputs.accepted else outputs

    def served(self, trial: Trial) -> Served:
        """Raises `WorkerFailed` unless the trial really ran as its plan says."""
        served = self.field.ask(trial.entrant, "served", Served)
        if trial.nodes and not any(served.targets.values()):
            raise WorkerFailed("error", f"Its kernels served no call: {_listed(served.reasons)}")
        if trial.finish.graph and "replayed" not in served.whole_calls:
            raise WorkerFailed("error", f"No graph was replayed: {_listed(served.whole_calls)}")
        return served

    def idle(self, trial: Trial) -> list[Node]:
        """The winners that serve no call of the workload."""
        served = self.field.ask(trial.entrant, "served", Served)
        idle = [node for node in trial.nodes if not served.targets.get(module_name(self.target(node)))]
        for node in idle:
            self.log(f"Left out node {node.id}: it serves no call of {node.target}. {_listed(served.reasons)}")
        return idle

    def replays_whole(self, trial: Trial) -> bool:
        """Where the model's call cannot be captured, only its parts have graphs."""
        try:
            return self.served(trial).whole_calls.keys() == {"replayed"}
        except WorkerFailed:
            return False

    def loose_share(self, trial: Trial) -> float:
        """The most that compiling could take off its time on a GPU."""
        try:
            return self.field.ask(trial.entrant, "loose_share", float)
        except WorkerFailed:
            return 1
        finally:
            trial.entrant.close()  # The profiler leaves its process slower at launching.

    def ready(self, trials: Sequence[Trial]) -> Iterator[Trial]:
        """Sets them up, and yields those that work. Each of the others is recorded as missing."""

        def set_up(entrant: Entrant) -> bool:
            self.say(f"Setting up the model with {entrant.name}")
            try:
                self.served(next(trial for trial in trials if trial.entrant is entrant))
            except WorkerFailed as failure:
                self.fail(entrant, failure)
            return entrant.is_alive

        outcomes = self.field.each(set_up, [trial.entrant for trial in trials])
        return (trial for trial, works in zip(trials, outcomes, strict=True) if works)

    def duel(self, trial: Trial, rival: Entrant, record: bool = True) -> Interval | None:
        """How many times faster it is than its rival, or None if either failed."""
        self.say(f"Timing the model with {trial.entrant.name}")
        try:
            rounds = self.race([trial.entrant, rival], _DUEL_SECONDS)
        except WorkerFailed as failure:
            self.fail(trial.entrant, failure)
            return None
        if record:
            self.record(trial.entrant.measured(rounds))
        return rounds.speedup(trial.entrant.name, rival.name)

    def race(self, entrants: Sequence[Entrant], seconds: float) -> Rounds:
        rounds = self.field.race(entrants, seconds, _OVERTIME * seconds)
        if rounds.spoiled:
            self.log(f"A timing is less certain than usual: {rounds.spoiled}.")
        return rounds

    def fail(self, entrant: Entrant, failure: WorkerFailed) -> None:
        entrant.close()
        self.record(entrant.missing(failure))

    def record(self, measurement: Measurement) -> None:
        if earlier := self.measurements.get(measurement.name):  # A second set-up finds its kernels in the cache.
            measurement = replace(measurement, setup_seconds=earlier.setup_seconds)
        self.measurements[measurement.name] = measurement
        self.store.set_measurement(self.run.id, measurement)
        self.log(f"With {in_words(measurement)}")


def finish_name(finish: Finish) -> str:
    compiled = {"nothing": [], "targets": ["compiled targets"], "model": ["compiled model"]}[finish.compile]
    name = " + ".join(["kernels", *compiled, *(["graph"] if finish.graph else [])])
    return name if finish.mode == "default" else f"{name} ({finish.mode})"


def _listed(reasons: Iterable[str]) -> str:
    return "; ".join(reasons)[:500] or "no patched module was called"
