"""Scaled dot-product attention, in C++."""

from typing import Literal

import torch
from torch import Tensor

from ._cpp import build
from ._launch import SHAPES_ONLY, check_operands, launcher

_kernel = build(__file__)


@launcher
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    key_block: Literal[0, 32, 64, 128, 256] = 0,
) -> Tensor:
    """F.scaled_dot_product_attention with enable_gqa, on [batch, heads, length, size], by blocks that stay in cache.

    Blocks that `causal` or the mask hides are skipped. The result's `transpose(1, 2)` is contiguous.
    """
    check_operands(q, k, v, None if mask is None or mask.dtype is torch.bool else mask)
    batch, heads, length, size = q.shape
    _, kv_heads, keys, value_size = v.shape
    if not kv_heads or heads % kv_heads or k.shape[1:] != (kv_heads, keys, size):
        raise ValueError(f"Queries {tuple(q.shape)}, keys {tuple(k.shape)} and values {tuple(v.shape)} do not fit.")
    out = q.new_empty((batch, length, heads, value_size)).transpose(1, 2)
    if SHAPES_ONLY.get() or not out.numel():
        return out
    if not keys:
        return out.zero_()
    if k.shape[0] != batch or v.shape[0] != batch:
        k, v = k.expand(batch, -1, -1, -1), v.expand(batch, -1, -1, -1)
    masks = (None, 0, 0, 0) if mask is None else _rows(mask.expand(batch, heads, length, keys))
    operands = (*_rows(out), *_rows(q), *_rows(k), *_rows(v), *masks)
    sizes = (batch, kv_heads, heads // kv_heads, length, keys, size, value_size)
    # Smaller blocks are likelier to be hidden whole by a mask.
    block = -(-key_block // 16) * 16 if key_block > 0 else 128 if mask is None else 64
    _kernel(*operands, *sizes, causal, size**-0.5 if scale is None else float(scale), block)
    return out


def _rows(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """The tensor with dense rows, and its other three strides."""
    outer, middle, inner, step = strides = tensor.stride()
    if step != 1:
        once = tensor[tuple(slice(None if stride else 1) for stride in strides[:3])]  # What is broadcast stays so.
        tensor = once.contiguous().expand(tensor.shape)
        outer, middle, inner, _ = tensor.stride()
    return tensor, outer, middle, inner
