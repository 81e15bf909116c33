"""Which convolutions `boxes` takes, and the tile that suits each. The costs come from sweeps on Hopper."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._conv import Geometry
from ._triton import Card, card_of, power_of_two

Box = tuple[int, int, int]
FEW_CHANNELS = 4


class Tile(NamedTuple):
    rows: int
    columns: int
    deep: int
    warps: int
    stages: int
    resident: int = 0
    """Programs on each processor, which then loop over the tiles. With 0, each tile has a program."""
    splits: int = 1
    """The most programs that share one sum."""


_NANOSECONDS = {
    (128, 128): 5.7, (64, 128): 3.1, (128, 64): 3.15, (64, 64): 2.3, (256, 64): 5.6, (256, 128): 11.5,
    (128, 32): 2.4, (64, 32): 1.9, (128, 16): 2.0,
}  # fmt: skip
"""For each channel of each tap, by a tile's pixels and filters."""
SHAPES = tuple(_NANOSECONDS)
_SPLIT_NANOSECONDS, _BYTES_PER_NANOSECOND = 3000, 2000
_CACHE_BYTES_PER_NANOSECOND = 80  # From L2 to one processor.
_SHALLOW = 256


def fits_boxes(x: Tensor, g: Geometry) -> bool:
    if x.dtype == torch.float32 or g.is_depthwise:
        return False
    if g.filters % 8 and g.filters > 32 and g.batch * g.out_height * g.out_width > 256:
        return False
    if g.channels <= FEW_CHANNELS:
        return g.dilation == g.groups == 1
    # Under a stride, a slice that overhung the channels would read the next pixel's.
    is_even = not (g.height * g.upsample % g.stride or g.width * g.upsample % g.stride or g.channels % 16)
    return not g.channels % 8 and (g.stride == 1 or is_even)


@functools.cache
def box_of(rows: int, batch: int, height: int, width: int) -> Box:
    """Images, lines and columns: the box that covers the result in the fewest tiles, and then the most compact."""
    sides = [1 << power for power in range(rows.bit_length())]
    boxes = [(rows // (tall * wide), tall, wide) for wide in sides for tall in sides if tall * wide <= rows]
    return min(boxes, key=lambda box: (box_count(box, batch, height, width), box[0], abs(box[2] - 16)))


def box_count(box: Box, batch: int, height: int, width: int) -> int:
    return -(-batch // box[0]) * -(-height // box[1]) * -(-width // box[2])


@functools.cache
def band_of(g: Geometry, columns: int) -> int:
    """The channels that a block of filters reads for one tap: those of the groups that it touches."""
    if g.channels <= FEW_CHANNELS:
        return g.wide * (8 if g.stride % 2 else 4)
    size, count = g.channels // g.groups, g.filters // g.groups
    blocks = [
        (first // count, (min(first + columns, g.filters) - 1) // count) for first in range(0, g.filters, columns)
    ]
    return max((last + 1) * size - first * size // 8 * 8 for first, last in blocks) + 7 & -8


def tile_for(x: Tensor, g: Geometry, has_addend: bool, is_gated: bool, knob: int) -> Tile:
    return _tile(card_of(x), g, has_addend, is_gated, knob)


@functools.cache
def _tile(card: Card, g: Geometry, has_addend: bool, is_gated: bool, knob: int) -> Tile:
    shapes = [SHAPES[knob - 1]] if knob else [shape for shape in SHAPES if shape[1] < 2 * max(g.filters, 16)]
    if not knob and g.tall * g.wide * g.channels <= _SHALLOW:  # Memory bounds it, and small tiles keep more in flight.
        shapes = [shape for shape in shapes if shape[0] * shape[1] <= 64 * 128]
    options = [(shape, splits) for shape in shapes for splits in (1, 2, 3, 4, 6, 9, 12)]
    (rows, columns), splits = min(options, key=lambda option: _cost(card, g, is_gated, *option))
    waves, band = -(-_count(g, is_gated, rows, columns) * splits // card.processors), band_of(g, columns)
    if (rows, columns) == (128, 128) and waves > 6 and not (knob or has_addend) and g.tall * g.wide * band >= 1024:
        rows = 256
    is_large = rows * columns > 128 * 128
    deep = max(16, min(128 if waves == 1 and rows + columns <= 192 and not band % 128 else 64, power_of_two(band)))
    while g.channels > FEW_CHANNELS and g.stride > 1 and band % deep and deep > 16:
        deep //= 2
    # A resident program's epilogue cannot reuse the pipeline's shared memory, so it must be a plain one.
    is_plain = not (has_addend or is_gated or g.filters % 8) and splits == 1
    stage_bytes, resident = (rows + columns) * deep * 2, int(rows == 256 and waves > 1 and is_plain)
    stages = 3 if resident and is_large else 5 if waves == 1 else 4 if rows == 256 else 3
    resident *= stages * stage_bytes + 2 * rows * columns <= card.shared_bytes
    is_brief = waves == 1 or (has_addend and g.tall * g.wide * band <= 2 * _SHALLOW)
    warps = 8 if is_large or (is_brief and rows == columns == 128) else 4
    return Tile(rows, columns, deep, warps, min(stages, card.shared_bytes // stage_bytes), resident, splits)


def _count(g: Geometry, is_gated: bool, rows: int, columns: int) -> int:
    apart, images = (g.batch, 1) if is_gated else (1, g.batch)
    sizes = (images, g.out_height, g.out_width)
    sizes = (1, 1, math.prod(sizes)) if g.tall == g.wide == g.stride == 1 else sizes
    return apart * box_count(box_of(rows, *sizes), *sizes) * -(-g.filters // columns)


def _cost(card: Card, g: Geometry, is_gated: bool, shape: tuple[int, int], splits: int) -> float:
    depth = g.tall * (g.wide if g.channels > FEW_CHANNELS else 1) * max(64, band_of(g, shape[1]))
    share = _count(g, is_gated, *shape) * splits / card.processors
    step = max(math.ceil(share) * _NANOSECONDS[shape], share * 2 * sum(shape) / _CACHE_BYTES_PER_NANOSECOND)
    sum_bytes = 8 * splits * g.batch * g.out_height * g.out_width * g.filters
    merging = _SPLIT_NANOSECONDS + sum_bytes / _BYTES_PER_NANOSECOND if splits > 1 else 0
    return step * depth / splits + merging
