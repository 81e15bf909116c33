"""Each target's best result so far, as a run spends time, money and evaluations."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from kernelgrove.storage.records import Summary


@dataclass(frozen=True)
class Step:
    seconds: float
    dollars: float
    candidates: int
    speedup: float


def best_so_far(nodes: Iterable[Summary], began: datetime) -> dict[str, list[Step]]:
    """A step where a target starts, one for each new leader, and one at the run's latest evaluation.

    Like a winner, a leader is chosen by the low end of its interval.
    """
    to_beat: dict[str, float] = {}
    steps: dict[str, list[Step]] = defaultdict(list)
    seconds, dollars, candidates = 0.0, 0.0, 0
    for at, _, node in sorted((node.evaluated, node.id, node) for node in nodes if node.evaluated):
        seconds, dollars = (at - began).total_seconds(), dollars + node.cost
        candidates += node.parent is not None
        line = steps[node.target]
        if not line:
            line.append(Step(seconds, dollars, candidates, 1))
        if node.parent is not None and node.speedup and node.speedup.low > to_beat.get(node.target, 1):
            to_beat[node.target] = node.speedup.low
            line.append(Step(seconds, dollars, candidates, node.speedup.value))
    return {target: [*line, Step(seconds, dollars, candidates, line[-1].speedup)] for target, line in steps.items()}
