"""A person's word on a run that may have ended: whatever changes its plan has it finished and measured again."""

from kernelgrove.core.types import Action, Run
from kernelgrove.search import launch
from kernelgrove.search.review import Review
from kernelgrove.storage.store import Store


def steer(store: Store, node: int, action: Action, by: str, text: str = "") -> None:
    store.decide(node, action, by, text)
    catch_up(store, store.node(node).run, always=action in ("hint", "branch", "pin", "unpin"))


def catch_up(store: Store, run_id: str, always: bool = False) -> None:
    """A run that someone stopped stays stopped."""
    run = store.run(run_id)
    if run.status == "done" and (always or outdated(run, Review(store, run.id))):
        launch.resume(store, run.id)


def outdated(run: Run, review: Review) -> str:
    """Why a run's result no longer stands, if it does not."""
    if run.result is None:
        return ""
    if any(map(review.is_excluded, run.result.plan.winners)):
        return "It was measured with code that has since been rejected or pruned."
    pending = (node for node in review.nodes.values() if not node.outcome and node.author != "tuner")
    if any(review.is_approved(node.id) and review.may_run(node.id) for node in pending):
        return "An edit has been approved that is not evaluated yet."
    return ""
