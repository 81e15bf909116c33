"""Scaled dot-product attention in Triton, for what torch's does slowly or not at all."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ._flash import flash_kernel, span_kernel
from ._launch import SHAPES_ONLY, check_operands, launcher, vector
from ._one_query import is_one_query, one_query
from ._operators import attention_result, head_rows
from ._prompt import prompt
from ._query_kernels import join_kernel
from ._triton import card_of, early, is_movable, on_device_of, power_of_two, shared_bytes

WIDEST_HEAD = 256
_FILLS_THE_CARD = 256
GENERAL, TORCH, PROMPT = 1, 2, 3
_LITTLE_WORK = 1 << 26
_ABSENT = (None, 0, 0, 0)


@launcher
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    cap: float | None = None,
    sinks: Tensor | None = None,
    *,
    method: Literal[0, 1, 2, 3] = 0,
    rows: Literal[0, 16, 32, 64, 128] = 0,
    key_block: Literal[0, 32, 64, 128] = 0,
    splits: Literal[0, 1, 2, 4, 8, 16, 32] = 0,
) -> Tensor:
    """F.scaled_dot_product_attention with enable_gqa, on [batch, heads, length, size], for sizes up to 256.

    `sinks` holds one more score for each head, which takes part in the softmax and has no value.

    With `cap`, the scaled scores become cap * tanh(scores / cap) before the mask. Keys before the first and after the
    last that a block of queries sees are skipped. A few queries split the keys among programs. The result's
    `transpose(1, 2)` is contiguous. Methods: 0 chooses from the shape, and 1 is the general kernel. Where there is
    neither mask nor cap, 2 is torch's, and 3 is a kernel for long prompts on Hopper.
    """
    if sinks is not None:
        check_operands(getattr(q, "x", q), sinks := vector(sinks, q.shape[1]))
    if is_one_query(q, k, v, causal):
        return one_query(q, k, v, mask, scale, cap, key_block, splits, sinks)
    q = q() if callable(q) else q  # See `deferred_rope`.
    if not isinstance(k, Tensor):  # Under a graph, a cache of fixed size hands out its keys together with their mask.
        k, v, mask = k.for_attention(v, mask, causal)
    out = attention_result(q, k, v, mask)
    batch, heads, length, size = q.shape
    _, kv_heads, keys, value_size = v.shape
    if max(size, value_size) > WIDEST_HEAD or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"Expected queries, keys and values of one dtype, with heads of at most {WIDEST_HEAD}.")
    if SHAPES_ONLY.get() or not out.numel():
        return out
    if not keys:
        return out.zero_()
    scale = size**-0.5 if scale is None else float(scale)
    way = GENERAL if mask is not None or cap or sinks is not None else method or _likeliest(q, keys)
    if way == PROMPT and scale > 0 and len(k) == len(v) == batch and is_movable(out, q, k, v):
        with on_device_of(q):
            prompt(out, q, k, v, causal, scale, rows, key_block)
        return out
    if way != GENERAL:
        with torch.no_grad(), torch.autocast("cuda", enabled=False):
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=heads > kv_heads)
        return mixed if mixed.transpose(1, 2).is_contiguous() else out.copy_(mixed)

    group, wide, value_wide = heads // kv_heads, max(16, power_of_two(size)), max(16, power_of_two(value_size))
    operands = (*head_rows(q), *head_rows(k.expand(batch, -1, -1, -1)), *head_rows(v.expand(batch, -1, -1, -1)))
    unit = math.gcd(16, size, value_size, *(item for item in operands if isinstance(item, int)))
    is_ragged = unit < 4 or (mask is not None and keys % 16 > 0)
    tall, block, warps, stages = _tile(q, length * group, max(wide, value_wide), is_ragged, rows, key_block)
    programs = batch * kv_heads * -(-length * group // tall)
    # Joining costs a launch, which only a long row of keys makes up for.
    parts: int = splits or (max(1, min(_FILLS_THE_CARD // programs, keys // 256, 32)) if keys > 512 else 1)
    parts = min(parts, max(1, 8 * _FILLS_THE_CARD // programs))
    shares, moments = out, None
    if parts > 1:
        shares, moments = (q.new_empty(batch * length * heads, parts, n, dtype=torch.float32) for n in (value_size, 2))
    with on_device_of(q):
        masks = (*_ABSENT, *_ABSENT) if mask is None else _masks(mask.expand(batch, heads, length, keys), causal)
        flash_kernel[(programs * parts,)](
            shares, moments, sinks, *operands, *masks, length, keys, parts, scale,
            float(cap) if cap else None, kv_heads, group, size, value_size, causal, tall, block, wide, value_wide,
            unit if unit < 16 else 1, num_warps=warps, num_stages=stages, **early(q),
        )  # fmt: skip
        if moments is not None:
            join_kernel[(len(shares),)](out, shares, moments, parts, value_size, power_of_two(parts), value_wide, False)
    return out


def _likeliest(q: Tensor, keys: int) -> int:
    return GENERAL if q.numel() * keys <= _LITTLE_WORK else TORCH


def _tile(q: Tensor, count: int, wide: int, is_ragged: bool, rows: int, key_block: int) -> tuple[int, int, int, int]:
    """Rows, keys, warps and stages, cut down to what fits in registers and in shared memory."""
    is_float = q.dtype is torch.float32
    rows = min(rows or 64, max(16, power_of_two(count)), 16 if is_float else 16384 // wide)
    is_hopper = card_of(q).generation >= 9  # Its tensor cores read the keys from shared memory, not from registers.
    is_narrow = wide <= (128 if is_hopper and not is_ragged else 64)  # Ragged rows take a pointer for each value.
    key_block = key_block or (128 if rows == 16 else 64 if is_narrow else 32)
    key_block = min(key_block, max(16, (2048 if is_float else 16384) // wide))
    spare = shared_bytes(q) - rows * (wide + key_block) * 4
    stages = max(1, min(3, spare // (key_block * (2 * wide * q.element_size() + 4 * rows))))
    return rows, key_block, 8 if rows * wide >= 16384 or rows == 128 or is_float else 4, stages


def _masks(mask: Tensor, causal: bool) -> tuple[Tensor | int | None, ...]:
    """The mask and, where a launch to find them pays, the spans of keys that it shows. Each comes with its strides."""
    batch, heads, length, keys = mask.shape
    mask, *strides = head_rows(mask.view(torch.int8) if mask.dtype is torch.bool else mask)
    if causal or length * keys <= 4096 or keys <= 256:
        return (mask, *strides, *_ABSENT)
    distinct = [size if stride else 1 for size, stride in zip((batch, heads, length), strides, strict=True)]
    spans = mask.new_empty((*distinct, 2), dtype=torch.int32)
    span_kernel[(spans.numel() // 2,)](spans, mask, *strides, *distinct[1:], keys, min(power_of_two(keys), 2048))
    return (mask, *strides, *head_rows(spans.expand(batch, heads, length, 2)))
