"""The frame around every page."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.pages import candidate, export, overview, review, samples, start, tree
from kernelgrove.app.workbench.parts import text
from kernelgrove.assets import ASSETS
from kernelgrove.core.errors import KernelgroveError

_THEME = ASSETS / "theme"
_RUN_PAGES = {
    "overview": (overview.page, "speed"),
    "tree": (tree.page, "account_tree"),
    "candidate": (candidate.page, "difference"),
    "review": (review.page, "rule"),
    "export": (export.page, "commit"),
}


def main() -> None:
    st.set_page_config(page_icon=_THEME / "logo.svg", layout="wide")
    st.logo(_THEME / "logo.svg", size="large")
    st.html(_THEME / "style.css")
    pages = {"start": st.Page(start.page, title="Start", icon=":material/play_circle:", default=True)}
    for name, (page, icon) in _RUN_PAGES.items():
        pages[name] = st.Page(partial(_of_run, page), title=name.title(), icon=f":material/{icon}:", url_path=name)
    pages["samples"] = st.Page(samples.page, title="Nsight samples", url_path="samples", visibility="hidden")
    shown = st.navigation(list(pages.values()), position="top")
    st.set_page_config(page_title=f"{shown.title} · Kernelgrove")
    session.follow_address()
    if name := st.session_state.pop("next page", ""):
        st.switch_page(pages[name], query_params=st.session_state.get("place"))
    if st.session_state.get("last page") != shown.title:
        st.session_state.update({"last page": shown.title, "problem": "", "reviewing": None})
    # A container for each page keeps one page's elements from lingering in the next while it draws.
    with st.container(key=f"page-{shown.title}"):
        try:
            shown.run()
        except KernelgroveError as error:
            text.notice(str(error), "bad")
    _messages()


def _of_run(page: Callable[[session.View], None]) -> None:
    if view := session.current():
        page(view)
        return
    if session.here("run"):
        text.empty("There is no such run", "It may have been deleted.")
    else:
        text.empty("No run yet", "Start one, and this page fills as it goes.")
    with st.container(horizontal=True, horizontal_alignment="center"):
        st.button("Go to Start", type="primary", on_click=partial(session.move, "start", run=""))


def _messages() -> None:
    if news := st.session_state.pop("news", ""):
        st.toast(news, icon=":material/check:")
    if problem := st.session_state.get("problem"):
        with st.container(key="problem-box", horizontal=True, wrap=False, vertical_alignment="center"):
            text.notice(problem, "bad")
            st.button("Dismiss", on_click=st.session_state.pop, args=("problem", ""))
