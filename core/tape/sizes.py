"""Decides what each size on the tape is: a constant, a size of an argument, or something to read when it runs."""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelgrove.core.tape.graph import CASTS, Tape, Untapeable, ancestors, argument, is_tensor, notes, op, size, value

Dimension = tuple[Node, int]


def is_argument(node: Node) -> bool:
    """Whether it is an argument, or an item of a tuple, list or dict that is one."""
    while op(node) == "getitem" and not is_tensor(node.args[0]):
        node = node.all_input_nodes[0]
    return node.op == "placeholder"


def resolve_sizes(tape: Tape, others: Iterable[Tape]) -> None:
    """Calls that took another path only show which sizes are free: the tape's guards turn them away."""
    nodes = list(tape.graph.nodes)
    dimensions = [(n, dim) for n in nodes if is_tensor(n) and is_argument(n) for dim in range(value(n).ndim)]
    everywhere = {dimension: [value(dimension[0]).shape[dimension[1]]] for dimension in dimensions}
    path = _path(tape)
    _note_sizes(tape, tape)
    for other in others:
        if _path(other) == path:
            _note_sizes(tape, other)
        twins = {node.name: node for node in other.graph.nodes}
        for (node, dim), seen in everywhere.items():
            seen.append(value(twins[node.name]).shape[dim])
    free = {dimension: seen for dimension, seen in everywhere.items() if _varies(seen)}
    tape.free = bool(free)
    _simplify(tape, dimensions, set(free))
    _guard_what_was_not_seen(tape, free)
    tape.prune()


def _path(tape: Tape) -> list[Any]:
    return [(n.target, map_arg((n.args, n.kwargs), str), getattr(value(n), "ndim", None)) for n in tape.graph.nodes]


def _note_sizes(tape: Tape, other: Tape) -> None:
    for node, twin in zip(tape.graph.nodes, other.graph.nodes, strict=True):
        if is_tensor(twin) or type(value(twin)) is int:
            notes(node).sizes.append(tuple(value(twin).shape) if is_tensor(twin) else value(twin))


def _along(node: Node, dim: int) -> list[int]:
    return [shape[dim] for shape in notes(node).sizes]


def _varies(sizes: list[int]) -> bool:
    return len(set(sizes)) > 1


def _simplify(tape: Tape, dimensions: list[Dimension], free: set[Dimension]) -> None:
    uncertain: set[Node] = set()  # Their sizes may follow a rule that no recorded call shows.
    moving: set[Node] = set()  # They may differ from one call, or one module, to the next.
    for node in list(tape.graph.nodes):
        if node.target is size and node.args[0] in uncertain and not _look_back(node):
            continue
        if notes(node).opaque or op(node) == "piece" or _clips(node) or uncertain.intersection(node.all_input_nodes):
            uncertain.add(node)
        if node.target is size and node not in uncertain:
            dimension = _meaning(node, dimensions)
            if dimension:
                node.args = dimension
            if dimension in free or _varies(notes(node).sizes):
                moving.add(node)
            elif not dimension:
                _substitute(node, value(node))
        elif node in uncertain or node.op == "get_attr" or is_tensor(node) or moving.intersection(node.all_input_nodes):
            moving.add(node)
        elif notes(node).effect == "guard":
            tape.graph.erase_node(node)
        elif type(value(node)) is int and node.op == "call_function" and not node.all_input_nodes:
            _substitute(node, value(node))


def _look_back(read: Node) -> bool:
    """Makes a size read the earliest tensor that surely has it. False if a `reshape` names that very size."""
    tensor, dim = read.all_input_nodes[0], argument(read, 1, "dim")
    while True:
        name, args = op(tensor), tensor.args
        if name == "transpose" and len(args) == 3 and all(type(swapped) is int for swapped in args[1:]):
            first, second = (value(swapped) % value(tensor).ndim for swapped in args[1:])
            dim = {first: second, second: first}.get(dim, dim)
        elif name == "reshape":
            sizes = args[1] if isinstance(args[1], tuple | list) else args[1:]
            given = sizes[dim] if len(sizes) == value(tensor).ndim else -1
            if given == -1 or not isinstance(value(given), int):
                break
            _substitute(read, given)
            return False
        elif not (name in (*CASTS, "contiguous") or (name == "scaled_dot_product_attention" and dim < 3)):
            break
        tensor = tensor.all_input_nodes[0]
    read.args = (tensor, dim)
    return True


def _meaning(read: Node, dimensions: list[Dimension]) -> Dimension | None:
    """The dimension of an argument that a size stands for. A fixed one is named only where that reads well."""
    tensor, dim = read.all_input_nodes[0], argument(read, 1, "dim")
    same = [(node, d) for node, d in dimensions if _along(node, d) == notes(read).sizes]
    if _varies(notes(read).sizes):
        return next(iter(same), None)
    leading = value(tensor).shape[: dim + 1]
    return next(
        (s for s in same if s[1] == dim < value(s[0]).ndim - 1 and value(s[0]).shape[: dim + 1] == leading), None
    )


def _substitute(node: Node, new: Node | int) -> None:
    """In the calls of submodules too, which read `successor`."""
    notes(node).successor = new
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: new if n is node else n)


def _clips(node: Node) -> bool:
    """Whether it cuts a free dimension at a constant, as `keys[:, -4096:]` does, which short calls never show."""
    if op(node) not in ("getitem", "split", "chunk", "unbind", "tensor_split") or not is_tensor(node.args[0]):
        return False
    source = node.all_input_nodes[0]
    if op(node) != "getitem":
        dim = value(argument(node, 1 if op(node) == "unbind" else 2, "dim", 0))
        if _varies(_along(source, dim)) and not isinstance(argument(node, 1, "split_size_or_sections"), list | tuple):
            raise Untapeable("it splits a free dimension into pieces")
        return False
    index = [part for part in (node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]) if part is not None]
    rest = next((at for at, part in enumerate(index) if part is ...), len(index))
    return any(
        isinstance(part, slice) and (part.start or part.stop is not None)
        and _varies(_along(source, at if at < rest else at - len(index)))
        for at, part in enumerate(index)
    )  # fmt: skip


def _guard_what_was_not_seen(tape: Tape, free: dict[Dimension, list[int]]) -> None:
    """Sizes that are free for the runtime, but were constant or equal in all the calls that took this path."""
    first = next(node for node in tape.graph.nodes if not is_argument(node))
    leaders: dict[tuple[int, ...], Dimension] = {}
    for dimension, seen in free.items():
        here = _along(*dimension)
        leader = leaders.setdefault(tuple(here), dimension)
        if not _varies(here) or free[leader] != seen:
            wanted = tape.add(first, size, *leader) if _varies(here) else here[0]
            tape.guard(first, tape.add(first, operator.eq, tape.add(first, size, *dimension), wanted))


def is_constant(node: Node) -> bool:
    """Whether it is computed from sizes alone, with no tensor that comes from outside."""
    inputs = ancestors(node, lambda step: step.target not in (size, torch.numel))
    return not any(step.op in ("placeholder", "get_attr") or notes(step).opaque for step in inputs)
