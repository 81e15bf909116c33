"""A convolution's operands in the form that `boxes` takes: an image in steps, and [taps, filters, channels]."""

# ruff: noqa: ANN001, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code=assignment

import triton
import triton.language as tl
from torch import Tensor

from ._boxes import in_steps
from ._conv import Geometry, prepared_input
from ._tiles import FEW_CHANNELS, band_of
from ._triton import early, load_floats, on_device_of, take_turn
from .copies import transposed

_BLOCK = 512
_FEWEST_PIXELS_FOR_PHASES = 2048  # With fewer, summing the filters takes longer than the products that it saves.


@triton.jit
def phases_kernel(
    out, weight, tap_stride, filter_stride, count, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
):
    """After doubling, neighbouring taps of a 3 by 3 filter read one pixel. Summed, they are four filters of 2 by 2."""
    take_turn(EARLY)
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    weight += at // CHANNELS * filter_stride + at % CHANNELS
    taps = ()
    for tap in tl.static_range(9):
        taps += (load_floats(weight + tap * tl.cast(tap_stride, tl.int64), at < count),)
    for part in tl.static_range(16):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(9):
            if (tap // 3 + 1 - part // 8) // 2 == part // 2 % 2 and (tap % 3 + 1 - part // 4 % 2) // 2 == part % 2:
                total += taps[tap]
        tl.store(out + part * tl.cast(count, tl.int64) + at, total, mask=at < count)


@triton.jit
def _copy_padded(
    out, source, strides, sizes, program, count, lines, top, left, span, LANES: tl.constexpr, BLOCK: tl.constexpr
):
    """From [planes, channels, lines, columns] into [planes, lines, span, LANES], with zeros all around."""
    pixel, lane = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, LANES)[None, :]
    row = (pixel // span).to(tl.int32)
    y, at = (row % lines - top).to(tl.int64), pixel - row.to(tl.int64) * span - left
    inside = (pixel < count) & (y >= 0) & (y < sizes[1]) & (at >= 0) & (at < sizes[2])
    source += ((row // lines).to(tl.int64) * strides[0] + y * strides[2] + at * strides[3])[:, None]
    values = tl.load(source + lane.to(tl.int64) * strides[1], mask=inside[:, None] & (lane < sizes[0]), other=0.0)
    tl.store(out + pixel[:, None] * LANES + lane, values, mask=(pixel < count)[:, None])


@triton.jit
def stem_kernel(
    pixels, x, x_0, x_1, x_2, x_3, filters, weight, w_0, w_1, w_2, w_3, pixel_count, tap_count, height, width,
    LINES: tl.constexpr, SPAN: tl.constexpr, TOP: tl.constexpr, LEFT: tl.constexpr, CHANNELS: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, TAPS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """Pads the filters and the image in one launch."""
    take_turn(EARLY)
    program, first = tl.program_id(0), tl.cdiv(tap_count, BLOCK)
    if program < first:
        _copy_padded(
            filters,
            weight,
            (w_0, w_1, w_2, w_3),
            (CHANNELS, TALL, WIDE),
            program,
            tap_count,
            TALL,
            0,
            0,
            TAPS,
            LANES,
            BLOCK,
        )
    else:
        _copy_padded(
            pixels,
            x,
            (x_0, x_1, x_2, x_3),
            (CHANNELS, height, width),
            program - first,
            pixel_count,
            LINES,
            TOP,
            LEFT,
            SPAN,
            LANES,
            BLOCK,
        )


@triton.jit
def band_kernel(
    out, weight, w_0, w_1, w_2, w_3, FILTERS: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr, TALL: tl.constexpr,
    WIDE: tl.constexpr, BAND: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """Spreads filters in groups of COUNT over the band of channels that their tile reads, with zeros between."""
    take_turn(EARLY)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tap, number = at // (FILTERS * BAND), at // BAND % FILTERS
    channel = number // COLUMNS * COLUMNS // COUNT * SIZE // 8 * 8 + at % BAND - number // COUNT * SIZE
    weight += number.to(tl.int64) * w_0 + channel * w_1 + tap // WIDE * w_2 + tap % WIDE * w_3
    values = tl.load(weight, mask=(tap < TALL * WIDE) & (channel >= 0) & (channel < SIZE), other=0.0)
    tl.store(out + at, values, mask=tap < TALL * WIDE)


def arranged(x: Tensor, weight: Tensor, g: Geometry, columns: int) -> tuple[Tensor, Tensor, Geometry]:
    """`columns` is the number of filters in a tile."""
    if g.upsample > 1 and _has_phases(g, columns):
        return in_steps(aligned(x), 1), _phases(by_taps(weight)), g._replace(tall=2, wide=2)
    if g.upsample > 1:
        x = prepared_input(x, g, None, None)[0]
        g = g._replace(height=x.shape[2], width=x.shape[3], upsample=1)
    if g.channels <= FEW_CHANNELS:
        return _stem(x, weight, g)
    return in_steps(aligned(x), g.stride), by_taps(weight) if g.groups == 1 else _banded(weight, g, columns), g


def aligned(image: Tensor) -> Tensor:
    image = transposed(image, True)
    return image.clone() if image.data_ptr() % 16 else image


def by_taps(weight: Tensor) -> Tensor:
    """A view, if the filters are channels last or taps first."""
    taps = weight.permute(2, 3, 0, 1).flatten(0, 1)
    fits = taps.stride(2) == 1 and not any(
        stride % 8 for size, stride in zip(taps.shape[:2], taps.stride(), strict=False) if size > 1
    )
    return taps if fits and not taps.data_ptr() % 16 else taps.new_empty(taps.shape).copy_(taps)


def _has_phases(g: Geometry, columns: int) -> bool:
    is_plain = (g.upsample, g.tall, g.wide, g.stride, g.dilation, g.top, g.left, g.groups) == (2, 3, 3, *[1] * 5)
    fits = (g.out_height, g.out_width) == (2 * g.height, 2 * g.width) and not g.filters % columns and not g.channels % 8
    return is_plain and fits and g.batch * g.height * g.width >= _FEWEST_PIXELS_FOR_PHASES


def _phases(taps: Tensor) -> Tensor:
    out, count = taps.new_empty(16, *taps.shape[1:]), taps[0].numel()
    with on_device_of(taps):
        phases_kernel[(-(-count // _BLOCK),)](
            out, taps, *taps.stride()[:2], count, taps.shape[2], _BLOCK, **early(taps)
        )
    return out


def _banded(weight: Tensor, g: Geometry, columns: int) -> Tensor:
    out = weight.new_empty(g.tall * g.wide, g.filters, band_of(g, columns))
    with on_device_of(weight):
        band_kernel[(-(-out.numel() // _BLOCK),)](
            out, weight, *weight.stride(), g.filters, g.filters // g.groups, weight.shape[1], g.tall, g.wide,
            out.shape[2], columns, _BLOCK, **early(weight),
        )  # fmt: skip
    return out


def _stem(x: Tensor, weight: Tensor, g: Geometry) -> tuple[Tensor, Tensor, Geometry]:
    """With few channels, a whole line of a window counts as the channels of one tap. These lines overlap in memory."""
    lanes = 8 if g.stride % 2 else 4  # Each window then starts on 16 bytes.
    lines = (g.out_height + (g.tall - 1) // g.stride) * g.stride
    span, taps = ((g.out_width - 1) * g.stride + g.wide + 1) & -2, (g.wide + 1) & -2
    pixels, filters = x.new_empty(g.batch, lines, span, lanes), x.new_empty(g.filters, g.tall, taps * lanes)
    counts = (pixels.numel() // lanes, filters.numel() // lanes)
    with on_device_of(x):
        stem_kernel[(sum(-(-count // 512) for count in counts),)](
            pixels, x, *x.stride(), filters, weight, *weight.stride(), *counts, g.height, g.width,
            lines, span, g.top, g.left, g.channels, g.tall, g.wide, taps, lanes, 512, **early(x),
        )  # fmt: skip
    line = span * lanes
    windows = pixels.as_strided(
        (g.batch, lines // g.stride, g.stride, g.out_width, g.wide * lanes),
        (lines * line, g.stride * line, line, g.stride * lanes, 1),
    )
    return windows, filters.transpose(0, 1), g._replace(channels=g.wide * lanes, wide=1, top=0, left=0)
