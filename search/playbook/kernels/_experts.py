"""The checks that the Triton and the C++ forms of routing and of the experts share."""

import torch
from torch import Tensor

from ._launch import SHAPES_ONLY, activation_code, check_operands
from ._sequences import Kernel, check_shapes


def choose(
    kernel: Kernel, logits: Tensor, count: int, normalize: bool, wide: bool, **knobs: int
) -> tuple[Tensor, Tensor]:
    check_operands(logits)
    *leading, width = logits.shape
    if not 0 < count <= width:
        raise ValueError(f"Cannot choose {count} of {width} experts.")
    shares = logits.new_empty((*leading, count), dtype=torch.float32 if wide else logits.dtype)
    indices = logits.new_empty(shares.shape, dtype=torch.int64)
    if not SHAPES_ONLY.get() and logits.numel():
        kernel(shares, indices, logits.contiguous(), logits.numel() // width, count, width, normalize, **knobs)
    return shares, indices


def mix(
    kernel: Kernel,
    x: Tensor,
    indices: Tensor,
    shares: Tensor,
    weights: tuple[Tensor, Tensor | None, Tensor],
    activation: str,
    **knobs: int,
) -> Tensor:
    gate, up, down = weights
    check_operands(x, shares, *weights)
    activation_code(activation)
    (tokens, width), (count, inner, _) = x.shape, gate.shape
    check_shapes(gate=(gate, (count, inner, width)), up=(up, gate.shape), down=(down, (count, width, inner)))
    check_shapes(indices=(indices, (tokens, shares.shape[-1])), shares=(shares, indices.shape))
    if indices.dtype not in (torch.int32, torch.int64) or indices.device != x.device:
        raise ValueError(f"Expected integer indices on {x.device}, not {indices.dtype} on {indices.device}.")
    if any(weight is not None and weight.dtype != x.dtype for weight in weights):
        raise ValueError(f"Expected weights of the input's dtype, {x.dtype}.")
    out = x.new_empty(x.shape)
    if not SHAPES_ONLY.get() and tokens:
        kernel(out, x.contiguous(), indices.contiguous(), shares.contiguous(), *weights, activation, **knobs)
    return out
