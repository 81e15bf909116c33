"""Cross entropy, in C++."""

from typing import Any

from torch import Tensor

from ._cpp import build
from ._cross_entropy import score
from ._launch import launcher

_run = build(__file__)


def _kernel(targets: Tensor, *rest: Any) -> None:
    _run(targets.data_ptr(), *rest)


@launcher
def cross_entropy(
    logits: Tensor, targets: Tensor, ignore_index: int = -100, reduction: str = "mean", wide: bool = False
) -> Tensor:
    """F.cross_entropy of [rows, classes] logits, which are read once. The result is float32 if `wide`.

    A target that names no class gives NaN.
    """
    return score(_kernel, logits, targets, ignore_index, reduction, wide)
