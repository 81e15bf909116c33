"""LayerNorm over the last dimension, in Triton."""

from typing import Literal

from torch import Tensor

from ._launch import launcher
from ._norm import kernel
from ._operators import normalize


@launcher
def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, reading x from memory once."""
    return normalize(kernel, x, None, weight, bias, eps, centre=True, rows=rows, warps=warps)[0]


@launcher
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    keep_sum: bool = True,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> tuple[Tensor, Tensor | None]:
    """The LayerNorm of x + residual, and that sum if `keep_sum`. The sum is never read back from memory."""
    normed, summed = normalize(
        kernel, x, residual, weight, bias, eps, centre=True, keep_sum=keep_sum, rows=rows, warps=warps
    )
    return normed, summed if keep_sum else None
