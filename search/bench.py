"""Optimizes many workloads, and scores them as KernelBench does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from kernelgrove.core.errors import BadInput
from kernelgrove.core.types import Run

THRESHOLDS = (0, 1, 1.2, 1.5, 2)
Baseline = Literal["eager", "compile"]
BASELINES: tuple[Baseline, ...] = ("eager", "compile")


def workloads_in(names: Sequence[str]) -> list[str]:
    """A folder stands for the Python files in it."""
    found: list[str] = []
    for name in names:
        files = sorted(str(file) for file in Path(name).glob("[!_.]*.py")) if Path(name).is_dir() else [name]
        if not files:
            raise BadInput(f"{name} holds no Python file.")
        found += files
    return found


def speedup(run: Run, over: Baseline) -> float | None:
    """None unless the run ended with verified kernels. `compile` is the best stock mode, eager where that is faster."""
    result = run.result
    if not result or not result.plan.winners:
        return None
    return (result.eager if over == "eager" else result.stock).wall_ms.value / result.optimized.wall_ms.value


def fast_p(runs: Sequence[Run], over: Baseline) -> dict[float, float]:
    """For each p, the share of all workloads whose kernels are right and more than p times as fast."""
    speedups = [speedup(run, over) or 0 for run in runs]
    return {p: sum(found > p for found in speedups) / len(runs) for p in THRESHOLDS}
