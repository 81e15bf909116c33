"""RMSNorm over the last dimension, in Triton."""

from typing import Literal

from torch import Tensor

from ._launch import launcher
from ._norm import kernel
from ._operators import normalize


@launcher
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * (weight + offset), reading x from memory once."""
    return normalize(kernel, x, None, weight, None, eps, offset=offset, rows=rows, warps=warps)[0]


@launcher
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    *,
    rows: Literal[0, 1, 2, 4, 8, 16] = 0,
    warps: Literal[0, 1, 2, 4, 8, 16] = 0,
) -> tuple[Tensor, Tensor]:
    """The RMSNorm of x + residual, and that sum, which is never read back from memory."""
    return normalize(kernel, x, residual, weight, None, eps, offset=offset, rows=rows, warps=warps)
