"""A gated activation with a backward, in Triton."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import triton
import triton.language as tl
from torch import Tensor

from ._gated_training import Gated, gated_gradients
from ._launch import ACTIVATIONS, launcher
from ._training import as_autocast
from ._triton import load_floats, on_device_of, power_of_two, row_numbers, row_offsets
from .gated import gated as _gated


@triton.jit
def _logistic(x):
    """The sigmoid and its slope. Neither cancels, however far from zero."""
    small = tl.exp(-tl.abs(x))
    near_one = 1 / (1 + small)
    return tl.where(x < 0, small * near_one, near_one), small * near_one * near_one


@triton.jit
def _with_slope(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACTIVATION == "relu2":
        value, slope = tl.where(x < 0, 0.0, x * x), tl.where(x < 0, 0.0, 2 * x)
    elif ACTIVATION == "sigmoid":
        value, slope = _logistic(x)
    else:  # x times a distribution function.
        if ACTIVATION == "gelu":
            share, density = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476), 0.3989422804014327 * tl.exp(-0.5 * x * x)
        elif ACTIVATION == "gelu_tanh":
            share, density = _logistic(1.5957691216057308 * (x + 0.044715 * x * x * x))
            density *= 1.5957691216057308 * (1 + 0.134145 * x * x)
        elif ACTIVATION == "quick_gelu":
            share, density = _logistic(1.702 * x)
            density *= 1.702
        else:
            share, density = _logistic(x)
        value, slope = x * share, share + x * density
    return value, slope


@triton.jit
def _gated_backward_kernel(
    of_gate, of_gate_0, of_gate_1, of_gate_2, of_up, of_up_0, of_up_1, of_up_2, again, again_0, again_1, again_2,
    gradient, gradient_0, gradient_1, gradient_2, gate, gate_0, gate_1, gate_2, up, up_0, up_1, up_2,
    count, middle, inner, width, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One tile of both gradients, from one read of each input. The three results have the same strides."""
    blocks = (width - 1) // BLOCK + 1  # tl.cdiv would overflow just below 2^31.
    row, exists = row_numbers(tl.program_id(0) // blocks, count, ROWS)
    column = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = exists & (column < width)
    gradient += row_offsets(row, middle, inner, gradient_0, gradient_1, gradient_2)
    incoming = load_floats(gradient + column, mask)
    ups = load_floats(up + row_offsets(row, middle, inner, up_0, up_1, up_2) + column, mask)
    gates = load_floats(gate + row_offsets(row, middle, inner, gate_0, gate_1, gate_2) + column, mask)
    value, slope = _with_slope(gates, ACTIVATION)
    place = row_offsets(row, middle, inner, of_gate_0, of_gate_1, of_gate_2) + column
    tl.store(of_gate + place, incoming * ups * slope, mask)
    tl.store(of_up + place, incoming * value, mask)
    if again is not None:
        tl.store(again + place, value * ups, mask)


def _kernel(*arguments: Any, tile: int) -> None:
    count, _, _, width, code = arguments[24:]
    rows = tile // (block := min(power_of_two(width), tile))
    grid = (triton.cdiv(count, rows) * triton.cdiv(width, block),)
    with on_device_of(arguments[0]):
        _gated_backward_kernel[grid](*arguments[:-1], ACTIVATIONS[code], rows, block, num_warps=4)


@launcher
def _backward(gradient: Tensor, gate: Tensor, up: Tensor, again: bool, activation: str, tile: int) -> Tensor:
    return gated_gradients(_kernel, gradient, gate, up, again, activation, tile=tile)


def gated(gate: Tensor, up: Tensor, activation: str, *, tile: Literal[512, 1024, 2048, 4096] = 1024) -> Tensor:
    """activation(gate) * up. The backward makes both gradients in one pass, and saves only the inputs."""
    return Gated.apply(gate, up, None, None, activation, (_gated, _backward), (tile,))


def gated_linear(
    gate: Tensor,
    up: Tensor,
    activation: str,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    tile: Literal[512, 1024, 2048, 4096] = 1024,
) -> Tensor:
    """F.linear(activation(gate) * up, weight, bias), which saves a third less for its backward."""
    return Gated.apply(*as_autocast(gate, up, weight, bias), activation, (_gated, _backward), (tile,))
