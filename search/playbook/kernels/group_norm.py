"""GroupNorm with an activation, in Triton.

Programs take tiles of positions by channels, not whole groups. So a small batch still fills the card, and
loads are wide in both memory formats.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import partial
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ._launch import ACTIVATIONS, check_operands, launcher
from ._operators import normalize_groups
from ._triton import activate, load_floats, on_device_of, power_of_two


@triton.jit
def _place(chunks, CHANNELS: tl.constexpr, WIDE: tl.constexpr):
    """This program's image, its chunk of the positions, and a row of its channels."""
    blocks: tl.constexpr = (CHANNELS + WIDE - 1) // WIDE
    program = tl.program_id(0)
    channel = program % blocks * WIDE + tl.arange(0, WIDE)[None, :]
    return (program // blocks // chunks).to(tl.int64), (program // blocks % chunks).to(tl.int64), channel


@triton.jit
def _offsets(image, position, channel, positions, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    if CHANNELS_LAST:
        offsets = (image * positions + position) * CHANNELS + channel
    else:
        offsets = (image * CHANNELS + channel) * positions + position
    return offsets, (position < positions) & (channel < CHANNELS)


@triton.jit
def chunk_moments_kernel(
    means, squares, x, added, positions, chunks, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """Each channel's mean over STEPS tiles, and its sum of squares about that mean, as [batch, channels, chunks]."""
    image, chunk, channel = _place(chunks, CHANNELS, WIDE)
    start = chunk * (TALL * STEPS)
    position = start + tl.arange(0, TALL)[:, None]
    offsets, mask = _offsets(image, position, channel, positions, CHANNELS, CHANNELS_LAST)
    values = load_floats(x + offsets, mask)
    # Sums about the first tile's mean do not cancel, however far the input is from zero.
    pivot = tl.sum(values, 0, keep_dims=True) / tl.minimum(positions - start, TALL).to(tl.float32)
    gaps = tl.where(mask, values - pivot, 0.0)
    gap_squares = gaps * gaps
    for step in range(1, STEPS):
        offsets, mask = _offsets(image, position + step * TALL, channel, positions, CHANNELS, CHANNELS_LAST)
        gap = tl.where(mask, load_floats(x + offsets, mask) - pivot, 0.0)
        gaps += gap
        gap_squares += gap * gap
    total = tl.sum(gaps, 0, keep_dims=True)
    shift = total / tl.minimum(positions - start, TALL * STEPS).to(tl.float32)
    spread = tl.sum(gap_squares, 0, keep_dims=True) - total * shift
    slot = (image * CHANNELS + channel) * chunks + chunk
    if added is not None:
        shift += load_floats(added + image * CHANNELS + channel, channel < CHANNELS)
    tl.store(means + slot, pivot + shift, mask=channel < CHANNELS)
    tl.store(squares + slot, spread, mask=channel < CHANNELS)


@triton.jit
def group_moments_kernel(
    moments, means, squares, positions, chunks, eps, SIZE: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merges the chunks of one group of SIZE channels into its mean and its inverse deviation."""
    group = tl.program_id(0).to(tl.int64)
    slots = SIZE * chunks
    means += group * slots
    squares += group * slots
    count = tl.zeros((), tl.float32)
    mean = tl.zeros((), tl.float32)
    total = tl.zeros((), tl.float32)
    pivot = tl.load(means)
    # Triton 3.6's interpreter cannot run a `for` loop whose bound is an argument.
    start = tl.zeros((), tl.int32)
    while start < slots:
        slot = start + tl.arange(0, BLOCK)
        sizes = tl.minimum(positions - (slot % chunks).to(tl.int64) * CHUNK, CHUNK).to(tl.float32)
        sizes = tl.where(slot < slots, sizes, 0.0)
        centres = tl.where(slot < slots, load_floats(means + slot, slot < slots) - pivot, 0.0)
        own_count = tl.sum(sizes)
        own_mean = tl.sum(sizes * centres) / own_count
        spread = load_floats(squares + slot, slot < slots) + sizes * (centres - own_mean) * (centres - own_mean)
        gap, share = own_mean - mean, own_count / (count + own_count)
        total += tl.sum(spread) + gap * gap * count * share
        mean += gap * share
        count += own_count
        start += BLOCK
    tl.store(moments + 2 * group, pivot + mean)
    tl.store(moments + 2 * group + 1, tl.rsqrt(total / count + eps))


@triton.jit
def group_norm_kernel(
    out, x, added, moments, weight, bias, positions, tiles, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, SIZE: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    """Normalises, scales and activates one tile."""
    image, tile, channel = _place(tiles, CHANNELS, WIDE)
    position = tile * TALL + tl.arange(0, TALL)[:, None]
    offsets, mask = _offsets(image, position, channel, positions, CHANNELS, CHANNELS_LAST)
    moments += 2 * (image * (CHANNELS // SIZE) + channel // SIZE)
    scale = load_floats(moments + 1, channel < CHANNELS)
    if weight is not None:
        scale *= load_floats(weight + channel, channel < CHANNELS)
    mean = load_floats(moments, channel < CHANNELS)
    if added is not None:
        mean -= load_floats(added + image * CHANNELS + channel, channel < CHANNELS)
    result = (load_floats(x + offsets, mask) - mean) * scale
    if bias is not None:
        result += load_floats(bias + channel, channel < CHANNELS)
    tl.store(out + offsets, activate(result, ACTIVATION), mask=mask)


def _kernel(
    shift: Tensor | None,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    channels_last: bool,
    activation: int,
    eps: float,
    *,
    tile: int,
    steps: int,
    warps: int,
) -> None:
    wide = min(power_of_two(channels), 64 if channels_last else max(1, tile // power_of_two(positions)))
    tall = min(tile // wide, power_of_two(positions))
    tiles = -(-positions // tall)
    steps = min(steps, power_of_two(tiles))
    chunks, blocks, size = -(-tiles // steps), batch * -(-channels // wide), channels // groups
    means, squares = (x.new_empty(batch * channels * chunks, dtype=torch.float32) for _ in range(2))
    moments = x.new_empty(2 * batch * groups, dtype=torch.float32)
    shape = (channels, channels_last, tall, wide)
    with on_device_of(x):
        chunk_moments_kernel[(blocks * chunks,)](
            means, squares, x, shift, positions, chunks, *shape, steps, num_warps=warps
        )
        group_moments_kernel[(batch * groups,)](
            moments, means, squares, positions, chunks, eps, size, tall * steps, 1024
        )
        group_norm_kernel[(blocks * tiles,)](
            out, x, shift, moments, weight, bias, positions, tiles, *shape, size, ACTIVATIONS[activation],
            num_warps=warps,
        )  # fmt: skip


@launcher
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str = "identity",
    shift: Tensor | None = None,
    *,
    tile: Literal[1024, 2048, 4096, 8192] = 2048,
    steps: Literal[2, 4, 8, 16, 32] = 8,
    warps: Literal[2, 4, 8] = 4,
) -> Tensor:
    """activation(F.group_norm(...)) in two passes over x. A channels-last input gives a channels-last result.

    `shift`, which broadcasts to [batch, channels], is added to x first.
    """
    check_operands(x, shift)
    kernel = partial(_kernel, None if shift is None else shift.expand(x.shape[:2]).contiguous())
    return normalize_groups(kernel, x, groups, weight, bias, eps, activation, tile=tile, steps=steps, warps=warps)
