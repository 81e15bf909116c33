"""The selective scan of Mamba, in C++."""

from torch import Tensor

from ._cpp import build
from ._launch import launcher
from ._sequences import scan

_kernel = build(__file__)


@launcher
def selective_scan(
    x: Tensor,
    step: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    bias: Tensor | None = None,
    state: Tensor | None = None,
    softplus: bool = False,
    wide: bool = False,
) -> tuple[Tensor, Tensor]:
    """With s = softplus(step + bias): h = exp(s a) h + s b x, and y = (c . h + skip x) silu(gate), token by token.

    x, step and gate are [batch, tokens, channels], b and c [batch, tokens, size], and a [channels, size]. Returns y,
    in float32 if `wide`, and the last h, [batch, channels, size]. The states never leave the first-level cache.
    """
    return scan(_kernel, (x, step, b, c, gate), (a, skip, bias), state, softplus, wide, channels_last=True)
