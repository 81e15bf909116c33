"""A run's search as JSON Lines, for study or for training."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from pydantic_core import to_jsonable_python

from kernelgrove.search.profiles import profile_of
from kernelgrove.storage.store import Store


def trajectories(store: Store, run: str) -> Iterator[str]:
    """One line for each node, oldest first, without its line break. `path` leads from the root to the node."""
    trace = store.trace(run)
    outlines = {target.name: target.outline for target in trace.targets} if trace else {}
    decisions = defaultdict(list)
    for decision in store.decisions(run):
        decisions[decision.node].append(decision)
    paths: dict[int | None, list[int]] = {None: []}
    for node in store.nodes(run):
        paths[node.id] = [*paths[node.parent], node.id]
        profile = profile_of(store, node)
        line = asdict(node) | {
            "path": paths[node.id],
            "digest": node.edit.candidate.digest,
            "device": trace and trace.device.label,
            "outline": outlines.get(node.target),
            "diagnosis": profile and profile.diagnosis,
            "decisions": decisions[node.id],
        }
        yield json.dumps(to_jsonable_python(line, inf_nan_mode="null"), allow_nan=False)
