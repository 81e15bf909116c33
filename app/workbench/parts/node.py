"""One candidate: who made it and why, how it fared, and how it differs."""

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench.data.layout import lineage
from kernelgrove.app.workbench.data.standing import fault, files, routine, standing
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.parts.code import show_diff
from kernelgrove.app.workbench.session import View
from kernelgrove.core.types import Evaluation, Node
from kernelgrove.search.reward import guardrails
from kernelgrove.storage.records import Summary

_TONES: dict[str, text.Tone] = {
    "timed": "good",
    "untimed": "plain",
    "queued": "busy",
    "waiting": "warn",
    "pruned": "plain",
}
_FAILURES = {
    "wrong": "Wrong result.",
    "error": "It raised an error.",
    "crashed": "It crashed.",
    "timeout": "It ran out of time.",
}


def label(node: Summary) -> str:
    return words.joined(f"#{node.id} {words.clipped(node.title, 90)}", node.speedup and words.times(node.speedup.value))


def introduce(view: View, node: Node) -> None:
    review, summary = view.review, view.review.nodes[node.id]
    state = standing(review, summary)
    marks = {
        "Approved": review.is_approved(node.id),
        "Pinned": review.pin(node.target) is summary,
        "Leading" if view.is_going or not view.run.result else "In the plan": summary in view.plan,
    }
    pills = [text.pill(state.title(), _TONES.get(state, "bad")), *(text.pill(m, "good") for m in marks if marks[m])]
    cost = f"${node.edit.cost:.3f}" if node.edit.cost else ""
    detail = words.joined(f"#{node.id}", node.target, f"by {node.edit.author}", summary.digest[:12], cost)
    evaluation = node.evaluation
    with st.container(border=True):
        with st.container(horizontal=True, vertical_alignment="center"):
            text.heading(node.edit.title, detail, *pills, level=2)
            if evaluation and evaluation.right and (figures := _figures(evaluation)):
                with st.container(key="figures", width="content"):
                    text.stats(*figures)
        if node.edit.reason:
            text.prose(node.edit.reason)
        if evaluation and evaluation.right:
            text.muted(" ".join([evaluation.reason, *guardrails(evaluation)]))
        elif evaluation:
            text.notice(evaluation.reason, "bad", _FAILURES[evaluation.outcome])


def _figures(evaluation: Evaluation) -> list[text.Stat]:
    figures = []
    if speedup := evaluation.speedup:
        tone: text.Tone | None = "good" if speedup.low > 1 else None
        figures.append(
            text.Stat("Over the original", words.times(speedup.value), words.between(speedup, words.times), tone)
        )
    if timing := evaluation.timing:
        before = f"Original: {words.duration(evaluation.baseline.compared_ms)}" if evaluation.baseline else ""
        figures.append(text.Stat("One call", words.duration(timing.compared_ms), before))
    if (verdict := evaluation.verdict) and verdict.error is not None:
        own = "" if verdict.eager_error is None else f"Original: {verdict.eager_error:.1e}"
        figures.append(text.Stat("Relative error", f"{verdict.error:.1e}", own))
    if evaluation.peak_bytes and evaluation.baseline_peak_bytes:
        own = f"Original: {words.size(evaluation.baseline_peak_bytes)}"
        figures.append(text.Stat("Peak memory", words.size(evaluation.peak_bytes), own))
    return figures


def compare(view: View, node: Node) -> None:
    ancestors = lineage(view.review.nodes, node.parent)
    # An approval covers all of the code, so the parent is enough only if it has been approved itself.
    unread = view.needs_approval(node.id) and not view.review.is_approved(node.parent or 0)
    is_winner = view.review.nodes[node.id] in view.plan  # It is what will replace the original.
    default = st.session_state.setdefault(f"first against {node.id}", "Original" if unread or is_winner else "Parent")
    other: int | None = None
    with st.container(horizontal=True, vertical_alignment="center"):
        choices = ("Parent", "Original", "Another")
        against = st.segmented_control(
            "Compare with",
            choices,
            default=default,
            required=True,
            key=f"against {node.id}",
            format_func=lambda choice: f"Against {'another' if choice == 'Another' else 'the ' + choice.lower()}",
            label_visibility="collapsed",
        )
        if against == "Another":
            nodes = view.review.nodes
            others = sorted(
                (n.id for n in nodes.values() if n.id != node.id), key=lambda n: nodes[n].target != node.target
            )
            other = st.selectbox(
                "The other candidate",
                others,
                format_func=lambda n: f"#{n} {words.clipped(nodes[n].title, 90)} · {nodes[n].target}",
                key=f"other {node.id}",
                label_visibility="collapsed",
            )
        elif ancestors:
            other = ancestors[-1 if against == "Parent" else 0]
    new = files(node)
    old, at = files(view.store.node(other), node.target) if other else new, fault(node, new)
    quiet = routine(old, new) - {at and at[0]}
    before, after = ({path: body for path, body in side.items() if path not in quiet} for side in (old, new))
    show_diff(before, after, at)
    if quiet:
        title = f"{words.plural(len(quiet), 'more file')}: unchanged, or just as the playbook ships them"
        if (more := st.expander(title, key=f"more {node.id}", on_change="rerun")).open:
            with more:
                rest = {path: body for path, body in new.items() if path in quiet}
                show_diff(rest, rest)
