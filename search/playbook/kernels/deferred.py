"""Leaves RoPE to the attention kernel, where a cache of fixed size lets that kernel store the new token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .rope import rms_norm_rope, rope


@dataclass(frozen=True, eq=False)  # The Dynamo of torch 2.11 would hash it before it has its fields.
class _Deferred:
    x: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool
    repeat: bool
    norm: Tensor | None
    eps: float
    offset: float

    def __call__(self) -> Tensor:
        rotation = (self.cos, self.sin, self.interleaved, self.repeat)
        if self.norm is None:
            return rope(self.x, *rotation)
        return rms_norm_rope(self.x, self.norm, self.eps, self.offset, *rotation)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape


def deferred_rope(
    cache: Any,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    repeat: bool = False,
    norm: Tensor | None = None,
    eps: float = 0.0,
    offset: float = 0.0,
) -> Tensor | Callable[[], Tensor]:
    """`rope`, or with `norm` `rms_norm_rope`, of one token's heads.

    The result may only be the query of `attention`, or the key of a `cache.update` whose results go straight there.
    """
    later = _Deferred(x, cos, sin, interleaved, repeat, norm, eps, offset)
    return later if getattr(cache, "takes_deferred", False) else later()
