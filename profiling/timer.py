"""Times several things in turn, so that drift and noise fall on all alike, and gives every figure an interval."""

import math
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kernelgrove.core.types import Device, Interval, Timing
from kernelgrove.profiling import nvml

CONFIDENCE = 0.99
FEWEST_ROUNDS = 8
"""With fewer, not even the whole range of the samples holds their median at that confidence."""
_ATTEMPTS = 3
# Two processes that run the same code differ a little in every round alike, by where their memory lies.
# More rounds cannot show that, so each ratio's interval is widened by it.
_GPU_BIAS, _CPU_BIAS = 0.01, 0.03


@dataclass(frozen=True)
class Sample:
    """The time of one call."""

    wall_ms: float
    device_ms: float | None = None


@dataclass(frozen=True)
class Rounds:
    samples: Mapping[str, Sequence[Sample]]
    bias: float
    spoiled: str = ""
    """What disturbed even the last attempt."""

    def timing(self, name: str) -> Timing:
        has_device = all(sample.device_ms is not None for sample in self.samples[name])
        return Timing(median(self.times(name, False)), median(self.times(name, True)) if has_device else None)

    def speedup(self, name: str, over: str, *, on_device: bool = False) -> Interval:
        """How many times faster `name` is than `over`, from each round's ratio. It is a win if `low` is above 1."""
        pairs = zip(self.times(over, on_device), self.times(name, on_device), strict=True)
        ratio = median([theirs / ours for theirs, ours in pairs])
        return Interval(ratio.value, ratio.low / (1 + self.bias), ratio.high * (1 + self.bias))

    def times(self, name: str, on_device: bool) -> list[float]:
        return [s.device_ms if on_device and s.device_ms is not None else s.wall_ms for s in self.samples[name]]


def interleave(
    samplers: Mapping[str, Callable[[], Sample]], device: Device, seconds: float, most_rounds: int = 200
) -> Rounds:
    """Takes one sample of each in every round, for about `seconds`, and again if NVML shows a disturbance.

    The caller has warmed the samplers up, and holds `Workers.exclusive`.
    """
    for _ in range(_ATTEMPTS):
        with nvml.watch(device.uuid, ours=len(samplers)) as spoilers:
            samples = _take(samplers, seconds, most_rounds)
        if not spoilers:
            break
    return Rounds(samples, _GPU_BIAS if device.is_gpu else _CPU_BIAS, " and ".join(sorted(spoilers)))


def median(values: Sequence[float]) -> Interval:
    """The median, between the order statistics that hold it whatever the distribution."""
    ordered, count = sorted(values), len(values)
    skipped, below = 0, 1
    while 2 * (below := below + math.comb(count, skipped + 1)) / 2**count <= 1 - CONFIDENCE:
        skipped += 1
    return Interval(statistics.median(ordered), ordered[skipped], ordered[-1 - skipped])


def _take(samplers: Mapping[str, Callable[[], Sample]], seconds: float, most_rounds: int) -> dict[str, list[Sample]]:
    samples: dict[str, list[Sample]] = {name: [] for name in samplers}
    order, end = list(samplers), time.monotonic() + seconds
    for done in range(max(most_rounds, FEWEST_ROUNDS)):
        if done >= FEWEST_ROUNDS and time.monotonic() > end:
            break
        # Each order is followed by its reverse, so nobody gains by going first or by keeping step with a disturbance.
        order = order[::-1] if done % 2 else random.sample(order, len(order))
        for name in order:
            samples[name].append(samplers[name]())
    return samples
