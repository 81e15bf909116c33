"""The first step of a run that starts from words: a person reads the reference that Claude wrote."""

import streamlit as st

from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.session import View
from kernelgrove.core.names import DESCRIBED
from kernelgrove.search import describe, launch


def approve_reference(view: View) -> None:
    store, run = view.store, view.run
    field, drafted = f"reference {run.id}", f"draft {run.id}"
    text.notice(run.settings.workload.removeprefix(DESCRIBED), lead="You asked for:")
    if drafted not in st.session_state:
        # Merely opening the page must not spend money.
        just_started = st.session_state.pop("just described", "") == run.id
        if not (just_started or store.replies(run.id) or st.button("Ask Claude for a reference", type="primary")):
            return
        with st.spinner("Claude is writing a PyTorch reference", show_time=True):
            st.session_state[drafted] = describe.draft(store, run)

    def approve() -> None:
        if describe.needs_reference(now := store.run(run.id)):  # Another tab may have been first.
            describe.approve(store, now, st.session_state[field], session.user())
            launch.resume(store, run.id)

    text.muted(
        "Every candidate is judged against this code, and it runs unconfined. Read it, and change what is wrong."
    )
    with st.container(key="editor"):
        st.text_area("Reference", st.session_state[drafted], key=field, height=420, persist_state="session")
    st.button("Approve and start", type="primary", on_click=session.attempt, args=(approve,))
