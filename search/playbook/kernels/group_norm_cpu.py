"""GroupNorm with an activation, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._operators import normalize_groups

_kernel = build(__file__)


@launcher
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str = "identity"
) -> Tensor:
    """activation(F.group_norm(...)) in two passes over x. A channels-last input gives a channels-last result."""
    return normalize_groups(_kernel, x, groups, weight, bias, eps, activation)
