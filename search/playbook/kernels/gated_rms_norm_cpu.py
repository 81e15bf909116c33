"""RMSNorm times an activated gate, in C++."""

from torch import Tensor

from ._cpp import build
from ._gated_norm import normalize_gated
from ._launch import launcher

_kernel = build(__file__)


@launcher
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, activation: str, eps: float, offset: float = 0.0
) -> Tensor:
    """rms_norm(x, weight + offset) * activation(gate) in one pass."""
    return normalize_gated(_kernel, x, gate, weight, activation, eps, offset)
