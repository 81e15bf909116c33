"""Two narrow linear layers with an activation between them, in Triton. The hidden values never leave the registers."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import SHAPES_ONLY, activation_code, check_operands, launcher, vector
from ._triton import activate, card_of, described, early, load_floats, on_device_of, power_of_two, take_turn
from .layer_norm import layer_norm
from .linear import linear

_FUSED, _APART = 1, 2
WIDEST = 256
_TILES = ((64, 64, 4, 2), (64, 32, 4, 3), (128, 64, 4, 2), (128, 64, 8, 3), (64, 128, 4, 2))
"""Rows, hidden values at a time, warps and stages."""


@triton.jit
def _normed(gaps, column, factor, scale, shift, WIDTH: tl.constexpr):
    result = gaps * factor * load_floats(scale + column, column < WIDTH)
    if shift is not None:
        result += load_floats(shift + column, column < WIDTH)
    return result


@triton.jit
def _layer_norm(head, tail, first, rest, scale, shift, eps, WIDTH: tl.constexpr):
    centre = (tl.sum(head.to(tl.float32), 1) + tl.sum(tail.to(tl.float32), 1))[:, None] * (1 / WIDTH)
    near, far = tl.where(first < WIDTH, head - centre, 0.0), tl.where(rest < WIDTH, tail - centre, 0.0)
    factor = tl.rsqrt((tl.sum(near * near, 1) + tl.sum(far * far, 1)) * (1 / WIDTH) + eps).to(tl.float32)[:, None]
    near, far = _normed(near, first, factor, scale, shift, WIDTH), _normed(far, rest, factor, scale, shift, WIDTH)
    return near.to(head.dtype), far.to(tail.dtype)


@triton.jit
def _store(out, sums, place, bias, factor, residual, WIDTH: tl.constexpr):
    column = place[1] + tl.arange(0, sums.shape[1])
    if bias is not None:
        sums += load_floats(bias + column, column < WIDTH)
    if factor is not None:
        sums *= load_floats(factor + column, column < WIDTH)
    if residual is not None:
        sums += residual.load(place)
    out.store(place, sums.to(out.dtype))


@triton.jit
def mlp_kernel(
    out_head, out_tail, x_head, x_tail, up_head, up_tail, down_head, down_tail, residual_head, residual_tail,
    up_bias, down_bias, factor, scale, shift, eps,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr, DEEP: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """ROWS whole rows, DEEP hidden values at a time. A row is two powers of two, so a width of 96 wastes nothing."""
    take_turn(EARLY)
    row = tl.program_id(0) * ROWS
    head, tail = x_head.load([row, 0]), x_tail.load([row, HEAD])
    if scale is not None:
        head, tail = _layer_norm(head, tail, tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL), scale, shift, eps, WIDTH)
    head_sums, tail_sums = tl.zeros((ROWS, HEAD), tl.float32), tl.zeros((ROWS, TAIL), tl.float32)
    for start in range(0, HIDDEN, DEEP):
        hidden = tl.dot(head, up_head.load([start, 0]).T)
        if WIDTH > HEAD:
            hidden = tl.dot(tail, up_tail.load([start, HEAD]).T, hidden)
        if up_bias is not None:
            unit = start + tl.arange(0, DEEP)
            hidden += load_floats(up_bias + unit, (unit < HIDDEN) | (HIDDEN % DEEP == 0))
        hidden = activate(hidden, ACTIVATION).to(head.dtype)
        head_sums = tl.dot(hidden, down_head.load([0, start]).T, head_sums)
        if WIDTH > HEAD:
            tail_sums = tl.dot(hidden, down_tail.load([HEAD, start]).T, tail_sums)
    _store(out_head, head_sums, (row, 0), down_bias, factor, residual_head, WIDTH)
    if WIDTH > HEAD:
        _store(out_tail, tail_sums, (row, HEAD), down_bias, factor, residual_tail, WIDTH)


def _matrix(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1]).contiguous()
    return rows.clone() if rows.data_ptr() % 16 else rows


@launcher
def mlp(
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    factor: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
    *,
    method: Literal[0, 1, 2] = 0,
    tile: Literal[0, 1, 2, 3, 4, 5] = 0,
) -> Tensor:
    """linear(activation(linear(x, up)), down) * factor + residual, in half precision, for rows of up to 256 values.

    With `scale`, x first passes a LayerNorm. `factor` is one row. The result is contiguous, and as wide as x.
    Both widths are multiples of 8. Method 1 is one kernel, and is chosen from Hopper on where its tile fits. 2 is a
    call for each layer.
    """
    check_operands(x, up, up_bias, down, down_bias, factor, residual, scale, shift)
    activation_code(activation)
    hidden, width = len(up), x.shape[-1]
    is_half = x.dtype == up.dtype == down.dtype != torch.float32
    fits = up.shape == (hidden, width) == down.shape[::-1] and not (hidden % 8 or width % 8) and hidden > 0
    if not (is_half and fits) or width > WIDEST:
        raise ValueError(f"{tuple(up.shape)} and {tuple(down.shape)} are no narrow MLP for {x.dtype} {tuple(x.shape)}.")
    out = x.new_empty(x.shape)
    if SHAPES_ONLY.get() or not out.numel():
        return out
    head, card = max(16, power_of_two(width + 1) // 2), card_of(x)
    sides, count = (head, max(16, power_of_two(width - head))), x.numel() // width
    rows, deep, warps, stages = _TILES[(tile or (1 if width <= 128 else 4)) - 1]
    stages = min(stages, (card.shared_bytes // (2 * sum(sides)) - rows - 8) // (2 * deep))
    if (method or (_FUSED if card.generation >= 9 and stages > 0 else _APART)) == _APART:
        normed = x if scale is None else layer_norm(x, scale, shift, eps)
        return linear(linear(normed, up, up_bias, activation), down, down_bias, residual=residual, factor=factor)
    x, up, down = map(_matrix, (x, up, down))
    residual = None if residual is None else _matrix(residual.to(x.dtype).expand(out.shape))
    with on_device_of(x):
        mlp_kernel[(-(-count // rows),)](
            *(described(matrix, rows, side) for matrix in (_matrix(out), x) for side in sides),
            *(described(up, deep, side) for side in sides), *(described(down, side, deep) for side in sides),
            *(None if residual is None else described(residual, rows, side) for side in sides),
            vector(up_bias, hidden), *(vector(item, width) for item in (down_bias, factor, scale, shift)), float(eps),
            width, hidden, activation, rows, *sides, deep, num_warps=warps, num_stages=max(1, stages), **early(x),
        )  # fmt: skip
    return out
