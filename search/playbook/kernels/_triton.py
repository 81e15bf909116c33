"""What the Triton kernels share: addressing rows, the activations, and sizing a launch."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from contextlib import AbstractContextManager

import torch
import triton
import triton.language as tl
from torch import Tensor


def on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton launches on the current device, wherever the tensors are. The index -1 of a CPU tensor changes nothing."""
    return torch.cuda.device(tensor.get_device())


def shared_bytes(tensor: Tensor) -> int:
    """The most shared memory that a program may use on the tensor's card. With no card, that of an A100."""
    return (
        torch.cuda.get_device_properties(tensor.device).shared_memory_per_block_optin if tensor.is_cuda else 163 << 10
    )


def power_of_two(size: int) -> int:
    """The least that is no smaller than `size`. Triton's own function takes microseconds."""
    return 1 << max(size - 1, 0).bit_length()


def tile_of(count: int, block: int, rows: int, warps: int) -> tuple[int, int, int]:
    """Programs, rows in a program and warps, for `count` rows of `block` columns. A knob of 0 is chosen here."""
    # Narrow rows share a program, once there are enough of them to fill the card.
    rows = rows or max(1, min(1024 // block, power_of_two(count // 512)))
    rows = min(rows, max(1, 16384 // block))
    return -(-count // rows), rows, warps or max(1, min(16, rows * block // 512))


@triton.jit
def row_numbers(program, count, ROWS: tl.constexpr):
    """A column of 64-bit row numbers, and which of them exist."""
    row = program.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < count


@triton.jit
def row_offsets(row, middle, inner, outer_stride, middle_stride, inner_stride):
    # Triton makes a size of 1 a constant, so dense tensors pay for no division.
    line = row // inner
    plane = line // middle
    return plane * outer_stride + (line - plane * middle) * middle_stride + (row - line * inner) * inner_stride


@triton.jit
def load_floats(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _relu6(x):
    return tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Sigmoids stand in for tanh, since they saturate where a quotient of exponentials would overflow."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "relu6":
        x = _relu6(x)
    elif ACTIVATION == "hardsigmoid":
        x = _relu6(x + 3) * (1 / 6)
    elif ACTIVATION == "hardswish":
        x = x * (_relu6(x + 3) * (1 / 6))
    elif ACTIVATION == "mish":
        power = tl.exp(tl.minimum(x, 20.0))
        x = x * (power * (power + 2) / (power * (power + 2) + 2))
    elif ACTIVATION == "leaky_relu":
        x = tl.where(x < 0, 0.01 * x, x)
    elif ACTIVATION == "leaky_relu_tenth":
        x = tl.where(x < 0, 0.1 * x, x)
    elif ACTIVATION == "leaky_relu_fifth":
        x = tl.where(x < 0, 0.2 * x, x)
    return x
