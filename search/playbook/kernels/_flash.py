"""The Triton kernels behind `attention`."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from ._triton import take_turn


@triton.jit
def span_kernel(spans, mask, mask_0, mask_1, mask_2, heads, length, keys, BLOCK: tl.constexpr):
    """The first key that one row of the mask shows, and the end of the last. A row that shows none takes all."""
    row = tl.program_id(0).to(tl.int64)
    mask += row // (heads * length) * mask_0 + row // length % heads * mask_1 + row % length * mask_2
    first, end = tl.zeros((BLOCK,), tl.int32) + keys, tl.zeros((BLOCK,), tl.int32)
    for start in range(0, keys, BLOCK):
        key = start + tl.arange(0, BLOCK)
        entries = tl.load(mask + key, mask=key < keys, other=0)
        # A term this low swallows any score.
        shown = entries != 0 if entries.dtype.is_int() else ~(entries.to(tl.float32) <= -1e30)
        first = tl.minimum(first, tl.where(shown & (key < keys), key, keys))
        end = tl.where(shown & (key < keys), key + 1, end)
    last = tl.max(end)
    tl.store(spans + 2 * row, tl.where(last > 0, tl.min(first), 0))
    tl.store(spans + 2 * row + 1, tl.where(last > 0, last, keys))


@triton.jit
def tanh(x, EXACT: tl.constexpr):
    """The sigmoid saturates where exponentials would overflow. Near zero it cancels, which float32 would show."""
    result = 2 * tl.sigmoid(2 * x) - 1
    if EXACT:
        square = x * x
        result = tl.where(
            square < 0.0625, x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))), result
        )
    return result


@triton.jit
def _as_multiples(outer, middle, inner, UNIT: tl.constexpr):
    """Triton notices only multiples of 16. It would load heads of 40 or 72 value by value, with a pointer for each."""
    return outer // UNIT * UNIT, middle // UNIT * UNIT, inner // UNIT * UNIT


@triton.jit
def flash_kernel(
    out, moments, sinks, q, q_0, q_1, q_2, k, k_0, k_1, k_2, v, v_0, v_1, v_2, mask, mask_0, mask_1, mask_2,
    spans, spans_0, spans_1, spans_2, length, keys, splits, scale, cap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, CAUSAL: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, WIDE: tl.constexpr, VALUE_WIDE: tl.constexpr, UNIT: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """A block of rows over a share of the keys, with a running softmax.

    A group's heads are neighbouring rows, so their keys are read once. With `moments`, the shares are joined later.
    UNIT divides the strides of q, k and v.
    """
    take_turn(EARLY)
    if UNIT > 1:
        q_0, q_1, q_2 = _as_multiples(q_0, q_1, q_2, UNIT)
        k_0, k_1, k_2 = _as_multiples(k_0, k_1, k_2, UNIT)
        v_0, v_1, v_2 = _as_multiples(v_0, v_1, v_2, UNIT)
    blocks, program = tl.cdiv(length * GROUP, ROWS), tl.program_id(0)
    split, pair = program % splits, (program // splits // blocks).to(tl.int64)
    batch, kv_head = pair // KV_HEADS, pair % KV_HEADS
    row = (blocks - 1 - program // splits % blocks) * ROWS + tl.arange(0, ROWS)  # The longest rows start first.
    exists, row = row < length * GROUP, tl.minimum(row, length * GROUP - 1)
    position, head = (row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP

    first, end = 0, keys
    if spans is not None:
        spans += batch * spans_0 + head * spans_1 + position * spans_2
        first, end = tl.min(tl.load(spans)) // BLOCK * BLOCK, tl.max(tl.load(spans + 1))
    if CAUSAL:
        end = tl.minimum(end, tl.max(row) // GROUP + 1)
    share = tl.cdiv(end - first, splits * BLOCK) * BLOCK
    first += split * share
    end = tl.minimum(end, first + share)

    d, value_d, lane = tl.arange(0, WIDE), tl.arange(0, VALUE_WIDE), tl.arange(0, BLOCK)
    q += batch * q_0 + head * q_1 + position * q_2
    queries = tl.load(q[:, None] + d[None, :], mask=d[None, :] < SIZE, other=0.0)
    k += batch * k_0 + kv_head * k_1 + lane.to(tl.int64)[None, :] * k_2 + d[:, None]
    v += batch * v_0 + kv_head * v_1 + lane.to(tl.int64)[:, None] * v_2 + value_d[None, :]
    if mask is not None:
        mask += batch * mask_0 + head * mask_1 + position * mask_2
    top, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, VALUE_WIDE), tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), top)
        total = tl.where(top == float("-inf"), 0.0, 1.0)
    for block in range(first // BLOCK, tl.cdiv(end, BLOCK)):
        key = block * BLOCK + lane
        start, shown = tl.cast(block, tl.int64) * BLOCK, key[None, :] < keys
        block_keys = tl.load(k + start * k_2, mask=shown & (d[:, None] < SIZE), other=0.0)
        scores = tl.dot(queries, block_keys, input_precision="ieee") * scale
        if cap is not None:
            scores = cap * tanh(scores * (1 / cap), queries.dtype == tl.float32)
        if mask is not None:
            entries = tl.load(mask[:, None] + key[None, :], mask=shown, other=0)
            if entries.dtype.is_int():
                scores = tl.where(entries != 0, scores, float("-inf"))
            else:
                scores += entries.to(tl.float32)
        if CAUSAL:
            shown = shown & (key[None, :] <= (row // GROUP)[:, None])
        scores = tl.where(shown, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, fade = tl.exp2((scores - base[:, None]) * 1.4426950408889634), tl.exp(top - base)
        has_value = (key[:, None] < keys) & (value_d[None, :] < VALUE_SIZE)
        values = tl.load(v + start * v_2, mask=has_value, other=0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    at = ((batch * length + position) * (KV_HEADS * GROUP) + head) * splits + split
    if moments is None:
        mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]
    else:
        tl.store(moments + 2 * at, top, mask=exists)
        tl.store(moments + 2 * at + 1, total, mask=exists)
    has_result = exists[:, None] & (value_d[None, :] < VALUE_SIZE)
    tl.store(out + at[:, None] * VALUE_SIZE + value_d[None, :], mixed, mask=has_result)
