"""The gated delta rule in Triton, token by token and in float32 throughout."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import triton
import triton.language as tl

from ._triton import early, load_floats, on_device_of, power_of_two, take_turn


@triton.jit
def delta_tokens_kernel(
    query, query_b, query_t, query_h, key, key_b, key_t, key_h, value, value_b, value_t, value_h,
    decay, decay_b, decay_t, decay_h, beta, beta_b, beta_t, beta_h, first, out, last, length, heads,
    SHARING: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, scale, NORMALIZE: tl.constexpr, eps,
    BY_CHANNEL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """One warp holds some columns of one head's state, so its sums need no shared memory."""
    take_turn(EARLY)
    line = (tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)).to(tl.int64)
    row, head, d = line // heads, line % heads, tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state_at, held = (line * DEPTH + d) * WIDTH + column, (d < DEPTH) & (column < WIDTH)
    state = tl.zeros((ROWS, COLUMNS), tl.float32)
    if first is not None:
        state = load_floats(first + state_at, held)
    query += row * query_b + head // SHARING * query_h
    key += row * key_b + head // SHARING * key_h
    value += row * value_b + head * value_h
    decay += row * decay_b + head * decay_h
    beta += row * beta_b + head * beta_h
    out += (row * length * heads + head) * WIDTH
    for _ in range(length):
        q, k = load_floats(query + d, d < DEPTH), load_floats(key + d, d < DEPTH)
        if NORMALIZE:
            q *= tl.rsqrt(tl.sum(q * q, 0, keep_dims=True) + eps)
            k *= tl.rsqrt(tl.sum(k * k, 0, keep_dims=True) + eps)
        if BY_CHANNEL:
            state *= tl.exp(load_floats(decay + d, d < DEPTH))
        else:
            state *= tl.exp(tl.load(decay).to(tl.float32))
        missing = load_floats(value + column, column < WIDTH) - tl.sum(state * k, 0, keep_dims=True)
        state += k * (missing * tl.load(beta).to(tl.float32))
        tl.store(out + column, tl.sum(state * q, 0, keep_dims=True) * scale, mask=column < WIDTH)
        query += query_t
        key += key_t
        value += value_t
        decay += decay_t
        beta += beta_t
        out += heads * WIDTH
    tl.store(last + state_at, state, mask=held)


def token_by_token(*arguments: Any) -> None:
    batch, _, heads, _, depth, width = arguments[23:29]
    rows = power_of_two(depth)
    columns = min(power_of_two(width), max(1, 1024 // rows))
    with on_device_of(arguments[0]):
        delta_tokens_kernel[(batch * heads * -(-width // columns),)](
            *arguments[:23], *arguments[24:], rows, columns, num_warps=1, **early(arguments[0])
        )
