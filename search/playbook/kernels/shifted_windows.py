"""Attention inside the shifted windows of an image, in Triton. Tokens stay where they are in the image."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import SHAPES_ONLY, launcher
from ._triton import card_of, early, load_floats, on_device_of, power_of_two, take_turn
from ._windows import attended, check_windows, cosine_terms, dense_rows


@triton.jit
def _pixel(window, token, LAYOUT: tl.constexpr):
    """Where a window's token lies in the image, and across which of the image's edges the shift has carried it."""
    across: tl.constexpr = LAYOUT[1] // LAYOUT[3]
    if LAYOUT[6]:
        y = window // across + token // LAYOUT[3] * (LAYOUT[0] // LAYOUT[2]) + LAYOUT[4]
        x = window % across + token % LAYOUT[3] * across + LAYOUT[5]
    else:
        y = window // across * LAYOUT[2] + token // LAYOUT[3] + LAYOUT[4]
        x = window % across * LAYOUT[3] + token % LAYOUT[3] + LAYOUT[5]
    return y % LAYOUT[0] * LAYOUT[1] + x % LAYOUT[1], 2 * (y // LAYOUT[0]) + x // LAYOUT[1]


@triton.jit
def window_terms_kernel(
    terms, bias, bias_0, bias_1, bias_2, index, entries, mask, mask_0, mask_1, mask_2, mask_3, fill,
    HEADS: tl.constexpr, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Sixteen rows of all that is added to one head's scores in one window, padded so that they load as vectors."""
    take_turn(EARLY)
    tokens: tl.constexpr = LAYOUT[2] * LAYOUT[3]
    square = (tl.program_id(0) // (COLUMNS // 16)).to(tl.int64)
    window, head = (square // HEADS).to(tl.int32), square % HEADS
    row, key = tl.program_id(0) % (COLUMNS // 16) * 16 + tl.arange(0, 16)[:, None], tl.arange(0, COLUMNS)[None, :]
    exists = (row < tokens) & (key < tokens)
    if index is None:
        total = load_floats(bias + head * bias_0 + row * bias_1 + key * bias_2, exists)
    else:
        entry = tl.load(index + row * tokens + key, mask=exists, other=0)
        entry += tl.where(entry < 0, entries, 0)
        is_inside = (entry >= 0) & (entry < entries)
        total = tl.load(bias + entry * bias_0 + head * bias_1, mask=is_inside, other=float("nan")).to(tl.float32)
    if mask is not None:
        total += load_floats(mask + square // HEADS * mask_0 + head * mask_1 + row * mask_2 + key * mask_3, exists)
    total += tl.where(_pixel(window, row, LAYOUT)[1] == _pixel(window, key, LAYOUT)[1], 0.0, fill)
    tl.store(terms + (square * COLUMNS + row) * COLUMNS + key, tl.where(key < tokens, total, float("-inf")))


@triton.jit
def shifted_windows_kernel(
    out, q, q_0, q_1, q_2, k, k_0, k_1, k_2, v, v_0, v_1, v_2, terms, batch, scale, cosine, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, LAYOUT: tl.constexpr, PERIOD: tl.constexpr, IMAGES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """ROWS queries of one head and window, in IMAGES images, which share their addresses, bias and mask."""
    take_turn(EARLY)
    tokens: tl.constexpr = LAYOUT[2] * LAYOUT[3]
    windows: tl.constexpr = LAYOUT[0] * LAYOUT[1] // tokens
    blocks: tl.constexpr = (tokens + ROWS - 1) // ROWS
    program = tl.program_id(0) // blocks
    head, window, first = (
        (program % HEADS).to(tl.int64),
        program // HEADS % windows,
        program // (HEADS * windows) * IMAGES,
    )
    row, key = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    depth = tl.arange(0, DEEP)[None, :]
    asking, asked = _pixel(window, row, LAYOUT)[0].to(tl.int64), _pixel(window, key[:, None], LAYOUT)[0].to(tl.int64)
    q += asking // tokens * q_0 + head * q_1 + asking % tokens * q_2 + depth
    k += asked // tokens * k_0 + head * k_1 + asked % tokens * k_2 + depth
    v += asked // tokens * v_0 + head * v_1 + asked % tokens * v_2 + depth
    out += (asking * HEADS + head) * SIZE + depth
    added = tl.load(terms + ((window % PERIOD * HEADS + head) * COLUMNS + row) * COLUMNS + key[None, :])
    for step in range(IMAGES):
        start, exists = tl.minimum(first + step, batch - 1).to(tl.int64) * windows, depth < SIZE
        queries = tl.load(q + start * q_0, mask=exists & (row < tokens), other=0.0)
        keys = tl.load(k + start * k_0, mask=exists & (key[:, None] < tokens), other=0.0)
        values = tl.load(v + start * v_0, mask=exists & (key[:, None] < tokens), other=0.0)
        result = attended(queries, keys, values, added.to(tl.float32), scale, cosine, head, eps)
        tl.store(out + start * (tokens * HEADS * SIZE), result, mask=exists & (row < tokens))


@launcher
def shifted_windows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    layout: Sequence[int],
    index: Tensor | None = None,
    mask: Tensor | None = None,
    fill: float = 0.0,
    scale: float | None = None,
    cosine: Tensor | None = None,
    eps: float = 0.0,
    grid: bool = False,
    *,
    images: Literal[0, 1, 2, 4, 8, 16] = 0,
    stages: Literal[1, 2, 3] = 2,
) -> Tensor:
    """`window_attention` of images that were neither rolled nor cut into windows, and whose result is not either.

    q, k, v and the result are [windows, heads, tokens, size], but hold the pixels in the order of the image. `layout`
    is the height and width of the image, of a window, and of the shift. With `index`, `bias` is a table of [entries,
    heads]. `mask` is for one image. `fill` is added between tokens that only the shift has brought together.
    With `grid`, a window's tokens are spread evenly over the image.
    """
    check_windows(q, k, v, bias, mask, cosine)
    (count, heads, tokens, size), (height, width, tall, wide, down, right) = q.shape, layout
    is_cut = min(height, width, tall, wide) > 0 and not height % tall and not width % wide and tall * wide == tokens
    windows = height * width // tokens if is_cut else 0
    if not is_cut or count % windows or k.shape != q.shape or not (0 <= down < tall and 0 <= right < wide):
        raise ValueError(f"The layout {tuple(layout)} does not fit windows of shape {tuple(q.shape)}.")
    if index is not None and (index.numel(), index.device, bias.shape[1:]) != (tokens**2, q.device, (heads,)):
        raise ValueError(f"A table {tuple(bias.shape)} and an index {tuple(index.shape)} do not fit {tuple(q.shape)}.")
    out = q.new_empty(count, tokens, heads, size)
    if SHAPES_ONLY.get() or not out.numel():
        return out.transpose(1, 2)
    columns, deep, batch = max(16, power_of_two(tokens)), max(16, power_of_two(size)), count // windows
    rows, period = min(columns, 4096 // columns), windows if fill or mask is not None else 1
    programs = windows * heads * -(-tokens // rows)
    together = int(images) or min(8, power_of_two(batch), power_of_two(batch * programs // (8 * card_of(q).processors)))
    terms = q.new_empty((period * heads, columns, columns), dtype=torch.promote_types(q.dtype, bias.dtype))
    table = bias.expand(1, heads, tokens, tokens)[0] if index is None else bias[..., None]
    mask = None if mask is None else mask.expand(windows, heads, tokens, tokens)
    with on_device_of(q):
        window_terms_kernel[(len(terms) * columns // 16,)](
            terms, table, *table.stride(), None if index is None else index.contiguous(), len(table),
            mask, *((0,) * 4 if mask is None else mask.stride()), float(fill), heads, (*layout, grid), columns,
            **early(q),
        )  # fmt: skip
        shifted_windows_kernel[(programs * -(-batch // together),)](
            out, *dense_rows(q), *dense_rows(k), *dense_rows(v), terms, batch, size**-0.5 if scale is None else scale,
            *cosine_terms(cosine, eps, heads), heads, size, (*layout, grid), period, together, rows, columns, deep,
            num_warps=4 if columns <= 64 else 8, num_stages=stages if columns <= 64 else 1, **early(q),
        )  # fmt: skip
    return out.transpose(1, 2)
