"""LayerNorm, with the residual sum before it, reads and writes each row once."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from kernelgrove.core.tape.graph import Tape
from kernelgrove.core.tape.regions import Region
from kernelgrove.search.playbook.entries import Language, kernel
from kernelgrove.search.playbook.entries._norms import epsilons, find_norms, replace_norm

TITLE = "Fuse LayerNorm"
STAGE = 30
Roles = tuple[int | None, int | None]  # Which side is the weight, and which the bias.


def rewrite(tape: Tape, language: Language) -> None:
    alone, with_sum = kernel(language, "layer_norm"), kernel(language, "layer_norm", "add_layer_norm")
    for region, (eps, roles) in find_norms(tape, _variants, most_weights=2):
        weight, bias = (None if role is None else region.sides[role] for role in roles)
        call = replace_norm(tape, region, alone, with_sum, weight, bias, eps=eps)
        if call.target == with_sum and len(call.users) == 1:
            call.update_kwarg("keep_sum", False)


def _variants(region: Region) -> dict[tuple[float, Roles], Callable[..., torch.Tensor]]:
    first, second = [*range(len(region.sides)), None, None][:2]
    forms = itertools.product(epsilons(region), [(first, second), (second, first)])
    return {(eps, roles): partial(_reference, eps, roles) for eps, roles in forms}


def _reference(eps: float, roles: Roles, x: torch.Tensor, *sides: torch.Tensor) -> torch.Tensor:
    weight, bias = (None if role is None else sides[role] for role in roles)
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
