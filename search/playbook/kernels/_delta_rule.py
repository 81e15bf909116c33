"""The checks that the Triton and the C++ form of the gated delta rule share."""

from typing import Any

import torch
from torch import Tensor

from ._launch import SHAPES_ONLY, check_operands
from ._sequences import Kernel, check_shapes


def apply_rule(
    kernel: Kernel,
    heads: tuple[Tensor, Tensor, Tensor],
    gates: tuple[Tensor, Tensor],
    state: Tensor | None,
    scale: float,
    eps: float | None,
    **knobs: int,
) -> tuple[Tensor, Tensor]:
    """The kernel gets each of `heads` and `gates` with its strides along the batch, the tokens and the heads."""
    (query, key, value), (decay, beta) = heads, gates
    check_operands(*heads, *gates, state)
    (batch, length, count, width), (groups, depth) = value.shape, key.shape[2:]
    keys, states = (batch, length, groups, depth), (batch, count, depth, width)
    check_shapes(query=(query, keys), key=(key, keys), state=(state, states))
    by_channel, scalars = decay.ndim == 4, (batch, length, count)
    check_shapes(decay=(decay, (*scalars, depth) if by_channel else scalars), beta=(beta, scalars))
    if not groups or count % groups:
        raise ValueError(f"{count} value heads cannot share {groups} key heads.")
    out, last = value.new_empty(value.shape), value.new_empty(states, dtype=torch.float32)
    if SHAPES_ONLY.get() or not last.numel():
        return out, last
    fields: list[Any] = []
    for tensor in (*heads, *gates):
        dense = tensor if tensor.ndim == 3 or tensor.stride(3) == 1 else tensor.contiguous()
        fields += (dense, *dense.stride()[:3])
    sizes = (batch, length, count, count // groups, depth, width)
    first = state if state is None else state.contiguous()
    kernel(*fields, first, out, last, *sizes, float(scale), eps is not None, float(eps or 0), by_channel, **knobs)
    return out, last
