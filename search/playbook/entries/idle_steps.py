"""A division by one, or a padding by nothing, only copies a tensor. An activation that layers repeat is shared."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, argument, is_tensor, notes, only_user, op, users, value
from kernelgrove.core.tape.sizes import is_argument
from kernelgrove.search.playbook.entries import Language, fits_kernel
from kernelgrove.search.playbook.entries._epilogues import other_operand

TITLE = "Drop steps that change nothing"
STAGE = 18


def rewrite(tape: Tape, language: Language) -> None:
    for node in tape.find("mul", "div", "pad"):
        source = argument(node, 0, "input")
        is_copy = fits_kernel(node, source) and alike(node, source) and _is_idle(node)
        if is_copy and (_is_unshared(tape, source) or _stays_inside(tape, node, source)):
            notes(source).restrided |= value(source).stride() != value(node).stride()
            tape.replace(node, source)
    for node in tape.find("expand_as"):  # A product broadcasts by itself, and then shows that its factor is a gate.
        (gate, *others), product = node.all_input_nodes, only_user(node)
        if product and others and other_operand(product, "mul", others[0]) is node and fits_kernel(gate):
            tape.replace(node, gate)
    firsts: dict[Node, Node] = {}
    for node in tape.find("silu"):  # Each layer of a diffusion model activates the time's embedding anew.
        source = argument(node, 0, "input")
        is_plain = fits_kernel(node, source) and {*map(op, users(node))} == {"linear"}
        if is_plain and (first := firsts.setdefault(source, node)) is not node:
            tape.replace(node, first, [first])


def _is_idle(node: Node) -> bool:
    if op(node) != "pad":
        return not node.kwargs and type(node.args[1]) in (int, float) and value(node.args[1]) == 1
    sides = argument(node, 1, "pad")
    return all(value(side) == 0 and not (isinstance(side, Node) and notes(side).moving) for side in sides)


def _is_unshared(tape: Tape, source: Node) -> bool:
    """Nothing else holds its memory, so no caller can tell it from a copy."""
    holders = _holders(tape, source)
    return all(only_user(n) and not (is_argument(n) or n.op == "get_attr" or notes(n).opaque) for n in holders)


def _stays_inside(tape: Tape, copy: Node, source: Node) -> bool:
    """No caller or object gets to see it, and no submodule writes to it."""
    readers = [user for holder in _holders(tape, copy) for user in users(holder)]
    is_private = all(op(user) not in ("", "piece") and not notes(user).was_write for user in readers)
    return is_private and value(copy).stride() == value(source).stride()


def _holders(tape: Tape, node: Node) -> list[Node]:
    memory = value(node).untyped_storage()._cdata
    return [n for n in tape.graph.nodes if is_tensor(n) and value(n).untyped_storage()._cdata == memory]
