"""Reads written-out attention scores back to their queries, keys, scale and masks."""

import math
import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import CASTS, Kernel, Tape, ancestors, argument, is_tensor, notes, only_user, op, value
from kernelgrove.core.tape.printer import can_check_early
from kernelgrove.core.tape.sizes import is_fixed
from kernelgrove.core.training.calls import TrainingCall
from kernelgrove.search.playbook.kernels.regrouped import regrouped

_SWALLOWS_SCORES = -1e30  # Adding such a fill gives what filling gives, in a row that is all masked too.
_HIDES_A_KEY = -1e4
_PRODUCTS = ("matmul", "einsum", "baddbmm")
_BETWEEN = {*CASTS, "mul", "div", "add", "masked_fill", "where", "contiguous", "tanh"}


@dataclass(frozen=True)
class Mask:
    tensor: Node
    scale: float
    """What the scores are multiplied by afterwards."""
    fill: float | None = None
    """None if the tensor is added."""
    hides: bool = False
    """Whether true means hidden."""
    groups: tuple[Any, ...] | None = None
    """The leading sizes that the scores were reshaped to when it was applied."""


@dataclass
class Scores:
    q: Node
    k: Node
    scale: float = 1.0
    masks: list[Mask] = field(default_factory=list)
    """The last to be applied comes first."""
    steps: list[Node] = field(default_factory=list)
    """From the softmax back to the product."""
    cap: float | None = None
    """If set, the scores are cap * tanh(scale * q @ k.T) before the masks."""


def parse_scores(tape: Tape, node: Node) -> Scores | None:
    scores = Scores(node, node)
    while op(node) not in _PRODUCTS:
        scores.steps.append(node)
        inner = _peel(node, scores)
        if inner is None or not only_user(inner):
            return None
        node = inner
    scores.steps.append(node)
    if not (operands := _peel_baddbmm(node, scores) if op(node) == "baddbmm" else product_operands(tape, node)):
        return None
    scores.q, scores.k = _unscaled(operands[0], scores), _transposed(tape, _unscaled(operands[1], scores), node)
    scores.k = _unscaled(scores.k, scores)
    return scores


def regroups(node: Node) -> bool:
    """Whether it reshapes only the dimensions before the queries and the keys."""
    if op(node) != "reshape" or node.op != "call_method" or not len(node.args) - 1 == value(node).ndim > 2:
        return False
    return [shape[-2:] for shape in notes(node).sizes] == [s[-2:] for s in notes(node.all_input_nodes[0]).sizes]


def _peel_baddbmm(node: Node, scores: Scores) -> tuple[Node, Node] | None:
    bias, a, b = (argument(node, at, name) for at, name in enumerate(("input", "batch1", "batch2")))
    beta, alpha = (_number(node.kwargs.get(name, 1)) for name in ("beta", "alpha"))
    if beta is None or alpha is None or not 0 < alpha < math.inf or len(node.args) > 3 or (beta and scores.cap):
        return None
    if beta:
        scores.masks.append(Mask(bias, scores.scale * beta))
    scores.scale *= alpha
    return a, b


def product_operands(tape: Tape, node: Node) -> tuple[Node, Node] | None:
    """`a` and `b` such that the step is `a @ b`."""
    if op(node) == "matmul" and len(node.args) == 2:
        return argument(node, 0, ""), argument(node, 1, "")
    if op(node) != "einsum" or len(node.all_input_nodes) != 2 or "->" not in (equation := str(node.args[0])):
        return None
    terms, result = equation.replace(" ", "").replace("...", "*").split("->")
    (left, right), (a, b) = terms.split(","), node.all_input_nodes
    batch, column, inner = result[:-2], result[-1:], left[-1]
    if left != result[:-1] + inner or inner in result or right not in (batch + inner + column, batch + column + inner):
        return None
    return a, (b if right[-1] == column else tape.add(node, "transpose", b, -2, -1))


def _peel(node: Node, scores: Scores) -> Node | None:
    """Notes what one step does to the scores, and returns the scores before it."""
    name, args = op(node), node.args
    if name in CASTS or name == "contiguous":
        return node.all_input_nodes[0]
    if regroups(node):
        scores.masks = [replace(mask, groups=mask.groups or node.args[1:-2]) for mask in scores.masks]
        return node.all_input_nodes[0]
    if scaled := constant_factor(node):
        scores.scale *= scaled[1]
        return scaled[0]
    if scores.cap is not None:
        return None
    if name == "tanh":
        scores.cap, scores.scale = scores.scale, 1
        return node.all_input_nodes[0]
    if name == "add" and not node.kwargs and all(map(is_tensor, args)):
        inner, bias = sorted(node.all_input_nodes, key=_last_product, reverse=True)
        scores.masks.append(Mask(bias, scores.scale))
        return inner
    forms: list[tuple[Any, ...]] = []
    if name == "masked_fill":
        forms = [(args[0], argument(node, 1, "mask"), argument(node, 2, "value"), True)]
    elif name == "where" and len(args) == 3:
        first, mask = (args[0], args[1]) if node.op == "call_method" else (args[1], args[0])
        forms = [(first, mask, args[2], False), (args[2], mask, first, True)]
    for inner, mask, other, hides in forms:
        if (fill := _number(other)) is not None and fill * scores.scale <= _HIDES_A_KEY:
            scores.masks.append(Mask(mask, scores.scale, fill * scores.scale, hides))
            return inner
    return None


def _last_product(node: Node) -> list[int]:
    """How directly it comes from a product: the scores do so more than a bias, whose path holds other steps."""
    chains = ancestors(node, lambda n: op(n) in _BETWEEN), ancestors(node, lambda n: op(n) in _BETWEEN or regroups(n))
    return [sum(op(step) in _PRODUCTS for step in chain) for chain in chains]


def _number(item: Any) -> float | None:
    if is_tensor(item):
        return float(value(item)) if value(item).ndim == 0 and is_fixed(item) else None
    return float(item) if type(item) in (int, float) else None


def constant_factor(node: Node) -> tuple[Node, float] | None:
    if op(node) in ("mul", "div") and not node.kwargs:
        for tensor, other in [node.args, node.args[::-1]][: 2 if op(node) == "mul" else 1]:
            if isinstance(tensor, Node) and (factor := _number(other)) and 0 < factor < math.inf:
                return tensor, factor if op(node) == "mul" else 1 / factor
    return None


def _unscaled(node: Node, scores: Scores) -> Node:
    while (scaled := constant_factor(node)) and value(scaled[0]).dtype == value(node).dtype:
        scores.steps.insert(0, node)
        node, scores.scale = scaled[0], scores.scale * scaled[1]
    return node


def _transposed(tape: Tape, node: Node, before: Node) -> Node:
    rank = value(node).ndim
    swaps = op(node) == "transpose" and {value(dim) % rank for dim in node.args[1:]} == {rank - 2, rank - 1}
    if swaps or (node.target is getattr and node.args[1] == "mT"):
        return node.all_input_nodes[0]
    return tape.add(before, "transpose", node, -2, -1)


def build_mask(tape: Tape, scores: Scores, before: Node) -> Node | None:
    """The one mask that fused attention takes in place of all of them, if there is one with the same meaning."""
    masks = [replace(mask, tensor=_ungrouped(tape, mask, scores.q, before)) for mask in scores.masks]
    dtype, only = value(scores.q).dtype, masks[0]
    if len(masks) == 1 and only.fill is not None and not -math.inf < only.fill <= _SWALLOWS_SCORES:
        shown = tape.add(before, operator.invert, only.tensor) if only.hides else only.tensor
        if only.fill > -math.inf and not _guard_rows(tape, shown, before):
            return None
        return _two_dimensions(tape, shown, before)
    total: Any = 0.0
    for mask in reversed(masks):
        if mask.fill is None:
            term = mask.tensor if mask.scale == 1 else tape.add(before, operator.mul, mask.tensor, mask.scale)
            total = tape.add(before, operator.add, total, term) if isinstance(total, Node) else term
        elif mask.fill <= _SWALLOWS_SCORES:
            choices = (mask.fill, total) if mask.hides else (total, mask.fill)
            total = tape.add(before, torch.where, mask.tensor, *choices)
        else:
            return None
    if dtype != torch.float32 and not all(_fits(mask, dtype) for mask in masks):
        if isinstance(tape.call, TrainingCall):  # Only the kernels for inference read a mask that is wider.
            return None
        dtype = torch.float32
    if value(total).dtype != dtype:
        total = tape.add(before, "to", total, dtype)
    return _two_dimensions(tape, total, before)


def _fits(mask: Mask, dtype: torch.dtype) -> bool:
    """Whatever values were recorded: a bias by position is small in short calls, and rounds badly in long ones."""
    if mask.fill is None:
        return value(mask.tensor).dtype in (dtype, torch.bool)
    return not -math.inf < mask.fill < torch.finfo(dtype).min


def _ungrouped(tape: Tape, mask: Mask, q: Node, before: Node) -> Node:
    if mask.groups is None or value(mask.tensor).ndim <= 2:
        return mask.tensor
    like = regrouped(value(mask.tensor), list(map(value, mask.groups)), value(q))
    return tape.add(before, Kernel("regrouped", "regrouped"), mask.tensor, mask.groups, q, like=like)


def _two_dimensions(tape: Tape, mask: Node, before: Node) -> Node:
    return mask if value(mask).ndim >= 2 else tape.add(before, torch.atleast_2d, mask)


def _guard_rows(tape: Tape, shown: Node, before: Node) -> bool:
    """A mild fill averages a row that is all masked, which a fused call does not: let no such row through."""
    condition = tape.add(before, "all", tape.add(before, "any", shown, -1))
    if not value(condition) or not can_check_early(condition) or notes(shown).mutated:
        return False
    if not is_fixed(shown):
        tape.guard(before, condition)
    return True
