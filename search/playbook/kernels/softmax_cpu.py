"""Softmax, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._operators import exponentiate

_kernel = build(__file__)


@launcher
def softmax(x: Tensor) -> Tensor:
    """Softmax over the last dimension, reading x from memory once."""
    return exponentiate(_kernel, x)
