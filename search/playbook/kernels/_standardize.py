"""LayerNorm without weights, for Triton kernels that make the rows themselves."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl


@triton.jit
def standardized(rows, exists, width, eps):
    """`rows` is zero where a column does not exist."""
    gaps = tl.where(exists, rows - tl.sum(rows, 1, keep_dims=True) / width, 0.0)
    return gaps * tl.rsqrt(tl.sum(gaps * gaps, 1, keep_dims=True) / width + eps).to(tl.float32)
