"""The checks that the Triton and the C++ form of cross entropy share."""

import torch
from torch import Tensor

from ._launch import SHAPES_ONLY, check_operands
from ._sequences import Kernel, check_shapes


def score(
    kernel: Kernel, logits: Tensor, targets: Tensor, ignore_index: int, reduction: str, wide: bool, **knobs: int
) -> Tensor:
    """The kernel fills float32 losses, and the result from them unless they are the result."""
    check_operands(logits)
    rows, width = logits.shape
    check_shapes(targets=(targets, (rows,)))
    if targets.dtype != torch.int64 or targets.device != logits.device:
        raise ValueError(f"Expected int64 targets on {logits.device}, not {targets.dtype} on {targets.device}.")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"Unknown reduction {reduction!r}. Choose from none, sum, mean.")
    dtype = torch.float32 if wide else logits.dtype
    losses = logits.new_empty(rows, dtype=dtype if reduction == "none" else torch.float32)
    total = None if reduction == "none" else logits.new_empty((), dtype=dtype)
    if not SHAPES_ONLY.get():
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        settings = (rows, width, ignore_index, reduction == "mean")
        kernel(targets.contiguous(), losses, total, logits, logits.stride(0), *settings, **knobs)
    return losses if total is None else total
