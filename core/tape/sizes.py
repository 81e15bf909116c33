"""Decides what each size on the tape is: a constant, a size of an argument, or something to read when it runs."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kernelgrove.core.tape.graph import (
    CASTS,
    Tape,
    Untapeable,
    ancestors,
    argument,
    is_tensor,
    nodes_in,
    notes,
    op,
    size,
    value,
)

Dimension = tuple[Node, int]
_CUTS = ("split", "chunk", "unbind", "tensor_split")
_KEEP_SHAPES = frozenset(
    {"add", "sub", "mul", "div", "pow", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge", "roll", "tril", "triu"}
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
    resampled: dict[Node, list[list[int]]] = {}  # Behind a stride, with the batch sizes, which that has left alone.
    for node in list(tape.graph.nodes):
        facts = notes(node)
        if node.target is size and notes(node.all_input_nodes[0]).uncertain and not _look_back(node):
            continue
        inputs = node.all_input_nodes
        facts.uncertain = _follows_a_hidden_rule(node) or any(notes(n).uncertain for n in inputs)
        if _resamples(node):
            resampled[node] = [_along(inputs[0], 0)]
        elif behind := [resampled[n] for n in inputs if n in resampled]:
            resampled[node] = behind[0]
        for comparison, *operands in list(_assumptions(node)):
            read = [tape.add(node, size, *item) if isinstance(item, tuple) else item for item in operands]
            tape.guard(node, tape.add(node, comparison, *read))
        if node.target is size and not facts.uncertain:
            # Halved and doubled again, an even size looks like itself.
            is_lookalike = _varies(facts.sizes) and facts.sizes not in resampled.get(node, [facts.sizes])
            if dimension := None if is_lookalike else _meaning(node, dimensions):
                node.args = dimension
                resampled.pop(node, None)
            facts.moving = dimension in free or _varies(facts.sizes)
            if not (facts.moving or dimension):
                _substitute(node, value(node))
        elif facts.uncertain or node.op == "get_attr" or is_tensor(node) or any(notes(n).moving for n in inputs):
            facts.moving = True
        elif facts.effect == "guard":
            tape.graph.erase_node(node)
        elif type(value(node)) is int and node.op == "call_function" and not inputs:
            _substitute(node, value(node))


def _follows_a_hidden_rule(node: Node) -> bool:
    """Whether its sizes may be constant, or those of an argument, in the recorded calls and not in others."""
    if notes(node).opaque or op(node) == "piece" or clips(node):
        return True
    if not (is_tensor(node) or isinstance(value(node), tuple)) or op(node) in _KEEP_SHAPES:
        return False
    if op(node) in _CUTS and _is_cut_by_size(node) and _varies(_along(*_cut_dimension(node))):
        raise Untapeable("it splits a free dimension into pieces")
    if _resamples(node):
        return _free_count(node) < _free_count(node.all_input_nodes[0])
    given = nodes_in([part for _, part in _slices(node)]) if op(node) == "getitem" else node.all_input_nodes
    numbers = [n for item in given if _is_moving_int(item) for n in ancestors(item, _is_arithmetic)]
    is_rounded = any(op(n) in ("floordiv", "mod") and notes(n).moving for n in numbers)
    has_step = op(node) == "arange" and bool(numbers) and argument(node, 2, "step", 1) != 1
    is_windowed = op(node) in ("unfold", "stft") and _free_count(node.all_input_nodes[0]) > 0
    is_of_the_layer = any(n.op == "get_attr" for n in numbers)
    return (is_rounded and op(node) not in ("reshape", "unflatten")) or has_step or is_windowed or is_of_the_layer


def _is_moving_int(item: Any) -> bool:
    return isinstance(item, Node) and type(value(item)) is int and notes(item).moving


def _is_arithmetic(node: Node) -> bool:
    return node.target not in (size, torch.numel)


def _free_count(node: Node) -> int:
    return sum(len(set(sizes)) > 1 for sizes in zip(*notes(node).sizes, strict=True)) if is_tensor(node) else 0


def _resamples(node: Node) -> bool:
    """Whether it divides a free size by a stride, and rounds."""
    name = op(node)
    if name in ("conv1d", "conv2d", "conv3d"):
        stride = argument(node, 3, "stride", 1)
        is_strided = set(stride if isinstance(stride, tuple | list) else [stride]) != {1}
    elif name == "interpolate":
        is_strided = argument(node, 2, "scale_factor") is not None
    else:
        is_strided = "pool" in name and "adaptive" not in name
    return is_strided and len({shape[1:] for shape in notes(node.all_input_nodes[0]).sizes}) > 1


def _assumptions(node: Node) -> Iterator[tuple[Any, Any, Any]]:
    """Comparisons that hold in the recorded calls, and on which the step's sizes, rank or number of parts rest."""
    if op(node) not in ("getitem", "squeeze", *_CUTS) or not is_tensor(source := argument(node, 0, "input")):
        return
    shape, is_uncertain = value(source).shape, notes(source).uncertain
    if op(node) == "getitem":
        for dim, part in _slices(node) if not notes(node).uncertain else ():
            for end in filter(_is_moving_int, (part.start, part.stop)):  # As in `table[:length]`.
                yield (operator.le, end, shape[dim]) if value(end) >= 0 else (operator.ge, end, -shape[dim])
                if end.target is not size:
                    yield operator.ge if value(end) >= 0 else operator.lt, end, 0
    elif op(node) == "squeeze":
        named = argument(node, 1, "dim", range(len(shape)))
        for dim in [value(d) % len(shape) for d in (named if isinstance(named, Iterable) else [named]) if shape]:
            if (is_uncertain and len(node.args) + len(node.kwargs) == 1) or _varies(_along(source, dim)):
                yield operator.eq if shape[dim] == 1 else operator.ne, (source, dim), 1
    elif is_uncertain and op(node) in ("split", "unbind") and _is_cut_by_size(node):
        dim = _cut_dimension(node)[1]
        if dim < len(shape) - 1 or len(value(node)) == 1:
            yield operator.eq, (source, dim), shape[dim]


def _is_cut_by_size(node: Node) -> bool:
    sizes = argument(node, 1, "split_size_or_sections")
    return is_tensor(argument(node, 0, "input")) and not isinstance(sizes, list | tuple)


def _cut_dimension(node: Node) -> Dimension:
    source = node.all_input_nodes[0]
    return source, value(argument(node, 1 if op(node) == "unbind" else 2, "dim", 0)) % value(source).ndim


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


def clips(node: Node) -> bool:
    """Whether it slices a dimension that may grow, as `keys[:, -4096:]` does, which short calls never show."""
    for dim, part in _slices(node) if op(node) == "getitem" else ():
        source = node.all_input_nodes[0]
        may_grow = _varies(_along(source, dim)) or (notes(source).uncertain and dim < value(source).ndim - 1)
        ends = [notes(end).sizes for end in (part.start, part.stop) if _is_moving_int(end)]
        is_past_an_end = any(abs(n) > value(source).shape[dim] or n * seen[0] < 0 for seen in ends for n in seen)
        if may_grow or is_past_an_end or (ends and part.step not in (None, 1)):
            return True
    return False


def _slices(getitem: Node) -> list[tuple[int, slice]]:
    return sliced_dimensions(getitem.args[1], value(getitem.args[0]).ndim) if is_tensor(getitem.args[0]) else []


def sliced_dimensions(index: Any, rank: int) -> list[tuple[int, slice]]:
    """Those of which a tensor's index may take only a part."""
    parts = [part for part in (index if isinstance(index, tuple) else (index,)) if part is not None]
    rest = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    return [
        (at if at < rest else at - len(parts) + rank, part)
        for at, part in enumerate(parts)
        if isinstance(part, slice) and (_is_set(part.start, 0) or part.stop is not None or _is_set(part.step, 1))
    ]


def _is_set(number: Any, default: int) -> bool:
    return number is not None and not (type(number) is int and number == default)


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
    inputs = ancestors(node, _is_arithmetic)
    return not any(step.op in ("placeholder", "get_attr") or notes(step).opaque for step in inputs)


def is_fixed(node: Node) -> bool:
    """Whether it is the same in every call."""
    return is_constant(node) and not any(map(_is_moving_int, ancestors(node, _is_arithmetic)))
