"""Scaling by channel, and adaptive LayerNorm, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from ._launch import ACTIVATIONS, launcher
from ._modulation import modulate
from ._standardize import standardized
from ._triton import (
    activate,
    early,
    load_floats,
    on_device_of,
    power_of_two,
    row_numbers,
    row_offsets,
    take_turn,
    tile_of,
)

_WIDEST_NORM = 16384


@triton.jit
def modulation_kernel(
    out, out_0, out_1, out_2, summed, summed_0, summed_1, summed_2, x, x_0, x_1, x_2,
    factor, factor_0, factor_1, factor_2, addend, addend_0, addend_1, addend_2,
    branch, branch_0, branch_1, branch_2, gate, gate_0, gate_1, gate_2,
    count, middle, inner, width, offset, NORMALIZES: tl.constexpr, eps, ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One tile of activation(norm(x + gate * branch) * (offset + factor) + addend). A norm needs whole rows."""
    take_turn(EARLY)
    blocks = (width - 1) // BLOCK + 1  # tl.cdiv would overflow just below 2^31.
    row, exists = row_numbers(tl.program_id(0) // blocks, count, ROWS)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = exists & (column < width)
    y = load_floats(x + row_offsets(row, middle, inner, x_0, x_1, x_2) + column, mask)
    if branch is not None:
        gates = load_floats(gate + row_offsets(row, middle, inner, gate_0, gate_1, gate_2) + column, mask)
        y += gates * load_floats(branch + row_offsets(row, middle, inner, branch_0, branch_1, branch_2) + column, mask)
        tl.store(summed + row_offsets(row, middle, inner, summed_0, summed_1, summed_2) + column, y, mask=mask)
    if NORMALIZES:
        y = standardized(y, mask, width, eps)
    y *= offset + load_floats(factor + row_offsets(row, middle, inner, factor_0, factor_1, factor_2) + column, mask)
    if addend is not None:
        y += load_floats(addend + row_offsets(row, middle, inner, addend_0, addend_1, addend_2) + column, mask)
    tl.store(out + row_offsets(row, middle, inner, out_0, out_1, out_2) + column, activate(y, ACTIVATION), mask=mask)


def _kernel(*arguments: Any, rows: int, warps: int) -> None:
    count, _, _, width, _, normalizes, _, activation = arguments[28:]
    if normalizes and width > _WIDEST_NORM:
        raise ValueError(f"Rows of {width} values are too wide for this LayerNorm, which takes {_WIDEST_NORM}.")
    block = power_of_two(width) if normalizes else min(power_of_two(width), 512)
    programs, rows, warps = tile_of(count, block, rows, warps)
    with on_device_of(arguments[0]):
        modulation_kernel[(programs * -(-width // block),)](
            *arguments[:-1], ACTIVATIONS[activation], rows, block, num_warps=warps, **early(arguments[0])
        )


@launcher
def scale_add(
    x: Tensor,
    factor: Tensor,
    addend: Tensor | None,
    activation: str = "identity",
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8] = 0,
) -> Tensor:
    """activation(x * factor + addend) in one pass. An image that is scaled by channel comes out channels last."""
    return modulate(_kernel, x, factor, addend, 0, activation, rows=rows, warps=warps)[0]


@launcher
def adaptive_layer_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    offset: float,
    eps: float,
    *,
    rows: Literal[0, 1, 2, 4, 8] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> Tensor:
    """layer_norm(x) * (offset + scale) + shift, reading x from memory once."""
    return modulate(_kernel, x, scale, shift, offset, eps=eps, rows=rows, warps=warps)[0]


@launcher
def add_adaptive_layer_norm(
    x: Tensor,
    gate: Tensor,
    branch: Tensor,
    scale: Tensor,
    shift: Tensor,
    offset: float,
    eps: float,
    *,
    rows: Literal[0, 1, 2, 4, 8] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> tuple[Tensor, Tensor]:
    """The adaptive LayerNorm of x + gate * branch, and that sum, which is never read back from memory."""
    return modulate(_kernel, x, scale, shift, offset, eps=eps, branch=branch, gate=gate, rows=rows, warps=warps)
