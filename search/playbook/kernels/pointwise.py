"""Any short elementwise formula in one pass, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._formulas import apply, steps_of
from ._launch import SHAPES_ONLY, check_operands, launcher
from ._triton import early, load_floats, on_device_of, power_of_two, row_numbers, row_offsets, take_turn


@triton.jit
def pointwise_kernel(
    out, operands, strides, count, middle, inner, width, STEPS: tl.constexpr,
    NAMES: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, NUMBERS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """A tile of the result, whose values stay in registers from the operands' loads to its store."""
    take_turn(EARLY)
    blocks = (width - 1) // COLUMNS + 1  # tl.cdiv would overflow just below 2^31.
    row, exists = row_numbers(tl.program_id(0) // blocks, count, ROWS)
    column = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = exists & (column < width)
    values = ()
    for at in tl.static_range(len(operands)):
        start = row_offsets(row, middle, inner, strides[3 * at], strides[3 * at + 1], strides[3 * at + 2])
        values += (load_floats(operands[at] + start + column * STEPS[at], mask),)
    for at in tl.static_range(len(NAMES)):
        values += (apply(tl.constexpr(NAMES[at]), values[FIRST[at]], values[SECOND[at]], NUMBERS[at]),)
    tl.store(out + row * width + column, values[len(values) - 1], mask)


@launcher
def pointwise(
    formula: str,
    a: Tensor,
    b: Tensor | None = None,
    c: Tensor | None = None,
    d: Tensor | None = None,
    e: Tensor | None = None,
    f: Tensor | None = None,
    g: Tensor | None = None,
    h: Tensor | None = None,
    dtype: str = "float32",
    *,
    values: Literal[0, 256, 1024, 2048, 4096] = 0,
) -> Tensor:
    """A formula such as "-exp(a) * softplus(b + 0.5)" of operands that broadcast, in float32, stored as `dtype`.

    It knows + - * /, the activations, exp, sqrt, rsqrt, tanh, softplus, abs, square, at_least(x, y), at_most(x, y), and
    the roundings half and bfloat16. The result lies in memory as the first operand of its shape does.
    """
    operands = [tensor for tensor in (a, b, c, d, e, f, g, h) if tensor is not None]
    check_operands(*operands)
    steps, shape = steps_of(formula, len(operands)), torch.broadcast_shapes(*(tensor.shape for tensor in operands))
    leader = next((tensor for tensor in operands if tensor.shape == shape and 0 not in tensor.stride()), None)
    kind = getattr(torch, dtype)
    out = a.new_empty(shape, dtype=kind) if leader is None else torch.empty_like(leader, dtype=kind)
    if SHAPES_ONLY.get() or not out.numel():
        return out
    operands = [tensor.expand(shape) for tensor in operands]
    if len(dimensions := _merged(out, operands)) > 4:
        operands = [torch.empty_like(out, dtype=tensor.dtype).copy_(tensor) for tensor in operands]
        dimensions = _merged(out, operands)
    dimensions[:0] = [(1, [0] * len(operands))] * (4 - len(dimensions))
    sizes, strides = [size for size, _ in dimensions], [steps for _, steps in dimensions]
    count, tile = out.numel() // sizes[3], int(values or (1024 if out.numel() > 1 << 17 else 256))
    columns = min(tile, power_of_two(sizes[3]))
    leading = tuple(stride[at] for at in range(len(operands)) for stride in strides[:3])
    with on_device_of(out):
        pointwise_kernel[(-(-count * columns // tile) * -(-sizes[3] // columns),)](
            out, tuple(operands), leading, count, *sizes[1:], tuple(strides[3]), *steps, tile // columns, columns,
            **early(out),
        )  # fmt: skip
    return out


def _merged(out: Tensor, operands: list[Tensor]) -> list[tuple[int, list[int]]]:
    """The result's dimensions as they lie in memory, joined where they can be, with the operands' strides."""
    merged: list[tuple[int, list[int]]] = []
    for dim in sorted((dim for dim in range(out.ndim) if out.shape[dim] > 1), key=out.stride().__getitem__)[::-1]:
        size, strides = out.shape[dim], [tensor.stride(dim) for tensor in operands]
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, strides))
    return merged
