"""The choice of experts, in C++."""

from torch import Tensor

from ._cpp import build
from ._experts import choose
from ._launch import launcher

_run = build(__file__)


def _kernel(shares: Tensor, indices: Tensor, logits: Tensor, *settings: int) -> None:
    _run(shares, indices.data_ptr(), logits, *settings)


@launcher
def routing(logits: Tensor, count: int, normalize: bool = False, wide: bool = False) -> tuple[Tensor, Tensor]:
    """The `count` largest of softmax(logits), and their indices. Of equal ones, the first are taken.

    With `normalize` they are scaled to sum to 1, and with `wide` they are float32.
    """
    return choose(_kernel, logits, count, normalize, wide)
