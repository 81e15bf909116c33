"""The experts become grouped products that gather their own tokens, with the activation and the shares inside."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernelgrove.core.tape.graph import Piece, Tape, alike, notes, only_user, op, value
from kernelgrove.core.tape.probes import LONG, MOVES, PRODUCTS, Computation, Match, Role, Sizes, identify
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._activations import ACTIVATIONS, POINTWISE
from kernelgrove.search.playbook.entries._epilogues import other_operand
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
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    limit: float = math.inf,
    shift: float = 0.0,
) -> Tensor:
    def product(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
        return (weight[indices] @ rows[..., None])[..., 0] + (0 if bias is None else bias[indices])

    hidden = ACTIVATIONS[activation](product(gate, gate_bias, x[:, None]).clamp(max=limit))
    if up is not None:
        hidden = hidden * (product(up, up_bias, x[:, None]).clamp(-limit, limit) + shift)
    return (product(down, down_bias, hidden) * shares[..., None]).sum(1)


def _distinct_experts(noise: Tensor, sizes: Sizes) -> Tensor:
    draws = torch.rand(len(noise), sizes["e"], generator=torch.Generator().manual_seed(0))
    if len(noise) >= LONG:  # One expert gets every token, which shows whether it has a capacity.
        draws[:, 0] = -1
    return draws.argsort(-1)[:, : sizes["k"]]


def _half(size: int, order: str, name: str) -> slice:
    """Where the gate's or up's rows lie in a stack of both."""
    is_first = (name == "gate") == (order != "up first")
    if order == "in turn":
        return slice(0 if is_first else 1, None, 2)
    return slice(size // 2) if is_first else slice(size // 2, None)


def _of_one_stack(both: Tensor, order: str, both_bias: Tensor | None = None, **rest: Any) -> list[Tensor]:
    for name in ("gate", "up"):
        half = _half(both.shape[1], order, name)
        rest |= {name: both[:, half], f"{name}_bias": None if both_bias is None else both_bias[:, half]}
    return [reference(**rest)]


def _stack(layouts: str, optional: bool = False) -> Role:
    return Role(layouts, optional, fill=lambda noise, sizes: noise / sizes["h"] ** 0.5)


_INPUTS = {
    "x": Role("th"),
    "indices": Role("tk", fill=_distinct_experts, is_index=True),
    "shares": Role("tk"),
    "down": _stack("ehi eih"),
    "down_bias": Role("eh", optional=True),
}
_OPERATORS = {
    *MOVES, *PRODUCTS, *POINTWISE, "linear", "mm", "grouped_mm", "grouped_mm_fallback", "histc", "cumsum",
    "masked_fill", "index_add", "index_select", "index_copy", "gather", "scatter", "scatter_add", "clamp",
}  # fmt: skip
_SMALL = {"t": 7, "h": 12, "i": 8, "j": 16}  # Grouped products take rows that are multiples of 16 bytes.
_ONE_STACK = Computation(
    _INPUTS | {"both": _stack("ejh ehj"), "both_bias": Role("ej", optional=True)},
    [Role("th")],
    _OPERATORS,
    _SMALL,
    _of_one_stack,
)
_TWO_STACKS = Computation(
    _INPUTS
    | {"gate": _stack("eih ehi"), "up": _stack("eih ehi", optional=True)}
    | {"gate_bias": Role("ei", optional=True), "up_bias": Role("ei", optional=True)},
    [Role("th")],
    _OPERATORS,
    _SMALL,
    lambda up=None, **rest: [reference(up=up, **rest)],
)


def rewrite(tape: Tape, language: Language) -> None:
    for piece in tape.find("piece"):
        assert isinstance(piece.target, Piece)
        variants = _variants(piece.target.clamps)
        ordered = [{**each, "order": order} for order in ("gate first", "up first", "in turn") for each in variants]
        match = identify(tape, piece, _ONE_STACK, ordered) or identify(tape, piece, _TWO_STACKS, variants)
        if not match:
            continue
        x, indices, shares = (match.inputs[name] for name in ("x", "indices", "shares"))
        weights = [node for node in match.inputs.values() if node not in (indices, shares)]
        is_plain = "limit" not in match.variant and not any(name.endswith("_bias") for name in match.inputs)
        fits = fits_kernel(x, shares) and value(indices).dtype in (torch.int32, torch.int64)
        if fits and all(value(node).dtype == value(x).dtype for node in weights) and (is_plain or language == "triton"):
            call = _replace(tape, piece, match, language)
            if language == "triton":
                _take_residual(tape, call)


def _variants(clamps: frozenset[tuple[Any, Any]]) -> list[dict[str, Any]]:
    """The limit is read from the piece's own clamps, since a probe may never reach it."""
    if not clamps:
        return [{"activation": name} for name in ACTIVATIONS]
    limit = next(iter(clamps))[1]
    if limit is None or clamps != {(None, limit), (-limit, limit)}:
        return []
    forms = itertools.product(ACTIVATIONS, (0.0, 1.0))
    return [{"activation": name, "limit": limit, "shift": shift} for name, shift in forms]


def _replace(tape: Tape, piece: Node, match: Match, language: Language) -> Node:
    inputs, settings = dict(match.inputs), dict(match.variant)
    order = settings.pop("order", "")
    for suffix in ("", "_bias"):
        both = inputs.pop(f"both{suffix}", None)
        for name in ("gate", "up") if both else ():
            half = tape.add(piece, operator.getitem, both, (slice(None), _half(value(both).shape[1], order, name)))
            inputs[name + suffix], notes(half).name = half, name + (suffix or "_weights")
    arguments = [inputs.pop(name, None) for name in ("x", "indices", "shares", "gate", "up", "down")]
    target, activation = kernel(language, "experts"), settings.pop("activation")
    call = tape.add(piece, target, *arguments, activation, like=arguments[0], **inputs, **settings)
    replace_results(tape, piece, match, call)
    return call


def _take_residual(tape: Tape, call: Node) -> None:
    """The first term added to its result, or the second if the first is a shared expert that comes later."""
    tape.prune()
    result = call
    for _ in range(2):
        result = step if op(step := only_user(result)) == "reshape" and step else result
        total = only_user(result)
        other = other_operand(total, "add", result)
        if not (total and other and alike(other, total) and fits_kernel(result)):
            return
        if other < call:
            call.kwargs = {**call.kwargs, "residual": tape.add(call, "reshape_as", other, call.args[0])}
            notes(result).restrided = True
            tape.replace(total, result, [result])
            return
        result = total
