"""What the Triton and the C++ form of scaling by channel share: x * factor + addend, around an optional LayerNorm."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._launch import activation_code, check_operands
from ._rows import over_rows


def modulate(
    kernel: Callable[..., None],
    x: Tensor,
    factor: Tensor,
    addend: Tensor | None,
    offset: float,
    activation: str = "identity",
    eps: float | None = None,
    branch: Tensor | None = None,
    gate: Tensor | None = None,
    **knobs: int,
) -> tuple[Tensor, Tensor]:
    """With `eps`, x + gate * branch is normalised first. The second result is that sum."""
    others = (factor, addend, branch, gate)
    check_operands(x, *others)
    out = torch.empty_like(x) if eps is None else x.new_empty(x.shape)
    summed = None if branch is None else torch.empty_like(x)
    tensors = [out, summed, x, *(None if other is None else other.expand(x.shape) for other in others)]
    if eps is None and x.dim() == 4 and factor.shape[-1:] == (1,):  # The channels of an image are the rows' columns.
        out = torch.empty_like(x, memory_format=torch.channels_last)
        tensors = [None if t is None else t.permute(0, 2, 3, 1) for t in (out, *tensors[1:])]
    settings = (float(offset), eps is not None, float(eps or 0), activation_code(activation))
    over_rows(kernel, tensors[:2], tensors[2:], *settings, **knobs)
    return out, x if summed is None else summed
