"""The gated delta rule, in Triton: chunks are solved side by side, then one walk carries the state through them."""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._delta_rule import apply_rule
from ._delta_tokens import token_by_token
from ._launch import launcher
from ._triton import early, load_floats, on_device_of, power_of_two, take_turn

_FEW_TOKENS = 8


@triton.jit
def _inverse(lower, i, j, LEVELS: tl.constexpr):
    """Of 1 + lower, from diagonal blocks that double in size. A power series would cancel badly on similar keys."""
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i ^ j == 1, lower, 0.0)
    for level in range(1, LEVELS):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def delta_chunks_kernel(
    query, query_b, query_t, query_h, key, key_b, key_t, key_h, decay, decay_b, decay_t, decay_h,
    beta, beta_b, beta_t, beta_h, squares, factors, length, heads, scale, eps, NORMALIZE: tl.constexpr,
    SHARING: tl.constexpr, DEPTH: tl.constexpr, SLICE: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """What one chunk of one head needs that does not depend on the state: three square matrices and five vectors."""
    take_turn(EARLY)
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    row, head = program // chunks // heads, program // chunks % heads
    offsets = tl.arange(0, CHUNK)
    t = program % chunks * CHUNK + offsets
    query += row * query_b + t[:, None] * query_t + head // SHARING * query_h
    key += row * key_b + t[:, None] * key_t + head // SHARING * key_h
    key_key, query_key = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares, key_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for start in range(0, DEPTH, SLICE):
        d = start + tl.arange(0, SLICE)[None, :]
        q = tl.load(query + d, (t[:, None] < length) & (d < DEPTH), 0.0)
        k = tl.load(key + d, (t[:, None] < length) & (d < DEPTH), 0.0)
        key_key = tl.dot(k, tl.trans(k), key_key)
        query_key = tl.dot(q, tl.trans(k), query_key)
        query_squares += tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)
        key_squares += tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)
    # The norms scale the products, so that q and k are never rounded a second time.
    query_scale, key_scale = tl.zeros((CHUNK,), tl.float32) + scale, tl.full((CHUNK,), 1.0, tl.float32)
    if NORMALIZE:
        query_scale *= tl.rsqrt(tl.where(t < length, query_squares + eps, 1.0))
        key_scale *= tl.rsqrt(tl.where(t < length, key_squares + eps, 1.0))
    strength = load_floats(beta + row * beta_b + t * beta_t + head * beta_h, t < length)
    fallen = tl.cumsum(load_floats(decay + row * decay_b + t * decay_t + head * decay_h, t < length), 0)
    whole = tl.sum(tl.where(offsets == CHUNK - 1, fallen, 0.0), 0)
    factors += program * 5 * CHUNK + offsets
    tl.store(factors, query_scale * tl.exp(fallen))
    tl.store(factors + CHUNK, key_scale * tl.exp(fallen))
    tl.store(factors + 2 * CHUNK, key_scale * tl.exp(whole - fallen))
    tl.store(factors + 3 * CHUNK, strength)
    tl.store(factors + 4 * CHUNK, tl.exp(fallen))
    i, j = offsets[:, None], offsets[None, :]
    between = tl.exp(tl.where(i >= j, fallen[:, None] - fallen[None, :], float("-inf"))) * key_scale[None, :]
    squares += program * 3 * CHUNK * CHUNK + i * CHUNK + j
    tl.store(squares, query_key * between * query_scale[:, None])
    lower = tl.where(i > j, key_key * between * (strength * key_scale)[:, None], 0.0)
    inverse = _inverse(lower, i, j, LEVELS)
    # In two parts: on similar keys its rows nearly cancel, and one rounding would cost the result 3%.
    tl.store(squares + CHUNK * CHUNK, inverse)
    tl.store(squares + 2 * CHUNK * CHUNK, inverse - inverse.to(tl.bfloat16).to(tl.float32))


@triton.jit
def delta_walk_kernel(
    query, query_b, query_t, query_h, key, key_b, key_t, key_h, value, value_b, value_t, value_h,
    squares, factors, first, out, last, length, heads, SHARING: tl.constexpr, DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, held in registers from the first chunk to the last."""
    take_turn(EARLY)
    blocks, chunks = tl.cdiv(WIDTH, COLUMNS), tl.cdiv(length, CHUNK)
    line = (tl.program_id(0) // blocks).to(tl.int64)
    row, head = line // heads, line % heads
    offsets, d = tl.arange(0, CHUNK), tl.arange(0, ROWS)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state_at, held = (line * DEPTH + d[:, None]) * WIDTH + column, (d[:, None] < DEPTH) & (column < WIDTH)
    state = tl.zeros((ROWS, COLUMNS), tl.float32)
    if first is not None:
        state = load_floats(first + state_at, held)
    query += row * query_b + head // SHARING * query_h
    key += row * key_b + head // SHARING * key_h
    value += row * value_b + head * value_h
    out += (row * length * heads + head) * WIDTH
    squares += line * chunks * 3 * CHUNK * CHUNK
    factors += line * chunks * 5 * CHUNK
    square = offsets[:, None] * CHUNK + offsets[None, :]
    for chunk in range(chunks):
        t = (chunk * CHUNK + offsets[:, None]).to(tl.int64)
        keyed, valued = (t < length) & (d[None, :] < DEPTH), (t < length) & (column < WIDTH)
        k = tl.load(key + t * key_t + d[None, :], keyed, 0.0)
        q = tl.load(query + t * query_t + d[None, :], keyed, 0.0)
        rounded = state.to(tl.bfloat16)
        known = tl.dot(k, rounded) * tl.load(factors + CHUNK + offsets)[:, None]
        missing = load_floats(value + t * value_t + column, valued) - known
        missing = (missing * tl.load(factors + 3 * CHUNK + offsets)[:, None]).to(tl.bfloat16)
        deltas = tl.dot(tl.load(squares + CHUNK * CHUNK + square), missing)
        deltas = tl.dot(tl.load(squares + 2 * CHUNK * CHUNK + square), missing, deltas)
        result = tl.dot(q, rounded) * tl.load(factors + offsets)[:, None]
        result = tl.dot(tl.load(squares + square), deltas.to(tl.bfloat16), result)
        tl.store(out + t * heads * WIDTH + column, result, mask=valued)
        lasting = (deltas * tl.load(factors + 2 * CHUNK + offsets)[:, None]).to(tl.bfloat16)
        state = tl.dot(tl.trans(k), lasting, state * tl.load(factors + 5 * CHUNK - 1))
        squares += 3 * CHUNK * CHUNK
        factors += 5 * CHUNK
    tl.store(last + state_at, state, mask=held)


def _is_aligned(tensor: Tensor, *steps: int) -> bool:
    """As far as Triton can tell, which knows only of multiples of 16."""
    return not any(number % 16 for number in (tensor.data_ptr(), *steps))


def _kernel(*arguments: Any, chunk: int, columns: int, warps: int, stages: int) -> None:
    queries_and_keys, values, gates = arguments[:8], arguments[8:12], arguments[12:20]
    first, out, last, batch, length, heads, sharing, depth, width, scale, normalize, eps, by_channel = arguments[20:]
    # Tensor cores would cost float32 its precision, and float16 would overflow where the model's float32 does not.
    if by_channel or length <= _FEW_TOKENS or any(tensor.dtype != torch.bfloat16 for tensor in arguments[:12:4]):
        token_by_token(*arguments)
        return
    rows = max(16, power_of_two(depth))
    chunk = max(16, min(chunk, power_of_two(length), 8192 // rows))
    columns = columns or (32 if batch * heads * width >= 4096 else 16)
    if not (_is_aligned(*arguments[:4], depth) and _is_aligned(*arguments[4:8], depth)):
        # Tiles that are not loaded ahead share their memory with the later operands, and then ptxas 12.8 leaves a
        # descriptor of Hopper's wgmma unset. So few warps and rows do without that instruction.
        chunk, warps = min(chunk, 32), 2
    programs = batch * heads * -(-length // chunk)
    squares = out.new_empty((programs, 3, chunk, chunk))
    factors = out.new_empty((programs, 5, chunk), dtype=torch.float32)
    with on_device_of(out):
        delta_chunks_kernel[(programs,)](
            *queries_and_keys, *gates, squares, factors, length, heads, scale, eps, normalize, sharing, depth,
            min(rows, 32), chunk, chunk.bit_length() - 1, num_warps=4, num_stages=2, **early(out),
        )  # fmt: skip
        delta_walk_kernel[(batch * heads * -(-width // columns),)](
            *queries_and_keys, *values, squares, factors, first, out, last, length, heads, sharing, depth, width,
            rows, columns, chunk, num_warps=warps, num_stages=stages, **early(out),
        )  # fmt: skip


@launcher
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float = 1.0,
    eps: float | None = None,
    *,
    chunk: Literal[16, 32, 64] = 64,
    columns: Literal[0, 16, 32, 64] = 0,
    warps: Literal[2, 4, 8] = 4,
    stages: Literal[2, 3] = 2,  # With 1, no tile would be loaded ahead.
) -> tuple[Tensor, Tensor]:
    """With S = exp(decay) S, then S += k (beta (v - k S)), the result is scale q S, token by token.

    query and key are [batch, tokens, key heads, depth], value [batch, tokens, heads, width], and decay and beta
    [batch, tokens, heads]. A decay may also have a value for each row of S, as a last dimension. With `eps`, q and k
    are first divided by sqrt(their squares + eps). Also returns the last S, [batch, heads, depth, width].
    bfloat16 takes two launches with all products on tensor cores. Other dtypes, a few tokens, and a decay for each
    row take one launch that goes token by token. The depth is at most 256.
    """
    knobs = {"chunk": chunk, "columns": columns, "warps": warps, "stages": stages}
    return apply_rule(_kernel, (query, key, value), (decay, beta), state, scale, eps, **knobs)
