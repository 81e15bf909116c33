"""LayerNorm over the last dimension, in C++."""

from torch import Tensor

from ._launch import launcher
from ._norm_cpu import kernel
from ._operators import normalize


@launcher
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, reading x from memory once."""
    return normalize(kernel, x, None, weight, bias, eps, centre=True)[0]


@launcher
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, keep_sum: bool = True
) -> tuple[Tensor, Tensor | None]:
    """The LayerNorm of x + residual, and that sum if `keep_sum`. The sum is never read back from memory."""
    normed, summed = normalize(kernel, x, residual, weight, bias, eps, centre=True, keep_sum=keep_sum)
    return normed, summed if keep_sum else None
