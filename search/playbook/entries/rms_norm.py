"""RMSNorm, with the residual sum before it, reads and writes each row once in place of once for every operator."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from kernelgrove.core.tape.graph import Tape, argument, value
from kernelgrove.core.tape.regions import Region
from kernelgrove.search.playbook.entries import Language, kernel
from kernelgrove.search.playbook.entries._norms import epsilons, find_norms, replace_norm

TITLE = "Fuse RMSNorm"
STAGE = 30


def rewrite(tape: Tape, language: Language) -> None:
    for node in tape.find("rms_norm"):
        if argument(node, 3, "eps") is None:
            node.args, node.kwargs = (*node.args[:2], argument(node, 2, "weight"), _default_eps(value(node))), {}
    alone, with_sum = kernel(language, "rms_norm"), kernel(language, "rms_norm", "add_rms_norm")
    for region, (eps, offset) in find_norms(tape, _variants, most_weights=1):
        weight = region.sides[0] if region.sides else None
        replace_norm(tape, region, alone, with_sum, weight, eps=eps, **({"offset": offset} if offset else {}))


def _variants(region: Region) -> dict[tuple[float, float], Callable[..., torch.Tensor]]:
    return {(eps, offset): partial(_reference, eps, offset) for eps in epsilons(region) for offset in (0.0, 1.0)}


def _reference(eps: float, offset: float, x: torch.Tensor, weight: torch.Tensor | None = None) -> torch.Tensor:
    return F.rms_norm(x, x.shape[-1:], None if weight is None else weight + offset, eps)


def _default_eps(like: torch.Tensor) -> float:
    """That of the tensor's dtype or of float32, by torch's version and the device: a small input shows which."""
    is_small = F.rms_norm(like.new_full((1, 8), 0.01), (8,))[0, 0] > 0.9
    return torch.finfo(torch.float32 if is_small else like.dtype).eps
