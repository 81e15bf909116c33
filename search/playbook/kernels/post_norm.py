"""The norm of a branch, its residual sum, and the RMSNorm of that sum, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import check_operands, launcher, vector
from ._norm import WIDEST_BLOCK
from ._rows import alike, over_rows
from ._standardize import rms_normed, standardized
from ._triton import early, load_floats, on_device_of, power_of_two, row_numbers, row_offsets, take_turn, tile_of


@triton.jit
def post_norm_kernel(
    summed, summed_0, summed_1, summed_2, out, out_0, out_1, out_2,
    x, x_0, x_1, x_2, residual, residual_0, residual_1, residual_2,
    count, middle, inner, WIDTH: tl.constexpr, weight, next_weight, bias, eps, offset,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A row is read once, and stays in registers through both norms."""
    take_turn(EARLY)
    row, exists = row_numbers(tl.program_id(0), count, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = exists & (column < WIDTH)
    values = load_floats(x + row_offsets(row, middle, inner, x_0, x_1, x_2) + column, mask)
    before = load_floats(residual + row_offsets(row, middle, inner, residual_0, residual_1, residual_2) + column, mask)
    if bias is None:
        values = rms_normed(values, weight, column, eps, offset, WIDTH)
    else:
        values = standardized(values, mask, WIDTH, eps) * (load_floats(weight + column, column < WIDTH) + offset)
        values += load_floats(bias + column, column < WIDTH)
    total = (values + before).to(summed.dtype.element_ty)
    tl.store(summed + row_offsets(row, middle, inner, summed_0, summed_1, summed_2) + column, total, mask=mask)
    if out is not None:
        result = rms_normed(tl.where(mask, total.to(tl.float32), 0.0), next_weight, column, eps, offset, WIDTH)
        tl.store(out + row_offsets(row, middle, inner, out_0, out_1, out_2) + column, result, mask=mask)


def _kernel(*arguments: Any, rows: int, warps: int) -> None:
    count, _, _, width = arguments[16:20]
    programs, rows, warps = tile_of(count, power_of_two(width), rows, warps)
    with on_device_of(arguments[0]):
        post_norm_kernel[(programs,)](*arguments, rows, power_of_two(width), num_warps=warps, **early(arguments[0]))


@launcher
def post_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    next_weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    bias: Tensor | None = None,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> tuple[Tensor, Tensor | None]:
    """residual + rms_norm(x, weight, eps, offset), and with `next_weight` the RMSNorm of that sum, in one pass.

    With `bias`, the first norm is a LayerNorm.
    """
    check_operands(x, residual, weight, next_weight, bias)
    if (width := x.shape[-1]) > WIDEST_BLOCK or x.shape != residual.shape:
        raise ValueError(f"Expected rows of at most {WIDEST_BLOCK} values, and a residual of the same shape.")
    x, residual, summed = alike(x, residual)
    out = None if next_weight is None else torch.empty_like(summed)
    settings = vector(weight, width), vector(next_weight, width), vector(bias, width), float(eps), float(offset)
    over_rows(_kernel, (summed, out), (x, residual), *settings, rows=rows, warps=warps)
    return summed, out
