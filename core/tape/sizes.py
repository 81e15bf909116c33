"""Decides what each size on the tape is: a constant, a size of an argument, or something to read when it runs."""

import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from kernelgrove.core.tape.graph import (
    CASTS,
    Tape,
    ancestors,
    argument,
    is_tensor,
    notes,
    op,
    size,
    value,
)
from kernelgrove.core.tape.size_rules import (
    Dimension,
    along,
    assumptions,
    follows_a_hidden_rule,
    is_arithmetic,
    is_moving_int,
    resamples,
    varies,
)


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
    free = {dimension: seen for dimension, seen in everywhere.items() if varies(seen)}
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


def _simplify(tape: Tape, dimensions: list[Dimension], free: set[Dimension]) -> None:
    resampled: dict[Node, list[list[int]]] = {}  # Behind a stride, with the batch sizes, which that has left alone.
    for node in list(tape.graph.nodes):
        facts = notes(node)
        if node.target is size and notes(node.all_input_nodes[0]).uncertain and not _look_back(node):
            continue
        inputs = node.all_input_nodes
        facts.uncertain = follows_a_hidden_rule(node) or any(notes(n).uncertain for n in inputs)
        if resamples(node):
            resampled[node] = [along(inputs[0], 0)]
        elif behind := [resampled[n] for n in inputs if n in resampled]:
            resampled[node] = behind[0]
        for comparison, *operands in list(assumptions(node)):
            read = [tape.add(node, size, *item) if isinstance(item, tuple) else item for item in operands]
            tape.guard(node, tape.add(node, comparison, *read))
        if node.target is size and not facts.uncertain:
            # Halved and doubled again, an even size looks like itself.
            is_lookalike = varies(facts.sizes) and facts.sizes not in resampled.get(node, [facts.sizes])
            if dimension := None if is_lookalike else _meaning(node, dimensions):
                node.args = dimension
                resampled.pop(node, None)
            facts.moving = dimension in free or varies(facts.sizes)
            if not (facts.moving or dimension):
                _substitute(node, value(node))
        elif facts.uncertain or node.op == "get_attr" or is_tensor(node) or any(notes(n).moving for n in inputs):
            facts.moving = True
        elif facts.effect == "guard":
            tape.graph.erase_node(node)
        elif type(value(node)) is int and node.op == "call_function" and not inputs:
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
    same = [(node, d) for node, d in dimensions if along(node, d) == notes(read).sizes]
    if varies(notes(read).sizes):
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


def _guard_what_was_not_seen(tape: Tape, free: dict[Dimension, list[int]]) -> None:
    """Sizes that are free for the runtime, but were constant or equal in all the calls that took this path."""
    first = next(node for node in tape.graph.nodes if not is_argument(node))
    leaders: dict[tuple[int, ...], Dimension] = {}
    for dimension, seen in free.items():
        here = along(*dimension)
        leader = leaders.setdefault(tuple(here), dimension)
        if not varies(here) or free[leader] != seen:
            wanted = tape.add(first, size, *leader) if varies(here) else here[0]
            tape.guard(first, tape.add(first, operator.eq, tape.add(first, size, *dimension), wanted))


def is_constant(node: Node) -> bool:
    """Whether it is computed from sizes alone, with no tensor that comes from outside."""
    inputs = ancestors(node, is_arithmetic)
    return not any(step.op in ("placeholder", "get_attr") or notes(step).opaque for step in inputs)


def is_fixed(node: Node) -> bool:
    """Whether it is the same in every call."""
    return is_constant(node) and not any(map(is_moving_int, ancestors(node, is_arithmetic)))
