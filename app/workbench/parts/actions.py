"""What a person can do to a candidate. Each widget is keyed by its node, so a click never lands on another."""

from functools import partial

import streamlit as st

from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.data.standing import files
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.session import View, attempt
from kernelgrove.core.types import Action, Node
from kernelgrove.search.steering import catch_up, steer
from kernelgrove.search.submit import submit

_DONE = {
    "approve": "Approved",
    "reject": "Rejected",
    "hint": "The hint goes into the next prompts",
    "branch": "The search will edit this node next",
    "prune": "Pruned",
    "pin": "Pinned",
    "unpin": "Unpinned",
}


def _decide(view: View, node: Node, action: Action, field: str = "") -> None:
    def decide() -> None:
        steer(view.store, node.id, action, session.user(), st.session_state[field] if field else "")
        if field:
            st.session_state[field] = ""
        if action in ("approve", "reject", "prune"):
            st.session_state.pop("reviewing", None)

    attempt(decide, done=_DONE[action])


def verdict_buttons(view: View, node: Node) -> None:
    review, decide = view.review, partial(_decide, view, node)
    if view.is_example or node.parent is None or review.is_approved(node.id) or review.is_excluded(node.id):
        return
    with st.container(horizontal=True, vertical_alignment="center", border=True):
        if needed := view.needs_approval(node.id):
            st.button(
                "Approve",
                key=f"approve {node.id}",
                type="primary",
                icon=":material/check:",
                on_click=decide,
                args=("approve",),
            )
        field = f"why not {node.id}"
        st.text_input(
            "Reason for rejecting",
            key=field,
            placeholder=f"{'Or say' if needed else 'To reject it, say'} what is wrong. The next prompt will quote you.",
            label_visibility="collapsed",
            persist_state="session",
        )
        st.button("Reject", key=f"reject {node.id}", icon=":material/close:", on_click=decide, args=("reject", field))


def steering(view: View, node: Node) -> None:
    review, decide = view.review, partial(_decide, view, node)
    closed = view.is_example or review.is_excluded(node.id)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        field = f"hint {node.id}"
        st.text_input(
            "A hint for the edits below this node",
            key=field,
            placeholder="Try a larger tile along the sequence",
            disabled=closed,
            persist_state="session",
        )
        st.button("Give hint", key=f"give hint {node.id}", disabled=closed, on_click=decide, args=("hint", field))
    pinned = review.pin(node.target) is review.nodes[node.id]
    pinnable = node.parent is None or review.nodes[node.id].outcome == "timed"
    choices: tuple[tuple[Action, str, str, bool], ...] = (
        ("branch", "Branch from here", "The search makes one more edit of this node, ahead of anything else.", True),
        ("unpin", "Unpin", "The fastest candidate wins again.", True)
        if pinned
        else ("pin", "Pin as winner", "This one goes into the plan, though another may be faster.", pinnable),
        ("prune", "Prune subtree", "This node and all below it leave the search and the plan, for good.", True),
    )
    for action, label, effect, possible in choices:
        with st.container(horizontal=True, vertical_alignment="center", wrap=False):
            st.button(
                label,
                key=f"{action} {node.id}",
                width=160,
                disabled=closed or not possible,
                on_click=decide,
                args=(action,),
            )
            text.muted(effect)


def editor(view: View, node: Node) -> None:
    paths = files(node)
    main = next(iter(paths))

    def save() -> None:
        texts = {path: st.session_state.get(f"code {node.id} {path}", old) for path, old in paths.items()}
        kernels = {
            path.removeprefix("kernels/"): new for path, new in texts.items() if new != paths[path] and path != main
        }
        title, reason = st.session_state[f"title {node.id}"], st.session_state[f"reason {node.id}"]
        made = submit(
            view.store, node.id, texts[main], kernels, author="user", by=session.user(), title=title, reason=reason
        )
        session.move("candidate", node=made.id)
        catch_up(view.store, node.run)

    with st.container(horizontal=True, vertical_alignment="bottom"):
        path = st.selectbox("File", paths, key=f"file {node.id}", persist_state="session")
        st.text_input("Title", key=f"title {node.id}", placeholder="What you changed", persist_state="session")
        st.text_input("Why", key=f"reason {node.id}", placeholder="Optional", persist_state="session")
        closed = view.is_example or view.review.is_pruned(node.id)
        st.button(
            "Submit as my edit",
            key=f"submit {node.id}",
            type="primary",
            disabled=closed,
            on_click=partial(attempt, save, done="Submitted"),
        )
    with st.container(key="editor"):
        st.text_area(
            "Code",
            paths[path],
            key=f"code {node.id} {path}",
            height=480,
            label_visibility="collapsed",
            persist_state="session",
        )
    text.muted("Your edit becomes a child of this node. It is judged like any other, and counts as approved by you.")
