"""A node's state in one word, and what a candidate is made of."""

import re
from collections.abc import Mapping

from kernelgrove.core.types import Node
from kernelgrove.search.playbook import library
from kernelgrove.search.review import Review
from kernelgrove.storage.records import Summary

_FAULT = re.compile(r"([\w.]+\.(?:py|cpp|h|cu))(?:, line |:)(\d{1,7})")


def standing(review: Review, node: Summary) -> str:
    """Its outcome, unless a person has ruled it out or it has none yet."""
    if review.is_excluded(node.id):
        return "rejected" if review.is_rejected(node.id) else "pruned"
    return node.outcome or ("queued" if review.may_run(node.id) else "waiting")


def files(node: Node, target: str = "") -> dict[str, str]:
    """By their paths in the exported package. `target` names the main file, where that should match another's."""
    candidate = node.edit.candidate
    kernels = {f"kernels/{name}": text for name, text in candidate.kernels.items()}
    return {f"{target or node.target}.py": candidate.source, **kernels}


def routine(old: Mapping[str, str], new: Mapping[str, str]) -> set[str]:
    """The kernel files that hold nothing to review: unchanged, or newly taken from the playbook as they are."""
    known = {f"kernels/{name}": text for name, text in library.files().items()} | dict(old)
    return {path for path, text in new.items() if path.startswith("kernels/") and known.get(path) == text}


def fault(node: Node, paths: Mapping[str, str]) -> tuple[str, int] | None:
    """The first of its own lines that a failure names."""
    failure = node.evaluation.reason if node.evaluation and not node.evaluation.right else ""
    for name, line in _FAULT.findall(failure):
        for path in (name, f"kernels/{name}"):
            if path in paths:
                return path, int(line)
    return None
