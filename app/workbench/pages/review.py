"""Review: the edits that wait for a person, and what people have decided."""

from collections.abc import Hashable

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench.parts import actions, text
from kernelgrove.app.workbench.parts.header import header
from kernelgrove.app.workbench.parts.node import compare, introduce, label
from kernelgrove.app.workbench.session import View

_POLICIES = {
    "before-run": "In this run, no edit runs until you approve it.",
    "before-export": "In this run, winners from a model or an agent wait here before export. The playbook's need not.",
    "off": "Review is off in this run.",
}


def page(view: View) -> None:
    header(view, _watch)
    review, queue = view.review, view.queue
    listed = {node.id: node for node in queue or view.plan}
    # A winner that is overtaken while someone reads it stays on the page.
    if (held := st.session_state.get("reviewing")) in review.nodes:
        listed.setdefault(held, review.nodes[held])
    with st.container():
        policy = _POLICIES[view.run.settings.review]
        if queue:
            text.notice(policy, "warn", f"{words.plural(len(queue), 'edit')} to review.")
        elif listed:
            text.notice(policy, "good", "Nothing waits for you.")
        else:
            text.empty("Nothing waits for you", policy)
    with st.container():
        if listed:
            picked = st.session_state["reviewing"] = st.session_state["picked"] = (
                held if held in listed else next(iter(listed))
            )
            st.selectbox(
                "Waiting" if queue else "Winners",
                listed,
                format_func=lambda node: f"{listed[node].target} · {label(listed[node])}",
                key="picked",
                on_change=lambda: st.session_state.update(reviewing=st.session_state["picked"]),
                label_visibility="collapsed",
            )
            _review(view, picked)
    if review.decisions:
        st.header("Decisions")
        rows = (
            (
                words.moment(d.at),
                d.by,
                d.action,
                label(review.nodes[d.node]),
                text.tag("span", "mono", d.digest[:12]),
                d.text,
            )
            for d in reversed(review.decisions[-200:])
        )
        text.listing(("When", "Who", "What", "Candidate", "Hash of its code", "In their words"), rows)


def _review(view: View, picked: int) -> None:
    node = view.store.node(picked)
    introduce(view, node)
    with st.container():
        actions.verdict_buttons(view, node)
    code, edit, steer = st.tabs(["Code", "Edit", "Steer"], key=f"review tabs {node.id}")
    with code:
        compare(view, node)
    with edit:
        actions.editor(view, node)
    with steer:
        actions.steering(view, node)


def _watch(view: View) -> Hashable:
    return tuple(view.queue), tuple(view.plan), len(view.review.decisions)
