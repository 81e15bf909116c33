"""The checks that the Triton and the C++ form of the gated RMSNorm share."""

from collections.abc import Callable

from torch import Tensor

from ._launch import activation_code, check_operands, vector
from ._rows import alike, over_rows


def normalize_gated(
    kernel: Callable[..., None],
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    activation: str,
    eps: float,
    offset: float,
    **knobs: int,
) -> Tensor:
    check_operands(x, gate, weight)
    x, gate, out = alike(x, gate)
    settings = (vector(weight, x.shape[-1]), float(eps), float(offset), activation_code(activation))
    over_rows(kernel, (out,), (x, gate), *settings, **knobs)
    return out
