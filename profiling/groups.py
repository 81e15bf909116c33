"""Sorts a model's calls into groups that one candidate can serve: like modules, called in the same way."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from kernelgrove.core.errors import BadInput
from kernelgrove.core.guards import call_kind
from kernelgrove.core.recording import Call
from kernelgrove.core.runtime._conditions import autocast_state
from kernelgrove.core.runtime._facts import module_facts
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.observe import watch

Shapes = tuple[tuple[int, ...], ...]
_UNDER_AUTOCAST = (
    "The workload runs under autocast, where a package serves only a training step. "
    "Leave autocast out, and cast the model and its inputs instead, as with `.to(torch.bfloat16)`."
)


@dataclass(eq=False)
class Group:
    kind: Hashable
    shapes: Shapes
    """Of the first call."""
    times: dict[str, list[float]] = field(default_factory=dict)
    """Of each call, by module."""
    shares_rows: bool = False
    """Whether its modules get as many rows as the data decides, as a list of experts does."""

    @property
    def paths(self) -> list[str]:
        return list(self.times)

    @property
    def calls(self) -> int:
        return sum(map(len, self.times.values()))

    @property
    def ms(self) -> float:
        return sum(map(sum, self.times.values()))

    def distance(self, call: Call) -> int:
        """In how many places it and the call disagree on a size of 1. That tells a decoding step from a prompt."""
        return sum(a != b for a, b in zip(_ones(self.shapes), _ones(shapes_of(call)), strict=True))


def shapes_of(call: Call) -> Shapes:
    leaves = tree_leaves((call.args, sorted(call.kwargs.items())))
    return tuple(tuple(leaf.shape) for leaf in leaves if isinstance(leaf, torch.Tensor))


def find_groups(workload: Workload, times: Mapping[str, list[float]]) -> list[Group]:
    modules = dict(workload.model.named_modules())
    ways: dict[tuple[str, Hashable, Any], Group] = {}
    counts: dict[str, int] = defaultdict(int)

    def note(path: str, call: Call) -> None:
        counts[path] += 1
        if autocast_state() and not workload.training:  # A package would serve no such call.
            return
        kind, shapes = call_kind(modules[path], call), shapes_of(call)
        way = ways.setdefault((path, kind, _ones(shapes)), Group(kind, shapes, {path: []}))
        way.times[path].append(sum(times.get(path, [])[counts[path] - 1 : counts[path]]))

    watch(workload, workload.calls[0], note)
    if counts and not ways:
        raise BadInput(_UNDER_AUTOCAST)
    families = _families({path: modules[path] for path in counts})
    groups: dict[Hashable, Group] = {}
    sharing = _sharing_rows(ways, families)
    for (path, kind, _), way in ways.items():
        shapes = way.shapes[0][1] if way in sharing else way.shapes
        group = groups.setdefault((families[path], kind, shapes), Group(kind, way.shapes, shares_rows=way in sharing))
        group.times.update(way.times)
    return list(groups.values())


def _sharing_rows(ways: Mapping[tuple[str, Hashable, Any], Group], families: Mapping[str, Hashable]) -> set[Group]:
    """Like children of one module that each get one matrix, with rows of one width but not of one number."""
    siblings: dict[Hashable, list[Group]] = defaultdict(list)
    for (path, kind, ones), way in ways.items():
        if len(way.shapes) == 1 and ones == (False, False):
            siblings[path.rpartition(".")[0], families[path], kind, way.shapes[0][1]].append(way)
    return {way for alike in siblings.values() if len({way.shapes for way in alike}) > 1 for way in alike}


def _families(modules: Mapping[str, nn.Module]) -> dict[str, Hashable]:
    """Modules are alike if their facts differ only in indices: integers unique in their class, or places in a list."""
    by_class: dict[type, dict[str, dict[str, Any]]] = defaultdict(dict)
    for path, module in modules.items():
        by_class[type(module)][path] = module_facts(module)
    families: dict[str, Hashable] = {}
    for members in by_class.values():
        names = {name for facts in members.values() for name, fact in facts.items() if type(fact) is int}
        held = {name: [facts[name] for facts in members.values() if name in facts] for name in names}
        indices = {name for name, values in held.items() if _are_distinct_integers(values)}
        places = {path: path.rpartition(".")[2] for path in members}
        indices |= {n for n in names if all(str(facts.get(n, places[p])) == places[p] for p, facts in members.items())}
        for path, facts in members.items():
            families[path] = frozenset(item for item in facts.items() if not _is_index(item[0], indices, modules[path]))
    return families


def _are_distinct_integers(values: list[Any]) -> bool:
    """A window that is a number in one layer and None in another is no index."""
    return len(set(values)) == len(values) and all(type(value) is int for value in values)


def _is_index(name: str, distinct: set[str], module: nn.Module) -> bool:
    """Only a module's own attribute can be one: the tape cannot follow a field of its config."""
    owner = name.rpartition(".")[0]
    return name in distinct and owner in dict(module.named_modules())


def _ones(shapes: Shapes) -> tuple[bool, ...]:
    return tuple(size == 1 for shape in shapes for size in shape)
