"""Where each node of a search tree is drawn."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from kernelgrove.storage.records import Summary


def lineage(nodes: Mapping[int, Summary], node: int | None) -> list[int]:
    """From the root down to this node."""
    path = []
    while node is not None:
        path.append(node)
        node = nodes[node].parent
    return path[::-1]


def thinned(nodes: Sequence[Summary], about: int, keep: Iterable[int] = ()) -> list[Summary]:
    """The best and the newest nodes of a tree that is too big to read, with all that lies above them."""
    by_id = {node.id: node for node in nodes}
    best = sorted(nodes, key=lambda node: -node.reward)
    kept: set[int] = set()
    for node in keep:
        kept.update(lineage(by_id, node))
    for pair in zip(best, reversed(nodes), strict=True):
        if len(kept) >= about:
            break
        for each in pair:
            kept.update(lineage(by_id, each.id))
    return [node for node in nodes if node.id in kept]


def positions(nodes: Sequence[Summary]) -> dict[int, tuple[float, int]]:
    """Across and down. Each leaf has a column of its own, and a parent stands over the middle of its leaves."""
    widths: dict[int | None, int] = defaultdict(int)
    for node in reversed(nodes):
        widths[node.id] = widths[node.id] or 1
        widths[node.parent] += widths[node.id]
    free: dict[int | None, int] = {None: 0}
    placed: dict[int, tuple[float, int]] = {}
    for node in nodes:
        left = free[node.id] = free[node.parent]
        free[node.parent] += widths[node.id]
        placed[node.id] = (left + widths[node.id] / 2, 0 if node.parent is None else placed[node.parent][1] + 1)
    return placed
