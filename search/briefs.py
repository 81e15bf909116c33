"""Gathers what a proposer is told."""

from collections.abc import Mapping

from kernelgrove.core.types import Node, Trace
from kernelgrove.search.proposers.base import Brief
from kernelgrove.search.review import Review


def brief_for(trace: Trace, review: Review, nodes: Mapping[int, Node], parent: int) -> Brief:
    """A hint holds for the subtree that it was given on, and the reason for a rejection for the whole target."""
    path = [nodes[parent]]
    while path[-1].parent is not None:
        path.append(nodes[path[-1].parent])
    target = next(target for target in trace.targets if target.name == path[0].target)
    families = {review.origin(node.id).id for node in path}
    hints = []
    for decision in review.decisions:
        about = review.nodes[decision.node]
        if decision.action == "reject" and about.target == target.name:
            hints.append(f"The reviewer rejected the edit {about.title!r}. {decision.text}".strip())
        elif decision.action in ("hint", "branch") and decision.text and review.origin(about.id).id in families:
            hints.append(decision.text)
    tried = tuple(node for node in nodes.values() if node.target == target.name)
    return Brief(target, trace.device, tuple(reversed(path)), tried, tuple(hints))
