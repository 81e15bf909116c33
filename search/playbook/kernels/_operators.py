"""The checks and the results' layouts that the Triton and the C++ form of an operator share. Each takes its kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._launch import SHAPES_ONLY, activation_code, check_operands, vector
from ._rows import alike, over_rows

Kernel = Callable[..., None]


def normalize(
    kernel: Kernel,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    offset: float = 0.0,
    centre: bool = False,
    keep_sum: bool = True,
    **knobs: int,
) -> tuple[Tensor, Tensor]:
    """LayerNorm if `centre`, else RMSNorm. The second result is the sum, and means nothing if that is not kept."""
    check_operands(x, residual, weight, bias)
    summed = x
    if residual is not None:
        x, residual, summed = alike(x, residual)
    out = summed.new_empty(summed.shape) if centre else torch.empty_like(summed)
    outputs = (out, summed if keep_sum and residual is not None else None)
    weight, bias = vector(weight, x.shape[-1]), vector(bias, x.shape[-1])
    over_rows(kernel, outputs, (x, residual), weight, bias, centre, float(eps), float(offset), **knobs)
    return out, summed


def multiply_gated(kernel: Kernel, gate: Tensor, up: Tensor, activation: str, **knobs: int) -> Tensor:
    check_operands(gate, up)
    gate, up, out = alike(gate, up)
    over_rows(kernel, (out,), (gate, up), activation_code(activation), **knobs)
    return out


def rotate(
    kernel: Kernel,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    repeat: bool,
    norm: tuple[Tensor | None, float, float] | None = None,
    **knobs: int,
) -> Tensor:
    """`norm` is the weight, eps and offset of an RMSNorm to apply first."""
    weight, eps, offset = norm or (None, 0.0, 0.0)
    check_operands(x, cos, sin, weight)
    *leading, width = x.shape
    entries = cos.shape[-1]
    rotated = 2 * entries if repeat else entries
    if rotated % 2 or not 0 < rotated <= width or sin.shape[-1] != entries:
        raise ValueError(f"Tables of widths {entries} and {sin.shape[-1]} do not fit heads of size {width}.")
    # Eager code joins a partial rotation with `cat`, whose result is contiguous.
    out = torch.empty_like(x) if rotated == width else x.new_empty(x.shape)
    # The parts of a complex table are strided. Copied later, they would be as large as x, and x would be copied too.
    cos, sin = ((t if t.stride(-1) == 1 else t.contiguous()).expand(*leading, entries) for t in (cos, sin))
    settings = (rotated // 2, interleaved, repeat, norm is not None, float(eps), float(offset))
    over_rows(kernel, (out,), (x, cos, sin), vector(weight, width), *settings, **knobs)
    return out


def exponentiate(
    kernel: Kernel,
    x: Tensor,
    scale: float | None,
    bias: Tensor | None,
    hidden: Tensor | None,
    fill: float,
    **knobs: int,
) -> Tensor:
    check_operands(x, bias)
    if hidden is not None and (hidden.dtype, hidden.device) != (torch.bool, x.device):
        raise ValueError(f"Expected a boolean mask on {x.device}, not {hidden.dtype} on {hidden.device}.")
    out, sides = x.new_empty(x.shape), [side if side is None else side.expand(x.shape) for side in (bias, hidden)]
    over_rows(kernel, (out,), (x, *sides), 1.0 if scale is None else float(scale), float(fill), **knobs)
    return out


def normalize_groups(
    kernel: Kernel,
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
    **knobs: int,
) -> Tensor:
    """The kernel sees [batch, channels, positions], dense in one of the two memory formats."""
    check_operands(x, weight, bias)
    if x.dim() < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"Cannot divide the channels of shape {tuple(x.shape)} into {groups} groups.")
    batch, channels = x.shape[:2]
    weight, bias, code = vector(weight, channels), vector(bias, channels), activation_code(activation)
    channels_last = x.dim() in (4, 5) and x.stride(1) == 1 and not x.is_contiguous()
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x.contiguous()
    out = torch.empty_like(x)
    if not SHAPES_ONLY.get() and x.numel():
        positions = x.numel() // (batch * channels)
        kernel(out, x, weight, bias, batch, channels, positions, groups, channels_last, code, float(eps), **knobs)
    return out


def attention_result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    check_operands(q, k, v, None if mask is None or mask.dtype is torch.bool else mask)
    batch, heads, length, size = q.shape
    _, kv_heads, keys, value_size = v.shape
    if not kv_heads or heads % kv_heads or k.shape[1:] != (kv_heads, keys, size):
        raise ValueError(f"Queries {tuple(q.shape)}, keys {tuple(k.shape)} and values {tuple(v.shape)} do not fit.")
    return q.new_empty((batch, length, heads, value_size)).transpose(1, 2)


def head_rows(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """The tensor with dense rows, and its other three strides."""
    outer, middle, inner, step = strides = tensor.stride()
    if step != 1:
        once = tensor[tuple(slice(None if stride else 1) for stride in strides[:3])]  # What is broadcast stays so.
        tensor = once.contiguous().expand(tensor.shape)
        outer, middle, inner, _ = tensor.stride()
    return tensor, outer, middle, inner
