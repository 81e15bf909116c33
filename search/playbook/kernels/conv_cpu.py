"""Convolutions with their epilogues, in C++. Inputs may have any layout, and results are channels last."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from ._conv import (
    Epilogue,
    Geometry,
    checked_epilogue,
    dense_gate,
    library_sums,
    measure,
    measure_depthwise,
    new_result,
    pixelwise,
    readable,
)
from ._depthwise_cpu import kernel as _depthwise
from ._direct_cpu import kernel as _direct
from ._epilogue_cpu import kernel as _epilogue
from ._launch import ACTIVATIONS, SHAPES_ONLY, launcher
from ._winograd_cpu import kernel as _winograd

_LIBRARY, _DIRECT = 1, 2


def _launch(
    kernel: Callable[..., None],
    out: Tensor,
    x: Tensor,
    weight: Tensor | None,
    gate: Tensor | None,
    g: Geometry,
    e: Epilogue,
    normalizes: bool = False,
) -> None:
    x, taps_first = readable(x), False
    if weight is not None and not weight.is_contiguous():
        taps_first = weight.is_contiguous(memory_format=torch.channels_last)
        weight = weight if taps_first else weight.contiguous()
    kernel(out, x, *x.stride(), *g, weight, gate, taps_first, *e[:-1], ACTIVATIONS.index(e.activation), normalizes)


def _suits_winograd(g: Geometry) -> bool:
    is_plain = g.tall == g.wide == 3 and g.stride == g.dilation == 1
    return is_plain and min(g.channels, g.filters) >= 8 * g.groups and g.batch * g.out_height * g.out_width >= 36


@launcher
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int = 1,
    padding: Sequence[int] | None = None,
    dilation: int = 1,
    groups: int = 1,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    activation: str = "identity",
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    upsample: int = 1,
    *,
    method: Literal[0, 1, 2] = 0,
) -> Tensor:
    """activation(batch_norm(conv2d(upsampled(x * gate))) + residual) + skip, channels last. `padding` is as in F.pad.

    Method 0 takes Winograd's form where that pays, 1 is oneDNN with one pass after it, and 2 never takes Winograd's.
    """
    g = measure(x, weight, stride, padding, dilation, groups, upsample)
    out, gate = new_result(x, g), dense_gate(gate, x)
    e = checked_epilogue(out, bias, mean, variance, scale, shift, eps, residual, skip, activation)
    if SHAPES_ONLY.get() or not out.numel():
        return out
    if method == _LIBRARY:
        _launch(_epilogue, out, library_sums(x, weight, g, padding, gate), None, None, pixelwise(out), e)
    elif gate is None and g.is_depthwise:
        _launch(_depthwise, out, x, weight, None, g, e)
    elif gate is None and method != _DIRECT and _suits_winograd(g):
        _launch(_winograd, out, x, weight, None, g, e)
    else:
        _launch(_direct, out, x, weight, gate, g, e)
    return out


@launcher
def batch_norm(
    x: Tensor,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    eps: float = 0.0,
    residual: Tensor | None = None,
    activation: str = "identity",
    skip: Tensor | None = None,
) -> Tensor:
    """activation(F.batch_norm(x, ...) + residual) + skip in one pass, channels last."""
    g = pixelwise(x)
    out = new_result(x, g)
    e = checked_epilogue(out, None, mean, variance, scale, shift, eps, residual, skip, activation)
    if not SHAPES_ONLY.get() and out.numel():
        _launch(_epilogue, out, x, None, None, g, e)
    return out


@launcher
def depthwise_layer_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    eps: float,
    stride: int = 1,
    padding: Sequence[int] | None = None,
    dilation: int = 1,
) -> Tensor:
    """A depthwise convolution and a LayerNorm over its channels, as [batch, height, width, channels]."""
    g = measure_depthwise(x, weight, stride, padding, dilation)
    out = new_result(x, g)
    e = checked_epilogue(out, bias, None, None, scale, shift, eps, None, None, "identity")
    if not SHAPES_ONLY.get() and out.numel():
        _launch(_depthwise, out, x, weight, None, g, e, normalizes=True)
    return out.permute(0, 2, 3, 1)
