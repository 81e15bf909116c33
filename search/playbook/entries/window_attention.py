"""On a GPU, attention inside small windows takes one tile for each head, and reads one shift mask for all images."""

import math
import operator
from typing import Any

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, argument, notes, op, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._epilogues import other_operand
from kernelgrove.search.playbook.entries._sdpa import find_fused_attention
from kernelgrove.search.playbook.entries.cosine_scale import is_head_factor, is_unit

TITLE = "Use the window attention kernel"
STAGE = 15
_MOST_KEY_BYTES, _WIDEST_HEAD = 512, 64  # For each column of the keys, which must fit shared memory.


def rewrite(tape: Tape, language: Language) -> None:
    for node, (q, k, v), options in find_fused_attention(tape) if language == "triton" else ():
        total = options.pop("attn_mask", None)
        if fits_kernel(total) and options.keys() <= {"scale"} and _are_windows(tape, q, k, v):
            terms = _terms(tape, total, q, node)
            if found := _cosine(q, k):
                (q, k), options = found[0], options | found[1]
            call = tape.add(node, kernel(language, "window_attention"), q, k, v, *terms, like=node, **options)
            notes(call).restrided, notes(call).hint = True, "attended"
            tape.replace(node, call)


def _cosine(q: Node, k: Node) -> tuple[tuple[Node, Node], dict[str, Any]] | None:
    """The queries and keys before they were normalised, and the options with which the kernel does that."""
    unit = q.all_input_nodes[0] if op(q) == "mul" else q
    factor = other_operand(q, "mul", unit)
    if not (factor and is_unit(unit) and is_unit(k) and is_head_factor(factor, unit)):
        return None
    eps, other = (argument(node, 3, "eps", 1e-12) for node in (unit, k))
    plain = argument(unit, 0, "input"), argument(k, 0, "input")
    return (plain, {"cosine": factor, "eps": eps}) if eps == other and type(eps) is float else None


def _are_windows(tape: Tape, q: Node, k: Node, v: Node) -> bool:
    """Only their number may be free."""
    shapes = {shape[1:] for node in (q, k, v) for shape in notes(node).sizes}
    is_known = (not tape.free or len(notes(v).sizes) > 1) and not notes(v).uncertain
    _, _, tokens, size = value(q).shape
    is_alike = len(shapes) <= 1 and value(q).shape == value(k).shape == value(v).shape
    return is_known and is_alike and 1 < tokens <= _MOST_KEY_BYTES // value(q).element_size() and size <= _WIDEST_HEAD


def _terms(tape: Tape, total: Node, q: Node, before: Node) -> tuple[Node, Node | None]:
    """The bias, and the sum of the masks as they were before they were copied for each image."""
    if op(total) == "add" and len(total.all_input_nodes) == 2 and not total.kwargs:
        rest, spread = total.all_input_nodes
        if fits_kernel(rest, spread) and (source := _before_spreading(spread, q)):
            (bias, other), mask = _terms(tape, rest, q, before), tape.add(before, "squeeze", source, 0)
            if other is None:
                return bias, mask
            is_alike = value(other).shape == value(mask).shape
            return (bias, tape.add(before, operator.add, other, mask)) if is_alike else (rest, mask)
    return total, None


def _before_spreading(spread: Node, q: Node) -> Node | None:
    """[1, windows, heads, queries, keys], if `spread` repeats that for each image."""
    if op(spread) == "kernels.regrouped":
        mask, groups = argument(spread, 0, "mask"), argument(spread, 1, "groups")
        by_window = len(groups) == 3 and value(groups[2]) == value(q).shape[1]
    elif op(spread) == "reshape" and op(repeated := argument(spread, 0, "input")) == "expand":
        mask, sizes = argument(repeated, 0, "input"), notes(repeated).sizes
        by_window = [shape[1:] for shape in sizes] == [shape[1:] for shape in notes(mask).sizes]
        by_window &= notes(spread).sizes == [(math.prod(shape[:2]), *shape[2:]) for shape in sizes]
    else:
        return None
    shapes = notes(mask).sizes or [value(mask).shape]
    return mask if by_window and all(len(shape) == 5 and shape[0] == 1 for shape in shapes) else None
