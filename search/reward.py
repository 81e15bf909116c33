"""The reward that steers the search. It lies in [0, 1]."""

import math

from kernelgrove.core.types import Evaluation, Target
from kernelgrove.profiling.nsight.diagnosis import relief
from kernelgrove.profiling.nsight.profile import Profile

_RELIEF = 0.05
_CUT = 0.5
_SLOWER = 0.95
_MORE_MEMORY, _NOTICEABLE_BYTES = 1.5, 2**20
LEAST_WAY = 1.25
"""The roofline is an estimate, and a better algorithm can pass it: there is always some way to go."""


def reward(
    target: Target, evaluation: Evaluation, profile: Profile | None = None, parent: Profile | None = None
) -> float:
    """The part of the way to the roofline on a log scale, and a little for relieving the parent's bottleneck."""
    if evaluation.outcome != "timed" or not evaluation.speedup:
        return 0
    if profile and profile.spills and not (parent and parent.spills):
        return 0
    way = math.log(max(headroom(target, evaluation), LEAST_WAY))
    progress = min(math.log(max(evaluation.speedup.value, 1)) / way, 1)
    relieved = min(relief(parent, profile), 1) if parent and profile else 0
    return ((1 - _RELIEF) * progress + _RELIEF * relieved) * _CUT ** len(guardrails(evaluation, profile))


def headroom(target: Target, evaluation: Evaluation | None) -> float:
    """The speedup that would reach the roofline, over the baseline that this evaluation was timed against."""
    timing = evaluation.baseline if evaluation else None
    return (timing.compared_ms if timing else target.eager_ms) / max(target.floor_ms, 1e-6)


def guardrails(evaluation: Evaluation, profile: Profile | None = None) -> list[str]:
    """What is wrong with a right candidate, in words for a prompt. Each halves its reward."""
    faults = []
    if profile and profile.spills:
        faults.append("It spills registers.")
    peak, before = evaluation.peak_bytes or 0, evaluation.baseline_peak_bytes
    if before is not None and peak > _MORE_MEMORY * before + _NOTICEABLE_BYTES:
        faults.append(f"Its peak memory is {peak:,} bytes, against the original's {before:,}.")
    if (worst := evaluation.worst_speedup) and worst < _SLOWER and evaluation.speedup and evaluation.speedup.value > 1:
        faults.append(f"On one recorded shape it runs at {worst:.2f}x the original's speed.")
    return faults
