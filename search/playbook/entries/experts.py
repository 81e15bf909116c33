"""The experts become grouped products that gather their own tokens, with the activation and the shares inside."""

import torch
from torch import Tensor

from kernelgrove.core.tape.graph import Tape, notes, value
from kernelgrove.core.tape.probes import MOVES, PRODUCTS, Computation, Role, Sizes, identify
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._activations import ACTIVATIONS, POINTWISE
from kernelgrove.search.playbook.entries._pieces import replace_results

TITLE = "Group the experts' products"
STAGE = 5


def reference(
    x: Tensor,
    indices: Tensor,
    shares: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    activation: str,
) -> Tensor:
    hidden = ACTIVATIONS[activation](torch.einsum("tkih,th->tki", gate[indices], x))
    if up is not None:
        hidden = hidden * torch.einsum("tkih,th->tki", up[indices], x)
    return torch.einsum("tkhi,tki,tk->th", down[indices], hidden, shares)


def _distinct_experts(noise: Tensor, sizes: Sizes) -> Tensor:
    draws = torch.rand(len(noise), sizes["e"], generator=torch.Generator().manual_seed(0))
    return draws.argsort(-1)[:, : sizes["k"]]


def _of_one_stack(both: Tensor, gate_at: int, **rest: Tensor) -> list[Tensor]:
    halves = both.chunk(2, 1)
    return [reference(gate=halves[gate_at], up=halves[1 - gate_at], **rest)]  # type: ignore[arg-type]


def _stack(layouts: str, optional: bool = False) -> Role:
    return Role(layouts, optional, fill=lambda noise, sizes: noise / sizes["h"] ** 0.5)


_INPUTS = {
    "x": Role("th"),
    "indices": Role("tk", fill=_distinct_experts, is_index=True),
    "shares": Role("tk"),
    "down": _stack("ehi eih"),
}
_OPERATORS = {
    *MOVES, *PRODUCTS, *POINTWISE, "linear", "mm", "grouped_mm", "grouped_mm_fallback", "histc", "cumsum",
    "masked_fill", "index_add", "index_select", "index_copy", "gather", "scatter", "scatter_add",
}  # fmt: skip
_SMALL = {"t": 7, "h": 12, "i": 8, "j": 16}  # Grouped products take rows that are multiples of 16 bytes.
_ONE_STACK = Computation(_INPUTS | {"both": _stack("ejh ehj")}, [Role("th")], _OPERATORS, _SMALL, _of_one_stack)
_TWO_STACKS = Computation(
    _INPUTS | {"gate": _stack("eih ehi"), "up": _stack("eih ehi", optional=True)},
    [Role("th")],
    _OPERATORS,
    _SMALL,
    lambda up=None, **rest: [reference(up=up, **rest)],
)


def rewrite(tape: Tape, language: Language) -> None:
    variants = [{"activation": name} for name in ACTIVATIONS]
    either_half = [{**variant, "gate_at": at} for at in (0, 1) for variant in variants]
    for piece in tape.find("piece"):
        match = identify(tape, piece, _ONE_STACK, either_half) or identify(tape, piece, _TWO_STACKS, variants)
        if not match:
            continue
        stacks = dict(match.inputs)
        x, indices, shares = (stacks.pop(name) for name in ("x", "indices", "shares"))
        if not (fits_kernel(x, shares) and value(indices).dtype in (torch.int32, torch.int64)):
            continue
        if all(value(tensor).dtype == value(x).dtype for tensor in stacks.values()):
            if "both" in stacks:
                halves, at = tape.add(piece, "chunk", stacks["both"], 2, dim=1), match.variant["gate_at"]
                for name, index in (("gate", at), ("up", 1 - at)):
                    stacks[name] = tape.item(piece, halves, index, value(halves)[index])
                    notes(stacks[name]).name = f"{name}_weights"
            arguments = (x, indices, shares, *map(stacks.get, ("gate", "up", "down")), match.variant["activation"])
            replace_results(tape, piece, match, tape.add(piece, kernel(language, "experts"), *arguments, like=x))
