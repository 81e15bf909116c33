"""A causal depthwise convolution along tokens, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._sequences import convolve

_kernel = build(__file__)


@launcher
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, channels_last: bool = False) -> Tensor:
    """The activation of a depthwise conv1d that sees only earlier tokens, in one pass and with no padded copy.

    x and the result are [batch, channels, tokens]. x may have any layout, and `channels_last` chooses the result's.
    """
    return convolve(_kernel, x if channels_last else x.contiguous(), weight, bias, activation, channels_last)
