"""Identifies a piece: shapes propose a role for each of its tensors, and its behaviour at small sizes confirms them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kernelgrove.core.tape.graph import CASTS, Notes, Piece, Tape, is_tensor, notes, op, value
from kernelgrove.core.tape.stand_ins import map_leaves

MOVES = CASTS | {
    "getitem", "reshape", "transpose", "permute", "unsqueeze", "squeeze", "flatten", "unflatten", "expand", "get",
    "contiguous", "clone", "cat", "stack", "unbind", "chunk", "split", "repeat", "repeat_interleave", "movedim", "t",
    "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty", "copy", "setitem",
}  # fmt: skip
PRODUCTS = frozenset({"add", "radd", "iadd", "addcmul", "mul", "rmul", "imul", "neg", "matmul", "einsum", "sum"})
_TOLERANCE = 5e-5
_MOST_ELEMENTS = 1 << 24
LONG, _LONGEST = 70, 4200  # Tokens of the last probe: usually, and at most.

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Role:
    """A tensor of a computation. A layout has a letter for each dimension, and references use the first layout."""

    layouts: str
    """Separated by spaces, such as "bld bdl"."""
    optional: bool = False
    fill: Callable[[Tensor, Sizes], Tensor] = lambda noise, _: noise
    """Makes valid values of normal noise."""
    is_index: bool = False
    may_be_written: bool = False
    """Whether the tape may write to it, as to a state in a cache. It must then be read just where the piece was."""

    def order(self, layout: str) -> list[int]:
        """The permutation that leads from this layout to the first."""
        return [layout.index(letter) for letter in self.layouts.split()[0]]


@dataclass(frozen=True)
class Computation:
    inputs: Mapping[str, Role]
    results: Sequence[Role]
    operators: Collection[str]
    """All that the piece may use. Behaviour alone would swallow a `clamp` that no probe reaches."""
    small: Sizes
    """The sizes to probe at. The first stands for the number of tokens, and shrinks even if the others cannot."""
    reference: Callable[..., Sequence[Tensor]]
    """Takes the inputs by name, and a variant's settings."""


@dataclass(frozen=True)
class Match:
    inputs: dict[str, Node]
    """Each in its role's first layout."""
    variant: Mapping[str, Any]
    results: list[tuple[Node, list[int]] | None]
    """The step of each result that is used, and the permutation that leads to it from its role's first layout."""


Casting = dict[str, tuple[Node, str]]
"""The step that plays each role, and its layout."""


def identify(tape: Tape, step: Node, computation: Computation, variants: Sequence[Mapping[str, Any]]) -> Match | None:
    piece = step.target
    assert isinstance(piece, Piece)
    outputs = _outputs(step)
    if not piece.operators <= set(computation.operators) or len(outputs) > len(computation.results):
        return None
    longest = max(LONG, piece.reach + 6)
    if not all(is_tensor(node) or op(node) == "size" for node in step.all_input_nodes):
        return None  # Its behaviour depends on a number, which a probe would take for a constant.
    weights = [_weight(tape, step, path, tensor) for path, tensor in piece.weights.items()]
    given = [node for node in step.all_input_nodes if is_tensor(node) and id(value(node)) not in piece.unread]
    roles, tokens = computation.inputs, next(iter(computation.small))
    probes = [_Probe(step, computation, *found) for found in _castings([*given, *weights], roles, {})]
    for small in (computation.small, {tokens: computation.small[tokens]}):
        if longest > (_LONGEST if small is computation.small else LONG):
            return None  # No probe that is affordable would show what happens past its reach.
        takes: dict[object, bool] = {}
        for probe in probes:
            sizes = {letter: small.get(letter, size) for letter, size in probe.real.items()}
            shapes = tuple(tuple(map(sizes.get, layout)) for _, layout in probe.casting.values())
            takes[shapes] = takes.get(shapes, True) and probe.run(sizes, scale=1)
            if takes[shapes] and (found := probe.best_of(variants, sizes, longest)):
                variant, orders = found
                inputs = {n: permuted(tape, step, t, roles[n].order(form)) for n, (t, form) in probe.casting.items()}
                results = [(out, order) if out else None for out, order in zip(outputs, orders, strict=True)]
                return Match(inputs, variant, results + [None] * (len(computation.results) - len(results)))
        if any(takes.values()):
            break
    return None


def permuted(tape: Tape, before: Node, node: Node, order: list[int]) -> Node:
    moved = [dim for dim, source in enumerate(order) if dim != source]
    if len(moved) != 2:
        return tape.add(before, "permute", node, *order) if moved else node
    if op(node) == "transpose" and sorted(dim % len(order) for dim in map(value, node.args[1:])) == moved:
        return node.all_input_nodes[0]
    return tape.add(before, "transpose", node, *moved)


def _outputs(step: Node) -> list[Node | None]:
    """One for each leaf of its result, or None where that is not used."""
    if not isinstance(value(step), tuple):
        return [step if is_tensor(step) else None]
    items = {user.args[1]: _outputs(user) for user in step.users if op(user) == "getitem"}
    return [leaf for at, part in enumerate(value(step)) for leaf in items.get(at, [None] * len(tree_leaves(part)))]


def _weight(tape: Tape, before: Node, path: str, tensor: Tensor) -> Node:
    for node in tape.graph.find_nodes(op="get_attr"):
        if node.target == path:
            return node
    with tape.graph.inserting_before(before):
        node = tape.graph.create_node("get_attr", path)
    node.meta["notes"] = Notes(tensor)
    return node


def _castings(tensors: list[Node], roles: Mapping[str, Role], sizes: Sizes) -> Iterator[tuple[Casting, Sizes]]:
    """Each way to give every tensor a role of its own, such that a letter has one size."""
    if not tensors:
        yield from [({}, sizes)] * all(role.optional for role in roles.values())
        return
    first = value(tensors[0])
    for name, role in roles.items():
        for layout in role.layouts.split() if role.may_be_written or not notes(tensors[0]).mutated else ():
            if len(layout) == first.ndim and role.is_index != first.is_floating_point():
                own = dict(zip(layout, first.shape, strict=True))
                if all(sizes.get(letter, size) == size for letter, size in own.items()):
                    others = {other: roles[other] for other in roles if other != name}
                    for casting, known in _castings(tensors[1:], others, {**sizes, **own}):
                        yield {name: (tensors[0], layout), **casting}, known


@dataclass
class _Probe:
    """Runs the piece on fresh float32 values on the CPU, where no setting lowers the precision."""

    step: Node
    computation: Computation
    casting: Casting
    real: Sizes

    def run(self, sizes: Sizes, scale: float) -> bool:
        """False if the piece does not take these sizes."""
        generator, fresh, self.inputs = torch.Generator().manual_seed(0), {}, {}
        for name, (node, layout) in self.casting.items():
            role, shape = self.computation.inputs[name], torch.Size(sizes[letter] for letter in layout)
            if shape.numel() > _MOST_ELEMENTS:
                return False
            fresh[node] = role.fill(torch.randn(shape, generator=generator) * scale, sizes)
            self.inputs[name] = fresh[node].permute(role.order(layout))
        counts = {self.real[letter]: sizes[letter] for letter in [*self.computation.small][::-1] if letter in sizes}
        piece: Any = self.step.target

        def read(node: Node) -> Any:
            if not is_tensor(node):
                return counts.get(value(node), value(node))
            return (
                fresh[node] if node in fresh else torch.zeros(()).expand([counts.get(n, n) for n in value(node).shape])
            )

        args, kwargs = map_arg((self.step.args, self.step.kwargs), read)
        try:
            with torch.no_grad(), _Swapping({id(value(node)): tensor for node, tensor in fresh.items()}):
                result = piece(*args, **kwargs)
        except Exception:  # It is the model's code, on sizes that it was not written for.
            return False
        self.results = tree_leaves(result)
        return True

    def best_of(
        self, variants: Sequence[Mapping[str, Any]], sizes: Sizes, longest: int
    ) -> tuple[Any, list[list[int]]] | None:
        """Tiny values tell one epsilon from another, and more tokens reach a second chunk, or a limit."""
        tokens = next(iter(self.computation.small))
        fitting = [(variant, orders) for variant in variants if (orders := self._orders(variant))]
        for scale, count in ((1e-3, sizes[tokens]), (4, sizes[tokens]), (1, longest)):
            if not (fitting and self.run({**sizes, tokens: count}, scale)):
                return None
            fitting = [(variant, orders) for variant, orders in fitting if self._orders(variant) == orders]
        return next(iter(fitting), None)

    def _orders(self, variant: Mapping[str, Any]) -> list[list[int]] | None:
        """The permutation of each of the reference's results that gives the piece's."""
        try:
            expected = self.computation.reference(**self.inputs, **variant)
        except RuntimeError:  # This variant does not fit these shapes.
            return None
        orders = []
        for result, wanted, role in zip(self.results, expected, self.computation.results, strict=False):
            first, *_ = layouts = role.layouts.split()
            choices = [[first.index(letter) for letter in layout] for layout in layouts]
            orders.append(next((o for o in choices if result is None or _near(result, wanted.permute(o))), []))
        return orders if all(orders) else None


def _near(result: Tensor, wanted: Tensor) -> bool:
    size = wanted.double().norm()
    return result.shape == wanted.shape and bool((result - wanted).double().norm() < _TOLERANCE * size)


class _Swapping(TorchFunctionMode):
    """Hands the piece other weights."""

    def __init__(self, others: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._others = others

    def __torch_function__(self, func: Callable[..., Any], kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves((args, kwargs or {}), lambda leaf: self._others.get(id(leaf), leaf))
        return func(*args, **kwargs)
