"""Rotary position embedding, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._operators import rotate

_kernel = build(__file__)


@launcher
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, repeat: bool = False) -> Tensor:
    """x * cos + rotate(x) * sin in one pass, in x's dtype. The part of a head beyond the tables passes through.

    Pairs are neighbours if `interleaved`, else half the rotated width apart. With `repeat`, a pair shares one entry.
    """
    return rotate(_kernel, x, cos, sin, interleaved, repeat)


@launcher
def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    repeat: bool = False,
) -> Tensor:
    """`rope` of the RMSNorm of each head, in one pass."""
    return rotate(_kernel, x, cos, sin, interleaved, repeat, (weight, eps, offset))
