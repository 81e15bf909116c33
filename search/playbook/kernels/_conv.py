"""What the Triton and the C++ convolutions share: their checks, their sizes, and the way through torch's own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._launch import activation_code, check_operands, vector


class Geometry(NamedTuple):
    batch: int
    channels: int
    height: int
    width: int
    filters: int
    out_height: int
    out_width: int
    tall: int
    wide: int
    stride: int
    top: int
    left: int
    dilation: int
    groups: int
    upsample: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters


class Epilogue(NamedTuple):
    """activation((sums + bias - mean) / sqrt(variance + eps) * scale + shift + residual) + skip."""

    bias: Tensor | None
    mean: Tensor | None
    variance: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    eps: float
    residual: Tensor | None
    residual_per_pixel: bool
    """Otherwise an image has one row of channels for all its pixels."""
    skip: Tensor | None
    skip_per_pixel: bool
    activation: str

    @property
    def is_empty(self) -> bool:
        return self.activation == "identity" and not any(isinstance(part, Tensor) for part in self)


def checked_epilogue(
    out: Tensor,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    residual: Tensor | None,
    skip: Tensor | None,
    activation: str,
) -> Epilogue:
    check_operands(out, bias, mean, variance, scale, shift, residual, skip)
    activation_code(activation)
    n = out.shape[1]
    vectors = (vector(bias, n), vector(mean, n), vector(variance, n), vector(scale, n), vector(shift, n))
    return Epilogue(*vectors, float(eps), *_addend(residual, out), *_addend(skip, out), activation)


def measure(
    x: Tensor, weight: Tensor, stride: int, padding: Sequence[int] | None, dilation: int, groups: int, upsample: int
) -> Geometry:
    check_operands(x, weight)
    if x.dtype != weight.dtype:
        raise ValueError(f"The input is {x.dtype}, but the filters are {weight.dtype}.")
    left, right, top, bottom = padding or (0, 0, 0, 0)
    if x.dim() == weight.dim() == 4 and min(stride, dilation, groups, upsample) > 0 <= min(left, right, top, bottom):
        (batch, channels, height, width), (filters, size, tall, wide) = x.shape, weight.shape
        out_height = (height * upsample + top + bottom - (tall - 1) * dilation - 1) // stride + 1
        out_width = (width * upsample + left + right - (wide - 1) * dilation - 1) // stride + 1
        if size * groups == channels and not filters % groups and min(out_height, out_width, size, tall, wide) > 0:
            sizes = (batch, channels, height, width, filters, out_height, out_width, tall, wide)
            return Geometry(*sizes, stride, top, left, dilation, groups, upsample)
    raise ValueError(
        f"Filters of shape {tuple(weight.shape)} do not fit an input of shape {tuple(x.shape)}, "
        f"with stride {stride}, padding {padding}, dilation {dilation} and {groups} groups."
    )


def measure_depthwise(x: Tensor, weight: Tensor, stride: int, padding: Sequence[int] | None, dilation: int) -> Geometry:
    g = measure(x, weight, stride, padding, dilation, len(weight), 1)
    if not g.is_depthwise:
        raise ValueError(f"Expected one filter for each channel, not {g.filters} for {g.channels}.")
    return g


def pixelwise(x: Tensor) -> Geometry:
    """Of an operator that keeps every pixel and channel in its place."""
    if x.dim() != 4:
        raise ValueError(f"Expected [batch, channels, height, width], not the shape {tuple(x.shape)}.")
    batch, channels, height, width = x.shape
    return Geometry(batch, channels, height, width, channels, height, width, 1, 1, 1, 0, 0, 1, channels, 1)


def new_result(x: Tensor, g: Geometry) -> Tensor:
    shape = (g.batch, g.filters, g.out_height, g.out_width)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def readable(x: Tensor) -> Tensor:
    """The C++ kernels take any strides, as long as the channels or the rows are dense."""
    return x if x.stride(1) == 1 or (x.stride(3) == 1 and x.shape[1] > 1) else channels_last(x)


def dense_gate(gate: Tensor | None, x: Tensor) -> Tensor | None:
    if gate is None:
        return None
    check_operands(x, gate)
    return gate.to(x.dtype).expand(*x.shape[:2], 1, 1).contiguous()


def prepared_input(
    x: Tensor, g: Geometry, padding: Sequence[int] | None, gate: Tensor | None
) -> tuple[Tensor, tuple[int, int]]:
    """For a library, which knows no gate, upsampling or uneven padding. The second result is the padding left to it."""
    x = channels_last(x if gate is None else x * gate)
    if g.upsample > 1:
        with torch.autocast(x.device.type, enabled=False):  # On a GPU it would give float32.
            x = F.interpolate(x, scale_factor=g.upsample)
    if padding and tuple(padding) != (g.left, g.left, g.top, g.top):
        return F.pad(x, tuple(padding)), (0, 0)
    return x, (g.top, g.left)


def library_sums(x: Tensor, weight: Tensor, g: Geometry, padding: Sequence[int] | None, gate: Tensor | None) -> Tensor:
    """The bare convolution, by cuDNN or oneDNN."""
    with torch.autocast(x.device.type, enabled=False):
        if (g.upsample, g.tall, g.wide, g.stride, g.dilation, g.groups, *(padding or ())) == (2, 3, 3, *[1] * 7):
            x = channels_last(x if gate is None else x * gate)
            return F.conv_transpose2d(x, _doubled(weight), None, 2, 1)
        x, rest = prepared_input(x, g, padding, gate)
        return F.conv2d(x, weight, None, g.stride, rest, g.dilation, g.groups)


def _doubled(weight: Tensor) -> Tensor:
    """After doubling, neighbouring taps read one pixel. Summed, they take 4 products for each result, not 9."""
    summed = F.avg_pool2d(weight.flip(2, 3), 2, 1, 1, divisor_override=1)
    return channels_last(summed.transpose(0, 1))


def _addend(tensor: Tensor | None, out: Tensor) -> tuple[Tensor | None, bool]:
    if tensor is None:
        return None, False
    if tensor.shape == out.shape:
        return channels_last(tensor), True
    if tensor.shape[-2:] == (1, 1):
        return tensor.expand(*out.shape[:2], 1, 1).contiguous(), False
    return channels_last(tensor.expand(out.shape)), True
