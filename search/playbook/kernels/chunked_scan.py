"""The scan of Mamba-2, whose decay is one number for each head, in Triton."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._formulas import softplus as smooth
from ._launch import SHAPES_ONLY, check_operands, launcher, vector
from ._operators import head_rows
from ._sequences import check_shapes
from ._triton import card_of, early, load_floats, on_device_of, power_of_two, take_turn

LARGEST_STATE = 256


@triton.jit
def decay_kernel(
    decays, step, step_b, step_t, step_h, a, bias, length, heads, least, most, SOFTPLUS: tl.constexpr,
    CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """The steps of one chunk of one head, and the logarithm of the decay since the chunk began."""
    take_turn(EARLY)
    program, chunks, offsets = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK), tl.arange(0, CHUNK)
    row, head, t = program // chunks // heads, program // chunks % heads, program % chunks * CHUNK + offsets
    steps = load_floats(step + row * step_b + t * step_t + head * step_h, t < length)
    if bias is not None:
        steps += tl.load(bias + head).to(tl.float32)
    if SOFTPLUS:
        steps = smooth(steps)
    if least is not None:
        steps = tl.where(steps < least, least, steps)
    if most is not None:
        steps = tl.where(steps > most, most, steps)
    steps = tl.where(t < length, steps, 0.0)  # So the state passes through the padding unchanged.
    tl.store(decays + program * 2 * CHUNK + offsets, steps)
    tl.store(decays + (program * 2 + 1) * CHUNK + offsets, tl.cumsum(steps * tl.load(a + head).to(tl.float32), 0))


@triton.jit
def chunked_scan_kernel(
    out, last, x, x_b, x_t, x_h, b, b_b, b_t, b_g, c, c_b, c_t, c_g, decays, skip, first, length, heads,
    SHARING: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, NARROW: tl.constexpr, STATES: tl.constexpr,
    COLUMNS: tl.constexpr, CHUNK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, held in registers. Within a chunk the scan is a masked attention."""
    take_turn(EARLY)
    line = (tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)).to(tl.int64)
    row, head = line // heads, line % heads
    offsets, n = tl.arange(0, CHUNK), tl.arange(0, STATES)
    column = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state_at, held = (line * WIDTH + column) * SIZE + n[:, None], (n[:, None] < SIZE) & (column < WIDTH)
    state = tl.zeros((STATES, COLUMNS), tl.float32)
    if first is not None:
        state = load_floats(first + state_at, held)
    x += row * x_b + head * x_h
    b += row * b_b + head // SHARING * b_g
    c += row * c_b + head // SHARING * c_g
    decays += line * tl.cdiv(length, CHUNK) * 2 * CHUNK
    out += (row * length * heads + head) * WIDTH
    kind: tl.constexpr = tl.bfloat16 if NARROW else tl.float32
    PRECISION: tl.constexpr = "tf32" if NARROW else "tf32x3" if STATES <= 128 else "ieee"  # Split, they would spill.
    for chunk in range(tl.cdiv(length, CHUNK)):
        t = (chunk * CHUNK + offsets).to(tl.int64)
        shared, own = (t[:, None] < length) & (n[None, :] < SIZE), (t[:, None] < length) & (column < WIDTH)
        keys = tl.load(b + t[:, None] * b_t + n[None, :], shared, 0.0).to(kind)
        queries = tl.load(c + t[:, None] * c_t + n[None, :], shared, 0.0).to(kind)
        inputs = tl.load(x + t[:, None] * x_t + column, own, 0.0).to(kind)
        steps, fallen = tl.load(decays + offsets), tl.load(decays + CHUNK + offsets)
        whole = tl.load(decays + 2 * CHUNK - 1)
        decays += 2 * CHUNK
        between = tl.exp(tl.where(offsets[:, None] >= offsets[None, :], fallen[:, None] - fallen[None, :], -1e30))
        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * between * steps[None, :]
        y = tl.dot(queries, state.to(kind), input_precision=PRECISION) * tl.exp(fallen)[:, None]
        y = tl.dot(scores.to(kind), inputs, y, input_precision=PRECISION)
        if skip is not None:
            y += inputs.to(tl.float32) * tl.load(skip + head).to(tl.float32)
        tl.store(out + t[:, None] * heads * WIDTH + column, y, own)
        lasting = (inputs.to(tl.float32) * (steps * tl.exp(whole - fallen))[:, None]).to(kind)
        state = tl.dot(tl.trans(keys), lasting, state * tl.exp(whole), input_precision=PRECISION)
    tl.store(last + state_at, state, held)


@launcher
def chunked_scan(
    x: Tensor,
    step: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    softplus: bool = False,
    least: float | None = None,
    most: float | None = None,
    wide: bool = False,
    *,
    chunk: Literal[0, 16, 32, 64] = 0,
    columns: Literal[0, 16, 32, 64] = 0,
    warps: Literal[0, 4, 8] = 0,
    stages: Literal[1, 2, 3] = 2,
) -> tuple[Tensor, Tensor]:
    """With s = softplus(step + bias), clamped: h = exp(s a) h + s x b, and y = h . c + skip x, token by token.

    x is [batch, tokens, heads, width], step [batch, tokens, heads], b and c [batch, tokens, groups, size], and a, skip
    and bias [heads]. Returns y, in float32 if `wide`, and the last h, [batch, heads, width, size]. The size is at most
    256. Two launches, whose products use the tensor cores in bfloat16, and otherwise up to a size of 128.
    """
    check_operands(x, step, a, b, c, skip, bias, state)
    (batch, length, heads, width), (groups, size) = x.shape, b.shape[2:]
    states = (batch, heads, width, size)
    check_shapes(step=(step, x.shape[:3]), b=(b, (batch, length, groups, size)), c=(c, b.shape), state=(state, states))
    if not groups or heads % groups or size > LARGEST_STATE:
        raise ValueError(f"{heads} heads cannot share {groups} groups of {size} states.")
    out = x.new_empty(x.shape, dtype=torch.float32 if wide else x.dtype)
    last = x.new_empty(states, dtype=torch.float32)
    if SHAPES_ONLY.get() or not last.numel():
        return out, last
    # float16 would overflow where the model's float32 does not.
    is_narrow, deep = x.dtype == b.dtype == c.dtype == torch.bfloat16, max(16, power_of_two(size))
    room = (2048 if not is_narrow else 8192 if card_of(x).generation >= 9 else 4096) // deep
    usual = 64 if is_narrow and (card_of(x).generation == 9 or deep <= 32) else 32  # More would spill.
    tokens = max(16, min(int(chunk or usual), power_of_two(length), room))
    filling = [count for count in (32, 64) if batch * heads * width // count >= 0.9 * card_of(x).processors]
    wanted = int(columns) or max(filling, default=16)
    across = max(16, min(wanted, power_of_two(width), room))
    decays = last.new_empty((batch * heads * -(-length // tokens), 2, tokens))
    with on_device_of(x):
        decay_kernel[(len(decays),)](
            decays, step, *step.stride(), vector(a, heads), vector(bias, heads), length, heads, least, most, softplus,
            tokens, num_warps=1, **early(x),
        )  # fmt: skip
        chunked_scan_kernel[(batch * heads * -(-width // across),)](
            out, last, *head_rows(x), *head_rows(b), *head_rows(c), decays, vector(skip, heads),
            state if state is None else state.contiguous(), length, heads, heads // groups, width, size, is_narrow,
            deep, across, tokens, num_warps=warps or (4 if is_narrow or deep <= 32 else 8), num_stages=stages,
            **early(x),
        )  # fmt: skip
    return out, last
