"""A target's tree as points and lines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kernelgrove.app.workbench.data.layout import lineage, positions, thinned
from kernelgrove.app.workbench.data.standing import standing
from kernelgrove.search.review import Review
from kernelgrove.search.tree import Tree
from kernelgrove.storage.records import Summary


@dataclass(frozen=True)
class Point:
    node: Summary
    across: float
    down: int
    standing: str
    visits: int
    on_best_path: bool
    shade: float
    """From -1 for the slowest through 0 for the original's speed to 1 for the fastest."""


def points(review: Review, nodes: Sequence[Summary], best: Summary | None, about: int) -> list[Point]:
    path = set(lineage(review.nodes, best.id if best else None))
    tree, shown = Tree(nodes), thinned(nodes, about, path)
    logs = {node.id: math.log(node.speedup.value) for node in shown if node.speedup and node.speedup.value > 0}
    fastest, slowest = max([0.1, *logs.values()]), min([-0.7, *logs.values()])
    placed = positions(shown)
    return [
        Point(
            node,
            *placed[node.id],
            standing(review, node),
            tree.visits(node.id),
            node.id in path,
            log / fastest if (log := logs.get(node.id, 0)) > 0 else -log / slowest,
        )
        for node in shown
    ]
