"""The gated delta rule, in C++."""

from torch import Tensor

from ._cpp import build
from ._delta_rule import apply_rule
from ._launch import launcher

_kernel = build(__file__)


@launcher
def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    scale: float = 1.0,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """With S = exp(decay) S, then S += k (beta (v - k S)), the result is scale q S, token by token.

    query and key are [batch, tokens, key heads, depth], value [batch, tokens, heads, width], and decay and beta
    [batch, tokens, heads]. A decay may also have a value for each row of S, as a last dimension. With `eps`, q and k
    are first divided by sqrt(their squares + eps). Also returns the last S, [batch, heads, depth, width].
    Each token takes one pass over a state that stays in the first-level cache.
    """
    return apply_rule(_kernel, (query, key, value), (decay, beta), state, scale, eps)
