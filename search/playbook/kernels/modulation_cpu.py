"""Scaling by channel, and adaptive LayerNorm, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._modulation import modulate

_kernel = build(__file__)


@launcher
def scale_add(x: Tensor, factor: Tensor, addend: Tensor | None, activation: str = "identity") -> Tensor:
    """activation(x * factor + addend) in one pass. An image that is scaled by channel comes out channels last."""
    return modulate(_kernel, x, factor, addend, 0, activation)[0]


@launcher
def adaptive_layer_norm(x: Tensor, scale: Tensor, shift: Tensor, offset: float, eps: float) -> Tensor:
    """layer_norm(x) * (offset + scale) + shift, reading x from memory once."""
    return modulate(_kernel, x, scale, shift, offset, eps=eps)[0]


@launcher
def add_adaptive_layer_norm(
    x: Tensor, gate: Tensor, branch: Tensor, scale: Tensor, shift: Tensor, offset: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The adaptive LayerNorm of x + gate * branch, and that sum, which is never read back from memory."""
    return modulate(_kernel, x, scale, shift, offset, eps=eps, branch=branch, gate=gate)
