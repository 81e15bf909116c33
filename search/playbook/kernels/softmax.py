"""Softmax, in Triton."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from ._launch import launcher
from ._operators import exponentiate
from ._triton import on_device_of, power_of_two, row_numbers, row_offsets, tile_of

WIDEST_BLOCK = 16384


@triton.jit
def _scores(x, column, width, exists):
    return tl.load(x + column, mask=exists & (column < width), other=float("-inf")).to(tl.float32)


@triton.jit
def softmax_kernel(
    out, out_0, out_1, out_2, x, x_0, x_1, x_2, count, middle, inner, width,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, FITS: tl.constexpr,
):  # fmt: skip
    """A row that fits one block is read once. A longer row is read twice, with a running maximum and sum."""
    row, exists = row_numbers(tl.program_id(0), count, ROWS)
    out += row_offsets(row, middle, inner, out_0, out_1, out_2)
    x += row_offsets(row, middle, inner, x_0, x_1, x_2)
    block = tl.arange(0, BLOCK)[None, :]
    if FITS:
        scores = _scores(x, block, width, exists)
        powers = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
        tl.store(out + block, powers * (1 / tl.sum(powers, 1, keep_dims=True)), mask=exists & (block < width))
    else:
        # The lowest finite value: with -inf, a first block of masked scores would give NaN.
        most = tl.full((ROWS, 1), -3.4028234663852886e38, tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        # Triton 3.6's interpreter cannot run a `for` loop whose bound is an argument.
        done = tl.zeros((), tl.int64)
        while done * BLOCK < width:
            scores = _scores(x, done * BLOCK + block, width, exists)
            new_most = tl.maximum(most, tl.max(scores, 1, keep_dims=True))
            total = total * tl.exp(most - new_most) + tl.sum(tl.exp(scores - new_most), 1, keep_dims=True)
            most = new_most
            done += 1
        while done > 0:  # Backwards, since the last blocks are the likeliest to be in the cache.
            done -= 1
            column = done * BLOCK + block
            powers = tl.exp(_scores(x, column, width, exists) - most)
            tl.store(out + column, powers * (1 / total), mask=exists & (column < width))


def _kernel(*arguments: Any, rows: int, warps: int) -> None:
    count, _, _, width = arguments[8:]
    block = power_of_two(width) if width <= WIDEST_BLOCK else 8192
    programs, rows, warps = tile_of(count, block, rows, warps)
    with on_device_of(arguments[0]):
        softmax_kernel[(programs,)](*arguments, rows, block, width <= block, num_warps=warps)


@launcher
def softmax(x: Tensor, *, rows: Literal[0, 1, 2, 4, 8, 16] = 0, warps: Literal[0, 1, 2, 4, 8, 16] = 0) -> Tensor:
    """Softmax over the last dimension. Rows of up to 16,384 values are read from memory once."""
    return exponentiate(_kernel, x, rows=rows, warps=warps)
