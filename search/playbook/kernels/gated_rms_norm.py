"""RMSNorm times an activated gate, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from ._gated_norm import normalize_gated
from ._launch import ACTIVATIONS, launcher
from ._standardize import rms_normed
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


@triton.jit
def gated_rms_norm_kernel(
    out, out_0, out_1, out_2, x, x_0, x_1, x_2, gate, gate_0, gate_1, gate_2, count, middle, inner,
    WIDTH: tl.constexpr, weight, eps, offset, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Whole rows, held in registers."""
    take_turn(EARLY)
    row, exists = row_numbers(tl.program_id(0), count, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    mask = exists & (column < WIDTH)
    values = load_floats(x + row_offsets(row, middle, inner, x_0, x_1, x_2) + column, mask)
    gates = load_floats(gate + row_offsets(row, middle, inner, gate_0, gate_1, gate_2) + column, mask)
    values = rms_normed(values, weight, column, eps, offset, WIDTH)
    out += row_offsets(row, middle, inner, out_0, out_1, out_2)
    tl.store(out + column, values * activate(gates, ACTIVATION), mask=mask)


def _kernel(*arguments: Any, rows: int, warps: int) -> None:
    count, block = arguments[12], power_of_two(arguments[15])
    programs, rows, warps = tile_of(count, block, rows, warps)
    with on_device_of(arguments[0]):
        gated_rms_norm_kernel[(programs,)](
            *arguments[:-1], ACTIVATIONS[arguments[-1]], rows, block, num_warps=warps, **early(arguments[0])
        )


@launcher
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    activation: str,
    eps: float,
    offset: float = 0.0,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16, 32] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> Tensor:
    """rms_norm(x, weight + offset) * activation(gate) in one pass. It is meant for rows of up to 8,192 values."""
    return normalize_gated(_kernel, x, gate, weight, activation, eps, offset, rows=rows, warps=warps)
