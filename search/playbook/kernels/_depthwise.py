"""A depthwise convolution in Triton. A thread keeps four results of a column, which share the pixels that it loads."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from ._conv import Epilogue, Geometry
from ._epilogue import columns_for, finish
from ._standardize import standardized
from ._triton import load_floats, on_device_of, power_of_two

_LINES = 4


@triton.jit
def _add_tap(
    sums, values, weights, exists, BELOW: tl.constexpr, TALL: tl.constexpr, DILATION: tl.constexpr, STEP: tl.constexpr
):
    """`values` lie BELOW lines under the top of this result's window, which may have no tap there."""
    if BELOW >= 0 and BELOW % DILATION == 0 and BELOW // DILATION < TALL:
        sums += values * load_floats(weights + BELOW // DILATION * STEP, exists)
    return sums


@triton.jit
def depthwise_kernel(
    out, x, weight, inner_bias, count, height, width, out_height, out_width,
    bias, mean, variance, scale, shift, eps, residual, RESIDUAL_PER_PIXEL: tl.constexpr,
    skip, SKIP_PER_PIXEL: tl.constexpr, ACTIVATION: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, STRIDE: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr,
    DILATION: tl.constexpr, CHANNELS: tl.constexpr, UPSAMPLE: tl.constexpr, NORMALIZES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """ROWS of the `count` stacks of four results, by COLUMNS channels. `weight` is [TALL, WIDE, CHANNELS]."""
    blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    channel = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    stack = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    stacks = tl.cdiv(out_height, 4) * out_width
    image, has_channel = stack // stacks, channel < CHANNELS
    position = (stack - image * stacks).to(tl.int32)
    line, column = position // out_width * 4, position % out_width
    x += image * height * width * CHANNELS + channel
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second, third, fourth = first, first, first
    for dx in range(WIDE):
        at = column * STRIDE - LEFT + dx * DILATION
        inside = (stack < count) & (at >= 0) & (at < width * UPSAMPLE)
        taps = weight + dx * CHANNELS + channel
        for dy in tl.static_range(3 * STRIDE + (TALL - 1) * DILATION + 1):
            y = line * STRIDE - TOP + dy
            source = (y // UPSAMPLE * width + at // UPSAMPLE).to(tl.int64)
            values = load_floats(x + source * CHANNELS, inside & (y >= 0) & (y < height * UPSAMPLE) & has_channel)
            first = _add_tap(first, values, taps, has_channel, dy, TALL, DILATION, WIDE * CHANNELS)
            second = _add_tap(second, values, taps, has_channel, dy - STRIDE, TALL, DILATION, WIDE * CHANNELS)
            third = _add_tap(third, values, taps, has_channel, dy - 2 * STRIDE, TALL, DILATION, WIDE * CHANNELS)
            fourth = _add_tap(fourth, values, taps, has_channel, dy - 3 * STRIDE, TALL, DILATION, WIDE * CHANNELS)
    results = (first, second, third, fourth)
    for i in tl.static_range(4):
        sums = results[i]
        if NORMALIZES:
            if inner_bias is not None:
                sums += load_floats(inner_bias + channel, has_channel)
            sums = standardized(sums, has_channel, CHANNELS, eps)
        pixel, exists = (image * out_height + line + i) * out_width + column, (stack < count) & (line + i < out_height)
        finish(
            out, sums, pixel, image, exists, channel, has_channel, CHANNELS,
            bias, mean, variance, scale, shift, eps, residual, RESIDUAL_PER_PIXEL, skip, SKIP_PER_PIXEL, ACTIVATION,
        )  # fmt: skip


def depthwise(
    out: Tensor, x: Tensor, weight: Tensor, g: Geometry, epilogue: Epilogue, normalizes: bool, tile: int, warps: int
) -> None:
    """If it `normalizes`, a LayerNorm without weights comes between the bias and the rest of the epilogue."""
    columns = power_of_two(g.channels) if normalizes else columns_for(g.channels, 64)
    rows = max(1, tile // columns)
    count = g.batch * -(-g.out_height // _LINES) * g.out_width
    taps = weight.reshape(g.channels, -1).t().contiguous()
    inner_bias, epilogue = (epilogue.bias, epilogue._replace(bias=None)) if normalizes else (None, epilogue)
    with on_device_of(x):
        depthwise_kernel[(-(-count // rows) * -(-g.channels // columns),)](
            out, x, taps, inner_bias, count, g.height, g.width, g.out_height, g.out_width, *epilogue, *g[7:],
            normalizes, rows, columns, num_warps=warps or max(4, min(16, rows * columns // 128)), num_stages=1,
        )  # fmt: skip
