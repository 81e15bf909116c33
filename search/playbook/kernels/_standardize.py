"""Norms of rows that a Triton kernel holds whole."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from ._triton import load_floats


@triton.jit
def standardized(rows, exists, width, eps):
    """LayerNorm without weights. `rows` is zero where a column does not exist."""
    gaps = tl.where(exists, rows - tl.sum(rows, 1, keep_dims=True) / width, 0.0)
    return gaps * tl.rsqrt(tl.sum(gaps * gaps, 1, keep_dims=True) / width + eps).to(tl.float32)


@triton.jit
def rms_normed(rows, weight, column, eps, offset, WIDTH: tl.constexpr):
    """RMSNorm. `rows` is zero beyond WIDTH."""
    rows *= tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) / WIDTH + eps)
    if weight is not None:
        rows *= load_floats(weight + column, column < WIDTH) + offset
    return rows
