"""What the norms over the last dimension share: finding one, and taking in the residual sum before it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import Kernel, Tape, alike, is_weight, notes, op, users, value
from kernelgrove.core.tape.regions import ARITHMETIC, Region, regions_around
from kernelgrove.search.playbook.entries import fits_kernel

_MOMENTS = ("mean", "sum", "var", "std", "var_mean", "norm", "normalize", "rms_norm", "layer_norm")
Variants = Callable[[Region], Mapping[Any, Callable[..., torch.Tensor]]]


def find_norms(tape: Tape, variants: Variants, most_weights: int) -> Iterator[tuple[Region, Any]]:
    for anchor in tape.find(*_MOMENTS):
        allowed = {*ARITHMETIC, *_MOMENTS, *(["getitem"] if op(anchor) == "var_mean" else [])}
        for region in regions_around(anchor, allowed, _is_vector, most_weights):
            fits = fits_kernel(region.source, *region.sides) and alike(region.source, region.output)
            if fits and (found := region.identify(variants(region))) is not None:
                yield region, found
                break


def epsilons(region: Region) -> list[float]:
    """Those that the region names, the default of torch's own norms, and the squares of bounds outside the root."""
    named = sorted(constant for constant in region.constants if 0 < constant < 0.1)
    return [*named, 1e-5, *(constant**2 for constant in named if 1e-18 < constant < 1e-9)]


def replace_norm(tape: Tape, region: Region, alone: Kernel, with_sum: Kernel, *args: Any, **kwargs: Any) -> Node:
    """Calls `alone` on the region's source, or `with_sum` on its two terms if it is a sum. Returns that call."""
    total = region.source
    if not _is_residual_sum(total):
        call = tape.add(region.output, alone, total, *args, like=region.output, **kwargs)
        _replace_output(tape, region, call)
        return call
    call = tape.add(total, with_sum, *total.args, *args, like=(value(region.output), value(total)), **kwargs)
    is_kept = not set(users(total)) <= set(region.steps)
    _replace_output(tape, region, tape.item(total, call, 0, region.output), total)
    if is_kept:
        tape.replace(total, summed := tape.item(total, call, 1, total))
        notes(summed).hint = "residual"
    return call


def _is_residual_sum(total: Node) -> bool:
    if op(total) != "add" or total.kwargs or not all(alike(term, total) and fits_kernel(term) for term in total.args):
        return False
    return value(total).ndim != 4 or {*map(op, total.args)} != {"mul"}  # That is how RoPE ends, which its entry needs.


def _replace_output(tape: Tape, region: Region, normed: Node, *others: Node) -> None:
    notes(normed).name = "normed"
    tape.replace(region.output, normed, (*region.steps, *others))


def _is_vector(node: Node, source: Node) -> bool:
    return is_weight(node) and value(node).shape == value(source).shape[-1:]
