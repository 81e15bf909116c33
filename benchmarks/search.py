"""Compares the tree search with greedy refinement and random sampling, and a second run with a first.

A space is the playbook's recipes and knobs for a workload's worthiest target. Each candidate is verified and timed
once, and every strategy that reaches it gets that same evaluation. All three begin with the playbook's first edit.

    python -P benchmarks/search.py [--device cuda] [--evaluations 20] [WORKLOAD ...]
"""

import argparse
import itertools
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.names import resolve
from kernelgrove.core.types import Edit, Evaluation, Node, Settings, Target, Trace
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.bandit import Patience
from kernelgrove.search.judge import Evaluates
from kernelgrove.search.loop import search
from kernelgrove.search.memory import Memory
from kernelgrove.search.playbook.proposer import Playbook
from kernelgrove.search.proposers.base import Brief, Proposer
from kernelgrove.search.proposers.tuner import Tuner
from kernelgrove.storage.store import Store

WORKLOADS = ["demo", *map(str, sorted(Path(__file__).with_name("spaces").glob("*.py")))]
SEEDS = range(5)


@dataclass
class Space:
    """It stands in for the evaluator, and measures nothing twice."""

    trace: Trace
    playbook: Proposer
    edit: Callable[[tuple[str, ...] | None], Edit | None]
    evaluator: Evaluates
    measured: dict[str, Evaluation] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.trace.targets[0]

    def evaluate(self, target: Target, candidate: Candidate, *, trusted: bool = True) -> Evaluation:
        if candidate.digest not in self.measured:
            self.measured[candidate.digest] = self.evaluator.evaluate(target, candidate, trusted=trusted)
        return self.measured[candidate.digest]

    def baseline(self, target: Target) -> Evaluation:
        if "" not in self.measured:
            self.measured[""] = self.evaluator.baseline(target)
        return self.measured[""]


def speedup(evaluation: Evaluation | None) -> float:
    return evaluation.speedup.value if evaluation and evaluation.speedup else 0


def product_search(space: Space, store: Store, seed: int, evaluations: int, patience: Patience | None) -> list[float]:
    run = store.create_run(Settings("benchmark", minutes=600, iterations=evaluations, seed=seed))
    store.set_trace(run.id, space.trace)
    search(store, run, space.trace, [Memory(store, run.id), space.playbook, Tuner(seed)], space, patience=patience)
    return [speedup(node.evaluation) for node in store.nodes(run.id)[1:]]


def mcts(space: Space, seed: int, evaluations: int) -> list[float]:
    with tempfile.TemporaryDirectory() as home:
        return product_search(space, Store(Path(home)), seed, evaluations, Patience(free=10**6))


def greedy(space: Space, seed: int, evaluations: int) -> list[float]:
    """The playbook and the tuner take turns, each at the fastest node where it has something left to try."""
    original, now = Edit(Candidate(space.target.source), "original", "", ""), datetime.now(UTC)
    paths = [(Node(0, "", space.target.name, None, original, now, space.baseline(space.target)),)]
    proposers = [space.playbook, Tuner(seed)]
    for number in range(1, evaluations + 1):
        tried = tuple(path[-1] for path in paths)
        by_speed = sorted(paths, key=lambda path: -speedup(path[-1].evaluation))
        offers = (
            (path, proposer.propose(Brief(space.target, space.trace.device, path, tried)))
            for proposer, path in itertools.product(proposers, by_speed)
        )
        known = {node.edit.candidate.digest for node in tried}
        if not (found := next(((p, edit) for p, edit in offers if edit and edit.candidate.digest not in known), None)):
            break
        path, edit = found
        evaluation = space.evaluate(space.target, edit.candidate)
        paths.append((*path, Node(number, "", space.target.name, path[-1].id, edit, now, evaluation)))
        proposers.reverse()
    return [speedup(path[-1].evaluation) for path in paths[1:]]


def sampling(space: Space, seed: int, evaluations: int) -> list[float]:
    """Each entry is in with even odds, and each knob takes any of its values."""
    draw, first = random.Random(seed), space.edit(None)
    assert first
    candidates = {first.candidate.digest: first.candidate}
    for _ in range(20 * evaluations):
        if len(candidates) < evaluations and (
            edit := space.edit(tuple(e for e in first.recipe if draw.random() < 0.5))
        ):
            candidate = edit.candidate.with_knobs({k.name: draw.choice(k.choices) for k in edit.candidate.knobs})
            candidates[candidate.digest] = candidate
    return [speedup(space.evaluate(space.target, candidate)) for candidate in candidates.values()]


def with_memory(space: Space, seed: int) -> tuple[int, int, int | None]:
    """The first run's evaluations in all and up to its winner, and the second run's up to that same result."""
    with tempfile.TemporaryDirectory() as home:
        store = Store(Path(home))
        first = product_search(space, store, seed, 1000, None)
        result = max((n.evaluation for n in store.nodes(store.runs()[0].id)[1:]), key=assured)
        second = product_search(space, store, seed + len(SEEDS), 1000, None)
    reached = next((count for count, value in enumerate(second, 1) if value >= speedup(result)), None)
    return len(first), first.index(speedup(result)) + 1, reached


def assured(evaluation: Evaluation | None) -> float:
    return evaluation.speedup.low if evaluation and evaluation.speedup else 0


def compare(name: str, space: Space, evaluations: int) -> None:
    marks = sorted({1, max(evaluations // 4, 1), max(evaluations // 2, 1), evaluations})
    print(f"\n{name}, {space.target.name}, on {space.trace.device.label}. Best speedup: mean (least to most).\n")
    print("| Evaluations | " + " | ".join(map(str, marks)) + " |\n" + "| --- " * (len(marks) + 1) + "|")
    strategies = {"MCTS": mcts, "greedy": greedy, "random": sampling}
    # Seed by seed, so that a machine whose speed drifts favours none of them.
    runs = [{label: strategy(space, seed, evaluations) for label, strategy in strategies.items()} for seed in SEEDS]
    for label in strategies:
        bests = [[max(run[label][:mark]) for run in runs] for mark in marks]
        cells = [f"{statistics.mean(best):.2f} ({min(best):.2f} to {max(best):.2f})" for best in bests]
        print(f"| {label} | " + " | ".join(cells) + " |", flush=True)
    totals, firsts, seconds = zip(*(with_memory(space, seed) for seed in SEEDS), strict=True)
    print(f"\nBy seed, a first run made {totals} evaluations, and found its winner at {firsts}.")
    print(f"A second run reached that result at {seconds}.")
    widths = [(e.speedup.high - e.speedup.low) / e.speedup.value for e in space.measured.values() if e.speedup]
    print(
        f"{len(space.measured) - 1} candidates were timed; the median interval spans {statistics.median(widths):.1%}."
    )


def measure(workload: str, device: str, evaluations: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Workers(Path(folder)) as workers:
        settings = Settings(resolve(workload), device)
        trace = workers.run("kernelgrove.profiling.trace:trace", Trace, settings, Path(folder), timeout=600)
        workers.use(trace.snapshot)
        trace = replace(trace, targets=trace.targets[:1])
        job = "kernelgrove.search.playbook.rewrite:rewrite_file"
        arguments = trace.targets[0].recording, "triton" if trace.device.is_gpu else "cpp"
        edit = cache(lambda recipe: workers.run(job, Edit | None, *arguments, recipe, timeout=120))
        if edit(None) is None:
            print(f"\n{workload}: the playbook has nothing for {trace.targets[0].name}.")
            return
        evaluator = Evaluator(workers, trace.device, sandbox=True)
        compare(Path(workload).stem, Space(trace, Playbook(workers), edit, evaluator), evaluations)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--evaluations", type=int, default=20)
    options = parser.parse_args()
    for name in options.workloads:
        measure(name, options.device, options.evaluations)
