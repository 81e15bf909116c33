"""Export: the patch as it will land."""

import tempfile
from functools import partial
from pathlib import Path

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.parts.code import show_diff
from kernelgrove.app.workbench.parts.header import header
from kernelgrove.app.workbench.parts.result import result_stats
from kernelgrove.app.workbench.session import View, attempt
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.search.export import Exported, export_run, preview


def page(view: View) -> None:
    header(view, lambda now: len(now.review.decisions))
    run = view.run
    if run.result is None or view.is_going:
        wait = "The patch appears once the whole model has been measured."
        text.empty("No patch yet", wait if view.is_going else f"{wait} Resume the run to get there.")
        return
    result_stats(run)
    held = any(node in view.queue for node in view.plan)
    blocked = held or any(map(view.review.is_excluded, run.result.plan.winners))
    with st.container(horizontal=True, vertical_alignment="bottom"):
        given = st.text_input(
            "Repository",
            key=f"repository {run.id}",
            placeholder="The workload's own, or a path on this machine",
            persist_state="session",
        ).strip()
        repo = Path(given) if given else None
        st.button(
            "Put on a branch",
            type="primary",
            icon=":material/commit:",
            disabled=blocked,
            on_click=attempt,
            args=(_branch, view),
        )
        st.download_button(
            "Download patch",
            partial(_patch, view, repo),
            f"kernelgrove-{run.id}.patch",
            "text/x-patch",
            icon=":material/download:",
            disabled=blocked,
            on_click="ignore",
        )
    with st.container():
        if held:
            text.notice("A model or an agent wrote some of this code.", "warn", "Approve it in Review first.")
        if exported := st.session_state.get(f"exported {run.id}"):
            _report(exported)
    try:
        delivery = preview(view.store, run.id, repo=repo)
    except KernelgroveError as error:
        text.notice(str(error), "bad")
        return
    for note in delivery.notes:
        text.muted(note)
    if delivery.lines:
        st.header("Add these lines where the model is built")
        st.code(delivery.lines)
    st.header(f"One commit, {words.plural(len(delivery.changes), 'file')}")
    # The user's own file first, then the code that was searched for; the runtime is the same in every export.
    targets = {f"{node.target}.py" for node in view.plan}
    paths = sorted(
        delivery.changes, key=lambda p: (p != delivery.edited, Path(p).name not in targets, Path(p).name[0] == "_")
    )
    if paths:
        left, right = st.columns([2, 5])
        with left, st.container(height=min(560, 40 + 26 * len(paths))):
            path = paths[
                st.radio(
                    "File", range(len(paths)), format_func=lambda i: _literal(paths[i]), label_visibility="collapsed"
                )
            ]
        with right:
            old, new = ({} if side is None else {path: side} for side in delivery.changes[path])
            show_diff(old, new)


def _literal(path: str) -> str:
    """A radio button reads its label as Markdown."""
    return "".join(c if c.isalnum() else f"&#{ord(c)};" for c in path)


def _branch(view: View) -> None:
    given, workload = st.session_state[f"repository {view.run.id}"].strip(), Path(view.run.settings.workload)
    if not given and (not workload.is_absolute() or workload.is_relative_to(view.store.home)):
        raise KernelgroveError("This workload lies in no repository. Give the path of one, or download the patch.")
    repo = Path(given) if given else workload.parent
    st.session_state[f"exported {view.run.id}"] = export_run(view.store, view.run.id, repo=repo)


def _patch(view: View, repo: Path | None) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        exported = export_run(view.store, view.run.id, repo=repo, patch=Path(folder, "export.patch"))
        return Path(exported.patch).read_bytes() if exported.patch else b""


def _report(exported: Exported) -> None:
    if exported.branch:
        detail = f"Your working tree and current branch are as they were. Take it with: git merge {exported.branch}"
        text.notice(detail, "good", f"Committed to the branch {exported.branch}.")
    else:
        text.notice(" ".join(exported.notes))
