"""Judges a result that is random by design, as after dropout or sampling, by its distribution."""

import functools

import torch
from torch import Tensor

from kernelgrove.core.types import Verdict
from kernelgrove.core.verify.tolerance import floor

DRAWS = 24
_ELEMENTS = 1 << 15
_PERMUTATIONS = 20_000
_MARGIN = 1.25


def excerpt(tensor: Tensor) -> Tensor:
    """The same few thousand elements of every draw."""
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= _ELEMENTS:
        return flat
    return flat[torch.randint(len(flat), (_ELEMENTS,), generator=torch.Generator().manual_seed(0)).to(flat.device)]


def is_same_draw(one: Tensor, other: Tensor, draws: Tensor) -> bool:
    """Whether two results lie far closer than independent draws do, because they used the same random numbers."""
    if one.shape != other.shape or not one.is_floating_point() or one.numel() < DRAWS:
        return False
    distances = _distances(torch.cat([torch.stack([excerpt(one), excerpt(other)]).double(), draws.double()]))
    return bool(distances[0, 1] < distances[2, 3:].min() / 4)


def compare_draws(name: str, ours: Tensor, theirs: Tensor) -> Verdict:
    """A permutation test, which holds however the elements depend on each other. Each row is one draw."""
    if ours.shape != theirs.shape:
        return Verdict(False, f"{name} does not keep its shape from one call to the next")
    both = torch.cat([ours, theirs]).cpu()
    distances, sizes = _distances(both), both.double().nan_to_num(0, 0, 0).norm(dim=1)
    sides = _sides(len(ours))
    rounding = 2 * floor(theirs.dtype) * sizes.mean()
    statistics = {
        "distribution": -((sides @ distances) * sides).sum(1),
        "spread from call to call": (sides @ distances.sum(1)).abs() / len(ours),
        "size": (sides @ sizes).abs(),
    }
    for what, values in statistics.items():
        if values[0] > _MARGIN * values[1:].max() + rounding:
            gap = values[0] / (sizes.mean() if what == "size" else distances.mean())
            fault = f"over {len(ours)} calls its {what} differs from the reference's by {gap:.3g} of the usual"
            return Verdict(False, f"{name} is random, and {fault}")
    return Verdict(True, f"{name} is random, and follows the reference's distribution")


def _distances(draws: Tensor) -> Tensor:
    if not draws.is_floating_point():  # Sampled indices are equal or not; none is nearer than another.
        return torch.cdist(draws.double(), draws.double(), p=0).sqrt()
    values = draws.double().nan_to_num(0, 0, 0)
    return torch.cdist(values, values, compute_mode="donot_use_mm_for_euclid_dist")


@functools.cache
def _sides(count: int) -> Tensor:
    """Ways to split the draws in two, as weights of either sign. The first is the true split."""
    order = torch.rand(_PERMUTATIONS, 2 * count, generator=torch.Generator().manual_seed(0)).argsort(1)
    order[0] = torch.arange(2 * count)
    return torch.where(order < count, 1.0, -1.0).double() / count
