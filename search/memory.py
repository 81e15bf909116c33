"""What earlier runs found for the same computation on the same card. It lives in their trees, and goes with them."""

from collections.abc import Iterator
from dataclasses import replace

from kernelgrove.core.types import Edit, Node
from kernelgrove.search.judge import outcome_in_words
from kernelgrove.search.proposers.base import Brief
from kernelgrove.search.review import Review
from kernelgrove.search.winners import contenders
from kernelgrove.storage.store import Store

_RUNS, _RECALLS, _LESSONS = 5, 2, 8


class Memory:
    """A proposer that offers an earlier winner as an edit of the root. It is verified and timed like any other."""

    name = "memory"

    def __init__(self, store: Store, run: str, *, only_trusted: bool = False) -> None:
        self._store, self._run, self._only_trusted = store, run, only_trusted

    def propose(self, brief: Brief) -> Edit | None:
        if brief.parent.parent is not None:
            return None
        tried = {node.edit.candidate.digest: node for node in brief.tried}
        for edit in self._winners(brief.target.name)[:_RECALLS]:
            if (node := tried.get(edit.candidate.digest)) is None:
                return edit
            if node.evaluation is None or node.evaluation.right:
                break
        return None

    def lessons(self, target: str) -> list[str]:
        """For a prompt: what won, what a reviewer refused and why, and what went wrong."""
        lessons = []
        for review, name in self._earlier(target):
            for best in contenders(review, name)[:1]:
                lessons.append(_lesson("Won", self._store.node(review.origin(best.id).id), self._store.node(best.id)))
            for decision in review.decisions:
                if decision.action == "reject" and (node := review.nodes[decision.node]).target == name:
                    lessons.append(f"Rejected by a reviewer: {node.title}. {decision.text}".strip())
            written = [n for n in review.nodes.values() if n.target == name and n.author in ("claude", "agent")]
            for lost in [n for n in written if n.outcome and not (n.speedup and n.speedup.value > 1)][-3:]:
                node_lost = self._store.node(lost.id)
                lessons.append(_lesson("Lost", node_lost, node_lost))
        return list(dict.fromkeys(lessons))[:_LESSONS]

    def _earlier(self, target: str) -> Iterator[tuple[Review, str]]:
        """A model may have several targets with this source, as prefill and decode have. The namesakes come first."""
        like = sorted(self._store.like_targets(self._run, target), key=lambda found: found[1] != target)
        return ((Review(self._store, run), name) for run, name in like[:_RUNS])

    def _winners(self, target: str) -> list[Edit]:
        earlier = list(self._earlier(target))
        refused = {n.digest for review, _ in earlier for n in review.nodes.values() if review.is_rejected(n.id)}
        edits: dict[str, Edit] = {}
        for review, name in earlier:
            allowed = (n for n in contenders(review, name) if review.is_trusted(n.id) or not self._only_trusted)
            if best := next((node for node in allowed if node.digest not in refused), None):
                node, origin = self._store.node(best.id), review.origin(best.id)
                reason = f"The best of run {node.run}: {outcome_in_words(node.evaluation)}."
                # The author stays that of the code, and with it the trust. Approval is never carried over.
                edit = replace(node.edit, author=origin.author, title=origin.title, reason=reason)
                edits.setdefault(best.digest, replace(edit, prompt="", reply="", cost=0))
        return list(edits.values())


def _lesson(verb: str, written: Node, measured: Node) -> str:
    return f"{verb}: {written.edit.title}. {written.edit.reason[:400]} ({outcome_in_words(measured.evaluation)[:400]})"
