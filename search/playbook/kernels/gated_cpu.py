"""A gated activation, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._operators import multiply_gated

_kernel = build(__file__)


@launcher
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """activation(gate) * up in one pass. Views cut from a merged projection are read in place."""
    return multiply_gated(_kernel, gate, up, activation)
