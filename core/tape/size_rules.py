"""How operators make sizes in ways that a few recorded calls may not show: by windows, strides and rounding."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import (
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


def along(node: Node, dim: int) -> list[int]:
    return [shape[dim] for shape in notes(node).sizes]


def varies(sizes: Iterable[int]) -> bool:
    return len(set(sizes)) > 1


def follows_a_hidden_rule(node: Node) -> bool:
    """Whether its sizes may be constant, or those of an argument, in the recorded calls and not in others."""
    if notes(node).opaque or op(node) == "piece" or clips(node):
        return True
    if not (is_tensor(node) or isinstance(value(node), tuple)) or op(node) in _KEEP_SHAPES:
        return False
    if op(node) in _CUTS and _is_cut_by_size(node) and varies(along(*_cut_dimension(node))):
        raise Untapeable("it splits a free dimension into pieces")
    if resamples(node):
        return _free_count(node) < _free_count(node.all_input_nodes[0])
    given = nodes_in([part for _, part in _slices(node)]) if op(node) == "getitem" else node.all_input_nodes
    numbers = [n for item in given if is_moving_int(item) for n in ancestors(item, is_arithmetic)]
    is_rounded = any(op(n) in ("floordiv", "mod") and notes(n).moving for n in numbers)
    has_step = op(node) == "arange" and bool(numbers) and argument(node, 2, "step", 1) != 1
    is_windowed = op(node) in ("unfold", "stft") and _free_count(node.all_input_nodes[0]) > 0
    is_of_the_layer = any(n.op == "get_attr" for n in numbers)
    return (is_rounded and op(node) not in ("reshape", "unflatten")) or has_step or is_windowed or is_of_the_layer


def is_moving_int(item: Any) -> bool:
    return isinstance(item, Node) and type(value(item)) is int and notes(item).moving


def is_arithmetic(node: Node) -> bool:
    return node.target not in (size, torch.numel)


def _free_count(node: Node) -> int:
    return sum(map(varies, zip(*notes(node).sizes, strict=True))) if is_tensor(node) else 0


def resamples(node: Node) -> bool:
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


def assumptions(node: Node) -> Iterator[tuple[Any, Any, Any]]:
    """Comparisons that hold in the recorded calls, and on which the step's sizes, rank or number of parts rest."""
    if op(node) not in ("getitem", "squeeze", *_CUTS) or not is_tensor(source := argument(node, 0, "input")):
        return
    shape, is_uncertain = value(source).shape, notes(source).uncertain
    if op(node) == "getitem":
        for dim, part in _slices(node) if not notes(node).uncertain else ():
            for end in filter(is_moving_int, (part.start, part.stop)):  # As in `table[:length]`.
                yield (operator.le, end, shape[dim]) if value(end) >= 0 else (operator.ge, end, -shape[dim])
                if end.target is not size:
                    yield operator.ge if value(end) >= 0 else operator.lt, end, 0
    elif op(node) == "squeeze":
        named = argument(node, 1, "dim", range(len(shape)))
        for dim in [value(d) % len(shape) for d in (named if isinstance(named, Iterable) else [named]) if shape]:
            if (is_uncertain and len(node.args) + len(node.kwargs) == 1) or varies(along(source, dim)):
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


def clips(node: Node) -> bool:
    """Whether it slices a dimension that may grow, as `keys[:, -4096:]` does, which short calls never show."""
    for dim, part in _slices(node) if op(node) == "getitem" else ():
        source = node.all_input_nodes[0]
        may_grow = varies(along(source, dim)) or (notes(source).uncertain and dim < value(source).ndim - 1)
        ends = [notes(end).sizes for end in (part.start, part.stop) if is_moving_int(end)]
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
