"""Pooling in Triton. Results are channels last."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from ._conv import channels_last, new_result
from ._epilogue import columns_for
from ._launch import SHAPES_ONLY, launcher
from ._pooling import measure_shares, measure_windows
from ._triton import load_floats, on_device_of, power_of_two


@triton.jit
def max_pool_kernel(
    out, x, pixels, height, width, out_height, out_width, CHANNELS: tl.constexpr,
    WINDOW: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One tile of pixels by channels. It keeps NaN, as torch does."""
    blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    channel = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pixel = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    image, mask = pixel // (out_height * out_width), (pixel < pixels) & (channel < CHANNELS)
    position = (pixel - image * (out_height * out_width)).to(tl.int32)
    most = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
    for dy in range(WINDOW):
        y = position // out_width * STRIDE - PADDING + dy
        for dx in tl.static_range(WINDOW):
            at = position % out_width * STRIDE - PADDING + dx
            inside = mask & (y >= 0) & (y < height) & (at >= 0) & (at < width)
            source = ((image * height + y) * width + at) * CHANNELS + channel
            values = tl.load(x + source, mask=inside, other=float("-inf")).to(tl.float32)
            most = tl.where((values > most) | (values != values), values, most)
    tl.store(out + pixel * CHANNELS + channel, most, mask=mask)


@triton.jit
def adaptive_avg_pool_kernel(
    out, x, image_stride, channel_stride, row_stride, column_stride, height, width, OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One result for COLUMNS channels, from ROWS pixels at a time. It reads either memory format in place."""
    blocks: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    channel = (tl.program_id(0) % blocks).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pixel = (tl.program_id(0) // blocks).to(tl.int64)
    row, column = pixel // OUT_WIDTH % OUT_HEIGHT, pixel % OUT_WIDTH
    top, bottom = row * height // OUT_HEIGHT, tl.cdiv((row + 1) * height, OUT_HEIGHT)
    left, right = column * width // OUT_WIDTH, tl.cdiv((column + 1) * width, OUT_WIDTH)
    x += pixel // (OUT_HEIGHT * OUT_WIDTH) * image_stride + channel * channel_stride
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for y in range(top, bottom):
        for start in range(left, right, ROWS):
            at = start + tl.arange(0, ROWS).to(tl.int64)[:, None]
            sums += load_floats(x + y * row_stride + at * column_stride, (at < right) & (channel < CHANNELS))
    mean = tl.sum(sums, 0, keep_dims=True) / ((bottom - top) * (right - left)).to(tl.float32)
    tl.store(out + pixel * CHANNELS + channel, mean, mask=channel < CHANNELS)


@launcher
def max_pool(
    x: Tensor,
    window: int,
    stride: int,
    padding: int = 0,
    ceil_mode: bool = False,
    *,
    tile: Literal[512, 1024, 2048, 4096] = 512,
    warps: Literal[2, 4, 8] = 4,
) -> Tensor:
    """F.max_pool2d with a square window. Unlike torch, it stores no indices."""
    g = measure_windows(x, window, stride, padding, ceil_mode)
    out, columns = new_result(x, g), columns_for(g.channels, 64)
    if not SHAPES_ONLY.get() and out.numel():
        pixels, rows = g.batch * g.out_height * g.out_width, tile // columns
        with on_device_of(x):
            max_pool_kernel[(-(-pixels // rows) * -(-g.channels // columns),)](
                out, channels_last(x), pixels, g.height, g.width, g.out_height, g.out_width, g.channels,
                window, stride, padding, rows, columns, num_warps=warps,
            )  # fmt: skip
    return out


@launcher
def adaptive_avg_pool(
    x: Tensor,
    height: int,
    width: int,
    *,
    tile: Literal[1024, 2048, 4096, 8192] = 4096,
    warps: Literal[2, 4, 8] = 4,
) -> Tensor:
    """F.adaptive_avg_pool2d, summed in float32."""
    g = measure_shares(x, height, width)
    out = new_result(x, g)
    if SHAPES_ONLY.get() or not out.numel():
        return out
    if height == width == 1:  # One long line fills a tile better than many short ones.
        x = x.flatten(2)[:, :, None]
    rows = min(power_of_two(-(-x.shape[3] // width)), tile // (16 if x.stride(1) == 1 else 1))
    columns = min(tile // rows, power_of_two(g.channels))
    with on_device_of(x):
        adaptive_avg_pool_kernel[(g.batch * height * width * -(-g.channels // columns),)](
            out, x, *x.stride(), *x.shape[2:], height, width, g.channels, rows, columns, num_warps=warps
        )
    return out
