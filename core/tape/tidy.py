"""Brings a fresh tape into the plain form that entries expect: no needless writes in place, nothing computed twice."""

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.node import map_arg

from kernelgrove.core.tape.graph import Tape, call, is_tensor, notes, op, users, value
from kernelgrove.core.tape.sizes import is_argument

_SIGNS = {"add_": operator.add, "sub_": operator.sub, "mul_": operator.mul, "div_": operator.truediv}
_FRESH_LAYOUT = {"linear", "matmul", "addmm", "contiguous", "kernels.linear", "kernels.transposed", "kernels.turned"}
_VIEWS = {"getitem", "unsqueeze", "transpose", "size"}


def tidy(tape: Tape) -> None:
    _undo_writes(tape)
    tape.merge_repeats(_may_be_shared)
    _postpone_copies(tape)
    for node in tape.find("reshape"):  # A rewrite may change strides, which `view` minds and `reshape` does not.
        if node.target == "view" and not notes(node).mutated and not isinstance(node.args[-1], torch.dtype):
            node.target = "reshape"
        if node.op == "call_method" and len(node.args) == 2 and isinstance(node.args[1], tuple | list) and node.args[1]:
            node.args = (node.args[0], *node.args[1])
    for node in reversed(list(tape.find("contiguous"))):
        if not notes(node).mutated and _only_feeds_products(node):
            tape.forward_uses(node, node.all_input_nodes[0])
    tape.prune()


def keep_layouts(tape: Tape) -> None:
    """After the rewrites: a dense result keeps its order in memory, since the caller may `view` it or guard on it."""
    moved: set[Node] = set()
    for node in tape.graph.nodes:
        if notes(node).restrided or (op(node) not in _FRESH_LAYOUT and moved.intersection(node.all_input_nodes)):
            moved.add(node)
            for scope in notes(node).scopes if op(node) == "reshape" and is_tensor(node) else ():
                scope.touched |= node.args[0] in moved  # Its own code may say `view`.
    output = tape.graph.output_node()
    for result in [node for node in output.all_input_nodes if is_tensor(node) and node in moved]:
        output.replace_input_with(result, _in_recorded_order(tape, result, output))


def _in_recorded_order(tape: Tape, result: Node, before: Node) -> Node:
    real = value(result)
    order = sorted(range(real.ndim), key=lambda dim: -real.stride(dim))
    if real.is_contiguous():
        return tape.add(before, "contiguous", result, like=result)
    if notes(result).mutated or not real.permute(order).is_contiguous():
        return result
    if real.is_contiguous(memory_format=torch.channels_last):
        return tape.add(before, "contiguous", result, like=result, memory_format=torch.channels_last)
    dense = tape.add(before, "contiguous", tape.add(before, "permute", result, *order))
    return tape.add(before, "permute", dense, *map(order.index, range(real.ndim)), like=result)


def _only_feeds_products(node: Node) -> bool:
    return all(op(u) == "linear" or (op(u) == "reshape" and _only_feeds_products(u)) for u in users(node))


def _undo_writes(tape: Tape) -> None:
    """A write to a temporary that nothing else looks at becomes an ordinary step. Other writes pin their memory."""
    place = {node: at for at, node in enumerate(tape.graph.nodes)}
    sharing: dict[int, list[Node]] = defaultdict(list)
    for node in filter(is_tensor, place):
        sharing[value(node).untyped_storage()._cdata].append(node)
    for aliases in sharing.values():
        writes = [u for u in place if notes(u).effect == "write" and u.args and u.args[0] in aliases]
        if all(_is_private(write, aliases, place) and _plain_form(write) for write in writes):
            for write in writes:
                write.target, write.kwargs = _plain_form(write)
                write.op = "call_method" if isinstance(write.target, str) else "call_function"
                notes(write).effect, notes(write).was_write = "", True
        else:
            for node in aliases:
                notes(node).mutated = True


def _is_private(write: Node, aliases: list[Node], place: dict[Node, int]) -> bool:
    earlier = [node for node in aliases if place[node] < place[write]]
    return not any(
        node.op == "get_attr" or is_argument(node) or notes(node).opaque
        or any(place[user] > place[write] or notes(user).opaque for user in node.users if op(user) != "size")
        for node in earlier
    )  # fmt: skip


def _plain_form(write: Node) -> Any:
    """The step's target and keywords without the write, if such a form gives the same kind of result."""
    name = op(write)
    target: Any = write.target
    if name in _SIGNS and not write.kwargs:
        target = _SIGNS[name]
    elif "inplace" not in write.kwargs:
        owner = torch.Tensor if isinstance(target, str) else F if hasattr(F, name[:-1]) else torch
        if not name.endswith("_") or name.endswith("__") or not callable(getattr(owner, name[:-1], None)):
            return None
        target = name[:-1] if isinstance(target, str) else getattr(owner, name[:-1])
    kwargs = {key: item for key, item in write.kwargs.items() if key != "inplace"}
    result = call(target, *map_arg((write.args, kwargs), value))
    return (target, kwargs) if (result.dtype, result.shape) == (value(write).dtype, value(write).shape) else None


def _postpone_copies(tape: Tape) -> None:
    """A copy into a cache's tensor waits for later guards, if nothing reads it: one that fails needs it undone."""
    guards = [node for node in tape.graph.nodes if notes(node).effect == "guard"]
    for write in reversed(list(tape.find("copy_"))) if guards else ():
        target, *others = write.all_input_nodes
        memory = value(target).untyped_storage()._cdata
        between = [node for node in tape.graph.nodes if write < node and not node > guards[-1]]
        read = [item for node in between if op(node) != "size" for item in (node, *node.all_input_nodes)]
        is_unread = all(value(item).untyped_storage()._cdata != memory for item in read if is_tensor(item))
        if between and notes(target).opaque and is_unread and not any(notes(item).mutated for item in others):
            guards[-1].append(write)


def _may_be_shared(node: Node) -> bool:
    """Sizes, views and guards. Two calls of `torch.empty`, or two results, must stay apart."""
    plain = op(node) in _VIEWS or notes(node).effect == "guard" or type(value(node)) in (int, bool)
    is_written = is_tensor(node) and any(notes(n).mutated for n in (node, *node.all_input_nodes))
    return plain and bool(op(node)) and not is_written
