"""Presents tensors of any rank and strides to a kernel as dense rows under three strided dimensions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._launch import SHAPES_ONLY


def over_rows(
    kernel: Callable[..., None],
    outputs: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    *settings: Any,
    **knobs: int,
) -> None:
    """Calls `kernel(*rows, count, middle, inner, width, *settings, **knobs)`, unless there is nothing to compute.

    All tensors have the leading dimensions of the first output. `rows` holds each in turn, with its three strides.
    Row r lies at the index (r // (middle * inner), r // inner % middle, r % inner).
    """
    first = outputs[0]
    assert first is not None
    if SHAPES_ONLY.get() or not first.numel():
        return
    tensors = [*outputs, *inputs]
    plan = _plan(first.shape, *[None if t is None else t.stride() for t in tensors])
    if plan is None:
        dense = [t if t is None or t.is_contiguous() else t.new_empty(t.shape) for t in outputs]
        over_rows(kernel, dense, [_copy(t) for t in inputs], *settings, **knobs)
        for output, result in zip(outputs, dense, strict=True):
            if output is not None and result is not None:
                output.copy_(result)
        return
    arguments: list[Any] = [*plan]
    arguments[:-4:4] = tensors
    kernel(*arguments, *settings, **knobs)


def alike(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of an elementwise operator, broadcast, and room for its result."""
    dtype = first.dtype if first.dtype == second.dtype else torch.result_type(first, second)
    if first.shape == second.shape:
        return first, second, torch.empty_like(first, dtype=dtype)
    wide_first, wide_second = torch.broadcast_tensors(first, second)
    leader = second if second.shape == wide_second.shape else wide_first
    return wide_first, wide_second, torch.empty_like(leader, dtype=dtype)


def _copy(tensor: Tensor | None) -> Tensor | None:
    # `contiguous` would keep any stride that a last dimension of size 1 has.
    return None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=1024)
def _plan(shape: Sequence[int], *strides: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """A kernel's first arguments, with 0 in each tensor's place, or None if a copy is needed.

    Leading dimensions are merged where they can be, and ordered as they lie in the first tensor.
    """
    *leading, width = shape or (1,)
    if width > 1 and any(stride is not None and stride[-1] != 1 for stride in strides):
        return None
    dimensions = [(n, [s[d] if s else 0 for s in strides]) for d, n in enumerate(leading) if n > 1]
    merged: list[tuple[int, list[int]]] = []
    for size, steps in sorted(dimensions, key=lambda dimension: -dimension[1][0]):
        if merged and merged[-1][1] == [step * size for step in steps]:
            size *= merged.pop()[0]
        merged.append((size, steps))
    if len(merged) > 3:
        return None
    merged += [(1, [0] * len(strides))] * (3 - len(merged))
    (outer, middle, inner), steps_by_dimension = zip(*merged, strict=True)
    rows = [field for steps in zip(*steps_by_dimension, strict=True) for field in (0, *steps)]
    return (*rows, outer * middle * inner, middle, inner, width)
