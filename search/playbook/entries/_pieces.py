"""What the entries for scans, experts and losses share: casts around a kernel, and standing in for a piece."""

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import CASTS, Tape, notes, op, users, value
from kernelgrove.core.tape.probes import Match, permuted
from kernelgrove.search.playbook.entries import fits_kernel


def drop_single_joins(tape: Tape, match: Match) -> None:
    """A `cat` of one result and nothing else is only a copy."""
    for node, _ in filter(None, match.results):
        for user in users(node):
            if op(user) == "cat" and user.args[0] in ([node], (node,)) and fits_kernel(user, node):
                tape.replace(user, node)
                tape.graph.erase_node(user)


def final_dtype(node: Node) -> torch.dtype:
    """The dtype that its only reader casts it to, at once or after transpositions. Else its own."""
    while len(readers := users(node)) == 1 and op(readers[0]) in (*CASTS, "transpose", "permute"):
        if readers[0].args[0] is not node:
            break
        if op(node := readers[0]) in CASTS:
            break
    return value(node).dtype


def before_widening(node: Node) -> Node:
    """Kernels read any dtype into float32, so a cast to that is a needless pass."""
    is_widened = op(node) in CASTS and value(node).dtype == torch.float32 and fits_kernel(node, node.all_input_nodes[0])
    return node.all_input_nodes[0] if is_widened and value(node.args[0]).device == value(node).device else node


def replace_results(tape: Tape, piece: Node, match: Match, call: Node) -> None:
    """Makes the kernel's results, in the order and the first layouts of their roles, stand for the piece's."""
    for index, (old, order) in [(index, result) for index, result in enumerate(match.results) if result]:
        new = call
        if isinstance(value(call), tuple):
            new = tape.item(piece, call, index, value(call)[index])
        notes(new).restrided = True
        new = permuted(tape, piece, new, order)
        if value(new).dtype != final_dtype(old) and value(new).dtype != value(old).dtype:
            new = tape.add(piece, "to", new, value(old).dtype)
        notes(new).sizes, notes(new).mutated = notes(old).sizes, notes(old).mutated
        tape.replace(old, new, [piece])
