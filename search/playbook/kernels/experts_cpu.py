"""A mixture of experts, on the C++ linear layer."""

from typing import Literal

import torch
from torch import Tensor

from ._experts import mix
from ._launch import launcher
from .linear_cpu import linear


def _kernel(
    out: Tensor, x: Tensor, indices: Tensor, shares: Tensor, gate: Tensor, up: Tensor | None, down: Tensor,
    activation: str, *, method: Literal[0, 2, 3, 4],
) -> None:  # fmt: skip
    chosen, order = indices.flatten().sort(stable=True)
    named, counts = (part.tolist() for part in chosen.unique_consecutive(return_counts=True))
    tokens, factors = (order // indices.shape[1]).split(counts), shares.flatten()[order, None].float().split(counts)
    total = out.zero_().float()
    for expert, rows, factor in zip(named, tokens, factors, strict=True):
        if 0 <= expert < len(gate):
            own = x.index_select(0, rows)
            ups = None if up is None else linear(own, up[expert], method=method)
            hidden = linear(own, gate[expert], None, activation, None, ups, method=method)
            total.index_add_(0, rows, torch.mul(linear(hidden, down[expert], method=method), factor))
    out.copy_(total)


@launcher
def experts(
    x: Tensor,
    indices: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    activation: str,
    *,
    method: Literal[0, 2, 3, 4] = 0,
) -> Tensor:
    """For each token, the sum over its chosen experts e of share * down[e] @ (activation(gate[e] @ x) * (up[e] @ x)).

    x is [tokens, width], indices and shares [tokens, chosen], gate and up [experts, inner, width], and down
    [experts, width, inner]. Weights may be views. An index that names no expert adds nothing. Each expert's rows stay
    in the cache from the first product to the sum. `method` is that of `linear`.
    """
    return mix(_kernel, x, indices, shares, (gate, up, down), activation, method=method)
