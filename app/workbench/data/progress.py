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

    A leader is chosen as a winner is.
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
        gain = node.speedup
        if node.parent is not None and gain and gain.low > 1 and gain.cautious > to_beat.get(node.target, 1):
            to_beat[node.target] = gain.cautious
            line.append(Step(seconds, dollars, candidates, gain.value))
    return {target: [*line, Step(seconds, dollars, candidates, line[-1].speedup)] for target, line in steps.items()}
