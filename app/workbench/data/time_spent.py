"""Where a model's time goes, module by module, before and after its winners."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from kernelgrove.core.types import Trace

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_SMALLEST = 0.003
"""A module with less than this share of the time would be thinner than its own border."""


@dataclass(frozen=True)
class Slice:
    """Like modules, such as all of `layers.*.mlp`, taken together."""

    path: str
    parent: str | None
    ms: float
    replaced: bool = False

    @property
    def label(self) -> str:
        return self.path.removeprefix(f"{self.parent}.") if self.path else "model"


def time_spent(trace: Trace, speedups: Mapping[str, float]) -> list[Slice]:
    """Parents first. A target named in `speedups` takes that much less time, and has no parts any more."""
    parents = {path: _parent(path, trace.module_ms) for path in trace.module_ms}
    own = dict(trace.module_ms)
    for path, parent in parents.items():
        if parent is not None:
            own[parent] -= trace.module_ms[path]

    factors = _factors(trace, speedups)
    totals: dict[str, float] = defaultdict(float)
    above: dict[str, str | None] = {}
    for path, ms in own.items():
        chain = [path]
        while (parent := parents[chain[-1]]) is not None:
            chain.append(parent)
        if replaced := [index for index, module in enumerate(chain) if module in factors]:
            chain = chain[replaced[-1] :]
        for module, parent in zip(chain, [*chain[1:], None], strict=True):
            totals[_like(module)] += max(ms, 0) * factors.get(chain[0], 1)
            above[_like(module)] = None if parent is None else _like(parent)

    replaced_paths = set(map(_like, factors))
    least = totals.get("", 0) * _SMALLEST
    return [Slice(path, above[path], ms, path in replaced_paths) for path, ms in sorted(totals.items()) if ms > least]


def _factors(trace: Trace, speedups: Mapping[str, float]) -> dict[str, float]:
    """What is left of each replaced module's time. One module may serve several targets, such as prefill and decode."""
    before: dict[str, float] = defaultdict(float)
    after: dict[str, float] = defaultdict(float)
    for target in trace.targets:
        ms = target.eager_ms * target.calls / len(target.paths)
        for path in target.paths:
            before[path] += ms
            after[path] += ms / speedups.get(target.name, 1)
    return {p: after[p] / before[p] for t in trace.targets if t.name in speedups for p in t.paths if before[p]}


def _parent(path: str, known: Mapping[str, float]) -> str | None:
    while path:
        if (path := path.rpartition(".")[0]) in known:
            return path
    return None


def _like(path: str) -> str:
    return _INDEX.sub("*", path)
