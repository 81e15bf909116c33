"""What the Triton kernels share: addressing rows, the activations, and sizing a launch."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools
from contextlib import AbstractContextManager
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor


def on_device_of(tensor: Tensor) -> AbstractContextManager[None]:
    """Triton launches on the current device, wherever the tensors are. The index -1 of a CPU tensor changes nothing."""
    return torch.cuda.device(tensor.get_device())


class Card(NamedTuple):
    generation: int
    """The major compute capability: 8 for Ampere and Ada, 9 for Hopper."""
    processors: int
    shared_bytes: int
    """The most that one program may use."""


_ASSUMED = Card(8, 108, 163 << 10)


def card_of(tensor: Tensor) -> Card:
    """With no card, an A100."""
    return _card(tensor.get_device()) if tensor.is_cuda else _ASSUMED


@functools.cache
def _card(index: int) -> Card:
    card = torch.cuda.get_device_properties(index)
    return Card(card.major, card.multi_processor_count, card.shared_memory_per_block_optin)


def shared_bytes(tensor: Tensor) -> int:
    return card_of(tensor).shared_bytes


def early(tensor: Tensor) -> dict[str, bool]:
    """Keywords for a kernel that begins with `take_turn(EARLY)`. From Hopper on, it overlaps the one before."""
    is_able = card_of(tensor).generation >= 9
    return {"EARLY": is_able, "launch_pdl": is_able}


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """Waits for the kernel before, and lets the next one start. No load or store may come before it."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def is_movable(*tensors: Tensor | None) -> bool:
    """By Hopper's tensor memory accelerator, which wants dense rows that start at multiples of 16 bytes."""

    def fits(tensor: Tensor) -> bool:
        *outer, last = zip(tensor.shape, tensor.stride(), strict=True)
        is_aligned = tensor.data_ptr() % 16 == 0 and all(size == 1 or (step and not step % 8) for size, step in outer)
        is_countable = tensor.numel() > 0 and max(tensor.shape) < 2**31
        return tensor.element_size() == 2 and last[1] == 1 and is_aligned and is_countable

    return all(fits(tensor) for tensor in tensors if tensor is not None)


def described(tensor: Tensor, *block: int) -> TensorDescriptor:
    strides = list(tensor.stride())
    for dim in reversed(range(tensor.dim() - 1)):  # torch leaves any stride on a size of 1, but all must be aligned.
        if tensor.shape[dim] == 1:
            strides[dim] = strides[dim + 1] * tensor.shape[dim + 1] + 7 & -8
    return TensorDescriptor(tensor, list(tensor.shape), strides, list(block))


def power_of_two(size: int) -> int:
    """The least that is no smaller than `size`. Triton's own function takes microseconds."""
    return 1 << max(size - 1, 0).bit_length()


def tile_of(count: int, block: int, rows: int, warps: int) -> tuple[int, int, int]:
    """Programs, rows in a program and warps, for `count` rows of `block` columns. A knob of 0 is chosen here."""
    # Narrow rows share a program, once there are enough of them to fill the card.
    rows = rows or max(1, min(2048 // block, power_of_two(count // 512)))
    rows = min(rows, max(1, 16384 // block))
    return -(-count // rows), rows, warps or max(1, min(4, rows * block // 256), min(16, rows * block // 1024))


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
def _sigmoid(x, SCALE: tl.constexpr):
    """Of SCALE * x. A squared reciprocal root is two instructions, where a quotient is several."""
    root = tl.rsqrt(1 + tl.exp2(x * (-1.4426950408889634 * SCALE)))
    return root * root


@triton.jit
def _gelu(x):
    """Within 1e-6, in a third of the instructions of erf: the polynomial is a fit of log2 of the normal tail."""
    size = tl.minimum(tl.abs(x), 16.0, propagate_nan=tl.PropagateNan.ALL)
    tail = -0.459368184 + size * (-0.0523880661 + size * (0.00730068062 + size * -0.000502870996))
    return tl.maximum(x, 0.0) - size * tl.exp2(-1 + size * (-1.15107016 + size * tail))


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    """Sigmoids stand in for tanh, since they saturate where a quotient of exponentials would overflow."""
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = _sigmoid(x, 1.0)
    elif ACTIVATION == "silu":
        x = x * _sigmoid(x, 1.0)
    elif ACTIVATION == "gelu":
        x = _gelu(x)
    elif ACTIVATION == "gelu_tanh":
        x = x * _sigmoid(x + 0.044715 * x * x * x, 1.5957691216057308)
    elif ACTIVATION == "quick_gelu":
        x = x * _sigmoid(x, 1.702)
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
