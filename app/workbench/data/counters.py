"""Kernels' counters, lined up for comparison. `kernels` maps a legend's name to a kernel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelgrove.profiling.nsight.profile import Kernel, Profile


@dataclass(frozen=True)
class Bars:
    labels: list[str]
    series: dict[str, list[float | None]]


@dataclass(frozen=True)
class Roofline:
    intensity: float
    teraflops: float
    roof: tuple[tuple[float, float], ...]


def lined_up(
    kernels: Mapping[str, Kernel], read: Callable[[Kernel], Mapping[str, float | None]], top: int | None = None
) -> Bars:
    """With `top`, only that many of the largest figures."""
    figures = {name: read(kernel) for name, kernel in kernels.items()}
    labels = list(dict.fromkeys(k for each in figures.values() for k, value in each.items() if value is not None))
    if top:
        labels = sorted(labels, key=lambda label: -max(each.get(label) or 0 for each in figures.values()))[:top]
    return Bars(labels, {name: [each.get(label) for label in labels] for name, each in figures.items()})


def rooflines(kernels: Mapping[str, Kernel]) -> dict[str, Roofline]:
    """A kernel that does no arithmetic, or moves nothing through DRAM, has no place on one."""
    lines = {}
    for name, k in kernels.items():
        moved = k.traffic.get("DRAM read", 0) + k.traffic.get("DRAM write", 0)
        if moved and k.ms and k.flops and k.peak_flops_per_second and k.peak_bytes_per_second:
            intensity, ridge = k.flops / moved, k.peak_flops_per_second / k.peak_bytes_per_second
            corners = (min(intensity / 3, 0.3), ridge, max(intensity * 3, 3000))
            roof = tuple((x, min(x, ridge) * k.peak_bytes_per_second / 1e12) for x in corners)
            lines[name] = Roofline(intensity, k.flops / k.ms / 1e9, roof)
    return lines


def counterpart(name: str, profile: Profile) -> int:
    """The place of the slowest kernel of this name, or else of the slowest kernel."""
    kernels = profile.kernels
    return max(range(len(kernels)), key=lambda index: (kernels[index].name == name, kernels[index].ms or 0))
