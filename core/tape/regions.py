"""Finds computations on the tape: dataflow proposes a region, and its behaviour on fresh values confirms it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from kernelgrove.core.tape.graph import CASTS, ancestors, call, is_tensor, is_weight, notes, op, users, value
from kernelgrove.core.tape.size_rules import clips

ARITHMETIC = CASTS | {"add", "sub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "reciprocal", "contiguous"}
_SCALES = (1e-3, 1.0, 8.0, 1e-8)
_FARTHEST = 7


@dataclass(frozen=True)
class Region:
    """The steps from `source`, and from a few `sides` such as weights, to `output`."""

    source: Node
    sides: tuple[Node, ...]
    steps: tuple[Node, ...]

    @property
    def output(self) -> Node:
        return self.steps[-1]

    @property
    def constants(self) -> set[float]:
        found: list[Any] = []
        map_aggregate([(step.args, step.kwargs) for step in self.steps], found.append)
        return {item for item in found if isinstance(item, float)}

    def __call__(self, *inputs: torch.Tensor) -> Any:
        """Runs it in float64, whatever its own casts say, so that near relatives can be told apart."""
        values: dict[Node, Any] = dict(zip((self.source, *self.sides), inputs, strict=True))

        def read(item: Any) -> Any:
            if isinstance(item, Node):
                return values.get(item, value(item))
            return torch.float64 if isinstance(item, torch.dtype) and item.is_floating_point else item

        for step in self.steps:
            args, kwargs = map_aggregate((step.args, step.kwargs), read)
            values[step] = args[0] if op(step) in CASTS else call(step.target, args, kwargs)
        return values[self.output]

    def identify(self, variants: Mapping[Any, Callable[..., torch.Tensor]]) -> Any:
        """The key of the first function that behaves as the region does, or None."""
        probes = self._probes(small=True) or self._probes(small=False)
        for key, function in variants.items() if probes else ():
            if all(_agrees(function, inputs, expected) for inputs, expected in probes):
                return key
        return None

    def _probes(self, small: bool) -> list[tuple[list[torch.Tensor], torch.Tensor]]:
        generator, probes = torch.Generator().manual_seed(0), []
        for scale in _SCALES:
            inputs = []
            for node in (self.source, *self.sides):
                real = value(node)
                shape = [min(n, 3) for n in real.shape[:-1]] + list(real.shape[-1:]) if small else real.shape
                dtype = torch.complex128 if real.is_complex() else torch.float64
                fresh = torch.randn(shape, generator=generator, dtype=dtype) + 0.5
                inputs.append((fresh * scale if node is self.source else fresh).to(real.device))
            try:
                probes.append((inputs, self(*inputs)))
            except (RuntimeError, IndexError):  # Its steps name the real sizes.
                return []
        return probes


def _agrees(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], expected: torch.Tensor) -> bool:
    try:
        result = function(*inputs)
    except (RuntimeError, IndexError):  # This variant does not fit these shapes.
        return False
    return result.shape == expected.shape and bool((result - expected).norm() <= 1e-6 * expected.norm())


def regions_around(
    anchor: Node, allowed: Collection[str], is_side: Callable[[Node, Node], bool], most_sides: int
) -> Iterator[Region]:
    """Regions of allowed operators that hold the anchor, largest first. `is_side` gets a node and the source."""
    sources = nearby(anchor, lambda n: n.all_input_nodes if op(n) in allowed else ())
    outputs = nearby(anchor, lambda n: [user for user in users(n) if op(user) in allowed])
    found = [
        region
        for source in sources
        if source is not anchor and is_tensor(source) and value(source).is_floating_point() and value(source).ndim
        for output in filter(is_tensor, outputs)
        if (region := region_between(source, output, allowed, is_side)) and len(region.sides) <= most_sides
        if anchor in region.steps
    ]
    return iter(sorted(found, key=lambda region: -len(region.steps)))


def region_between(
    source: Node, output: Node, allowed: Collection[str], is_side: Callable[[Node, Node], bool] = lambda *_: False
) -> Region | None:
    """None unless the region is closed: nothing outside it reads its inner values, or writes its memory."""
    steps, sides, pending = set(), set(), [output]
    while pending:
        node = pending.pop()
        if node is source or node in steps or not (is_tensor(node) or isinstance(value(node), tuple)):
            continue
        if op(node) in allowed and (_follows(node, source, allowed) or _is_of_weights(node, allowed, is_side, source)):
            steps.add(node)
            pending += node.all_input_nodes[: 1 if op(node) in CASTS else None]
        elif is_tensor(node) and is_side(node, source) and not _follows(node, source, None):
            sides.add(node)
        else:
            return None
    inner = [step for step in steps if step is not output and _follows(step, source, allowed)]
    if not steps or any(notes(node).mutated or notes(node).effect for node in (*steps, *sides, source)):
        return None
    if any(map(clips, steps)):
        return None  # No probe is long enough to show what it drops.
    if any(type(value(n)) is int for step in steps if op(step) in ARITHMETIC for n in step.all_input_nodes):
        return None  # Its behaviour depends on a size, which a probe would take for a constant.
    if any(user not in steps and not _reads_only_dtype(user, step) for step in inner for user in users(step)):
        return None
    return Region(source, tuple(sorted(sides)), tuple(sorted(steps)))


def _follows(node: Node, source: Node, allowed: Collection[str] | None) -> bool:
    def through(step: Node) -> bool:
        return step > source and op(step) != "size" and (allowed is None or op(step) in allowed)

    return source in ancestors(node, through)


def _is_of_weights(node: Node, allowed: Collection[str], is_side: Callable[[Node, Node], bool], source: Node) -> bool:
    """Such as `1 + weight.float()`, where the side that counts is the weight."""
    leaves = [n for n in ancestors(node, lambda n: op(n) in allowed) if is_tensor(n) and op(n) not in allowed]
    return not is_side(node, source) and all(map(is_weight, leaves))


def _reads_only_dtype(user: Node, node: Node) -> bool:
    return op(user) in CASTS and user.args[0] is not node


def nearby(start: Node, neighbours: Callable[[Node], Sequence[Node]]) -> list[Node]:
    found = frontier = [start]
    for _ in range(_FARTHEST):
        frontier = list(dict.fromkeys(n for node in frontier for n in neighbours(node) if n not in found))
        found = found + frontier
    return found
