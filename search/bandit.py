"""Shares the budget among targets and proposers by the gain still to be had, and says when a target is done."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgrove.core.types import Device, Interval
from kernelgrove.profiling.nsight.profile import Bottleneck
from kernelgrove.search.review import Review
from kernelgrove.search.reward import LEAST_WAY
from kernelgrove.search.tree import Tree
from kernelgrove.search.winners import Nesting, saving

NEAR_ROOFLINE = 1.05
_REAL_GAIN = 1.01
_WORTH_TUNING = 0.8
"""New code that comes this near the best may pass it once it is tuned."""
_OVERSHADOWED = 0.05
"""What is left of a target's claim when the plan would not take it even at its roofline."""
_FULL_STAKE = 0.25
"""With less than this share of the model's time still to save, patience shrinks."""
_KNOBS_HELP: dict[Bottleneck, float] = {
    "spills": 2,
    "occupancy": 2,
    "small grid": 2,
    "latency": 2,
    "bandwidth": 0.5,
    "compute": 0.5,
    "launch overhead": 0.5,
}


@dataclass(frozen=True)
class Patience:
    """How many evaluations in a row may bring no real gain. The targets share them by their stakes."""

    free: int
    paid: int = 10

    @classmethod
    def on(cls, device: Device) -> "Patience":
        return cls(free=24 if device.is_gpu else 10)


@dataclass
class Record:
    """How the search of one target has gone."""

    best: Interval = field(default_factory=lambda: Interval(1, 1, 1))
    """The speedup at the last real gain."""
    tries: Counter[str] = field(default_factory=Counter)
    gains: Counter[str] = field(default_factory=Counter)
    free_misses: float = 0
    paid_misses: float = 0


def record_of(tree: Tree, review: Review, paid: set[str]) -> Record:
    """A gain is real if its interval lies wholly above the last. A failure is half a miss: it shows what to avoid."""
    record = Record()
    for node in tree.nodes.values():
        if node.parent is None or not node.outcome:
            continue
        record.tries[node.author] += 1
        speedup = None if review.is_excluded(node.id) else node.speedup
        if speedup and speedup.low > max(record.best.high, record.best.value * _REAL_GAIN):
            record.best, record.free_misses = speedup, 0
            record.gains[node.author] += review.nodes[node.parent].parent is not None  # The first gain is easy.
            record.paid_misses *= node.author not in paid
        elif node.author in paid:
            record.paid_misses += 1 if node.speedup else 0.5
            if speedup and speedup.value > _WORTH_TUNING * record.best.value:
                record.free_misses = max(record.free_misses - 2, 0)
        elif node.author not in ("user", "agent"):
            record.free_misses += 0.5 if node.outcome in ("wrong", "error") else 1
    return record


def stakes(nesting: Nesting, speedups: Mapping[str, float], headrooms: Mapping[str, float]) -> dict[str, float]:
    """For each target, the share of the model's present time that the plan would save if it reached its roofline."""
    now = {name: saving(target, speedups[name]) for name, target in nesting.targets.items()}
    saved, _ = nesting.best(now)
    found = {}
    for name, target in nesting.targets.items():
        way = headrooms[name] / speedups[name]
        if speedups[name] > 1 and way * NEAR_ROOFLINE < 1:  # An edit has passed the roofline, so that was set too low.
            way = LEAST_WAY
        ideal = saving(target, speedups[name] * way)
        gain = max(nesting.best({**now, name: ideal})[0] - saved, _OVERSHADOWED * (ideal - now[name]))
        found[name] = 0 if way <= NEAR_ROOFLINE else gain / max(1 - saved, 0.01)
    return found


def allowance(patience: int, stake: float, all_stakes: float) -> int:
    return math.ceil(patience * (stake / max(all_stakes, _FULL_STAKE)))


def index(stake: float, record: Record, proposer: str, in_flight: int, bottleneck: Bottleneck) -> float:
    """What the next edit is expected to bring: the stake, times this proposer's chance of a gain on this target."""
    chance = (1 + record.gains[proposer]) / (2 + record.tries[proposer] + in_flight)
    weight = _KNOBS_HELP.get(bottleneck, 1) if proposer == "tuner" else 1
    # On a GPU the tuner's first edit chooses among whole kernels, which may help whatever the bottleneck.
    return stake * chance * (weight if record.tries[proposer] else max(weight, 1))
