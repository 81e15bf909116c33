"""A gated activation, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from ._launch import ACTIVATIONS, launcher
from ._operators import multiply_gated
from ._triton import activate, early, load_floats, on_device_of, power_of_two, row_numbers, row_offsets, take_turn


@triton.jit
def gated_kernel(
    out, out_0, out_1, out_2, gate, gate_0, gate_1, gate_2, up, up_0, up_1, up_2,
    count, middle, inner, width, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One tile of activation(gate) * up. Wide rows are split, so that a single token still fills many programs."""
    take_turn(EARLY)
    blocks = (width - 1) // BLOCK + 1  # tl.cdiv would overflow just below 2^31.
    row, exists = row_numbers(tl.program_id(0) // blocks, count, ROWS)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = exists & (column < width)
    gates = load_floats(gate + row_offsets(row, middle, inner, gate_0, gate_1, gate_2) + column, mask)
    ups = load_floats(up + row_offsets(row, middle, inner, up_0, up_1, up_2) + column, mask)
    out += row_offsets(row, middle, inner, out_0, out_1, out_2)
    tl.store(out + column, activate(gates, ACTIVATION) * ups, mask=mask)


def _kernel(*arguments: Any, tile: int, warps: int) -> None:
    count, _, _, width, activation = arguments[12:]
    block = min(power_of_two(width), tile)
    rows = tile // block
    programs = -(-count // rows) * -(-width // block)
    with on_device_of(arguments[0]):
        gated_kernel[(programs,)](
            *arguments[:-1], ACTIVATIONS[activation], rows, block, num_warps=warps, **early(arguments[0])
        )


@launcher
def gated(
    gate: Tensor,
    up: Tensor,
    activation: str,
    *,
    tile: Literal[256, 512, 1024, 2048, 4096] = 1024,
    warps: Literal[1, 2, 4, 8] = 4,
) -> Tensor:
    """activation(gate) * up in one pass. Views cut from a merged projection are read in place."""
    return multiply_gated(_kernel, gate, up, activation, tile=tile, warps=warps)
