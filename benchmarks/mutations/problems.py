"""Small targets for the playbook's Triton kernels, at awkward sizes and strides, each with its right candidate."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Weighted(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))


class AddLayerNorm(Weighted):
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return F.layer_norm(total, total.shape[-1:], self.weight, self.bias, 1e-5), total


class RmsNorm(Weighted):
    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], 1 + self.weight, 1e-6)


class NormedRope(Weighted):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turned, rest = F.rms_norm(x, x.shape[-1:], 1 + self.weight, 1e-6).split(cos.shape[-1], -1)
        first, second = turned.chunk(2, -1)
        return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1).transpose(1, 2).contiguous()


class InterleavedRope(nn.Module):
    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x[..., ::2], x[..., 1::2]
        return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


class GroupNorm(Weighted):
    def forward(self, x: Tensor) -> Tensor:
        return F.silu(F.group_norm(x, 2, self.weight, self.bias, 1e-5))


class Softmax(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.softmax(-1)


class Gated(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> list[Tensor]:
        gelus = [F.gelu(gate, approximate=form) for form in ("none", "tanh")]
        return [each * up for each in (F.silu(gate), gate.relu().square(), gate * (1.702 * gate).sigmoid(), *gelus)]


@dataclass(frozen=True)
class Problem:
    module: Callable[[], nn.Module]
    inputs: Callable[[], tuple[Tensor, ...]]
    source: str
    dtype: torch.dtype = torch.float32


def _view(*shape: int) -> Tensor:
    """No two dimensions of it can be merged, so every stride matters."""
    return torch.randn([size + 1 for size in shape])[tuple(map(slice, shape))]


def _tables(*shape: int) -> tuple[Tensor, Tensor]:
    return (angles := 3 * torch.randn(shape)).cos(), angles.sin()


def _source(file: str, function: str, parameters: str, result: str) -> str:
    return f"from .kernels.{file} import {function}\n\n\ndef forward(self, {parameters}):\n    return {result}\n"


_LAYER_NORM = _source(
    "layer_norm", "add_layer_norm", "x, r", "add_layer_norm(x, r, self.weight, self.bias, 1e-5, rows=8)"
)
_RMS_NORM = _source("rms_norm", "rms_norm", "x", "rms_norm(x, self.weight, 1e-6, 1.0, rows=8)")
_SOFTMAX = _source("softmax", "softmax", "x", "softmax(x, rows=8)")
_GROUP_NORM = _source(
    "group_norm", "group_norm", "x", "group_norm(x, 2, self.weight, self.bias, 1e-5, 'silu', tile=1024, steps=2)"
)
_ACTIVATIONS = "[gated(gate, up, name, tile=256) for name in ('silu', 'relu2', 'quick_gelu', 'gelu', 'gelu_tanh')]"
_ROPE = "rms_norm_rope(x, self.weight, 1e-6, 1.0, cos, sin, rows=8).transpose(1, 2).contiguous()"
_WIDE = 16384 + 100

PROBLEMS = {
    "layer norm": Problem(lambda: AddLayerNorm(50), lambda: (_view(2, 2, 3, 50), _view(2, 2, 3, 50)), _LAYER_NORM),
    "wide layer norm": Problem(lambda: AddLayerNorm(_WIDE), lambda: (_view(2, _WIDE), _view(2, _WIDE)), _LAYER_NORM),
    "RMS norm": Problem(lambda: RmsNorm(50), lambda: (_view(2, 2, 3, 50),), _RMS_NORM, torch.float16),
    "softmax": Problem(Softmax, lambda: (_view(2, 2, 3, 50),), _SOFTMAX),
    "wide softmax": Problem(Softmax, lambda: (_view(2, _WIDE),), _SOFTMAX),
    "gates": Problem(
        Gated, lambda: (_view(2, 2, 3, 20), _view(2, 2, 3, 20)), _source("gated", "gated", "gate, up", _ACTIVATIONS)
    ),
    "wide gates": Problem(
        Gated,
        lambda: (_view(2, 300), _view(2, 300)),
        _source("gated", "gated", "gate, up", _ACTIVATIONS),
        torch.bfloat16,
    ),
    "normed RoPE": Problem(
        lambda: NormedRope(34),
        lambda: (_view(2, 2, 3, 34), *_tables(2, 1, 3, 24)),
        _source("rope", "rms_norm_rope", "x, cos, sin", _ROPE),
    ),
    "interleaved RoPE": Problem(
        InterleavedRope,
        lambda: (_view(2, 2, 3, 24), *_tables(3, 12)),
        _source("rope", "rope", "x, cos, sin", "rope(x, cos, sin, True, True, rows=8)"),
        torch.bfloat16,
    ),
    "group norm": Problem(
        lambda: GroupNorm(6), lambda: (torch.randn(2, 6, 17, 19).to(memory_format=torch.channels_last),), _GROUP_NORM
    ),
    "planar group norm": Problem(lambda: GroupNorm(6), lambda: (torch.randn(2, 6, 9, 19),), _GROUP_NORM),
}
