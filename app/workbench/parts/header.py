"""The top of a run's pages: its state and its controls. This is also what keeps a page live."""

from collections.abc import Callable, Hashable

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.session import View, attempt
from kernelgrove.core.types import Run
from kernelgrove.search import launch
from kernelgrove.search.describe import needs_reference
from kernelgrove.search.steering import outdated

POLL_SECONDS = 1.5
_TONES: dict[str, text.Tone] = {
    "done": "good",
    "failed": "bad",
    "paused": "warn",
    "interrupted": "warn",
    "stopped": "plain",
}


def status_pill(run: Run) -> text.Markup:
    if needs_reference(run):
        return text.pill("Needs a reference", "warn")
    return text.pill(run.status.title(), _TONES.get(run.status, "busy"))


def header(view: View, watch: Callable[[View], Hashable] = lambda view: view.revision) -> None:
    """The page is drawn again only when the run's status changes, or what `watch` gives."""
    drawn = view.run.status, watch(view)
    first = iter([view])

    @st.fragment(run_every=POLL_SECONDS)
    def live() -> None:
        now = next(first, None) or session.current()
        if now is None or (now is not view and (now.run.status, watch(now)) != drawn):
            st.rerun()
        _bar(now)

    live()
    with st.container():
        if view.run.status == "failed":
            text.notice(view.run.message, "bad", "The run failed.")
        elif view.run.status == "interrupted":
            text.notice("Its process is gone. Resume goes on from the last evaluation.", "warn", "Interrupted.")
        elif not view.is_going and (reason := outdated(view.run, view.review)):
            text.notice(f"{reason} Finish the run again.", "warn", "The result is out of date.")


def _use(action: Callable[..., object], *args: object, done: str = "") -> None:
    attempt(action, *args, done=done)
    st.rerun()  # All of the page, not only the fragment that holds the button.


def _bar(view: View) -> None:
    run, store = view.run, view.store

    def control(label: str, icon: str, action: Callable[..., object], *args: object, done: str) -> None:
        st.button(label, icon=f":material/{icon}:", on_click=_use, args=(action, *args), kwargs={"done": done})

    detail = words.joined(
        f"Run {run.id}",
        run.device and run.device.label,
        words.plural(run.candidates, "candidate"),
        f"${run.cost:.2f} of ${run.settings.max_cost:.2f}" if run.cost else "",
        run.message[:160] if view.is_going else "",
    )
    stopping = view.is_going and store.requested(run.id) == "stop"
    pills = [
        status_pill(run),
        *[text.pill("Stopping", "warn")] * stopping,
        *[text.pill("Recorded example", "plain")] * view.is_example,
    ]
    with st.container(horizontal=True, wrap=False, vertical_alignment="center"):
        text.heading(words.workload(run), detail, *pills)
        if view.is_example or needs_reference(run):
            return
        if view.queue and st.session_state.get("last page") != "Review":
            label = f"Review {words.plural(len(view.queue), 'edit')}"
            st.button(label, type="primary", key="to review", on_click=_use, args=(session.move, "review"))
        if run.status == "paused":
            control("Resume", "play_arrow", store.request, run.id, "resume", done="Resuming")
        elif run.status == "searching" and not stopping:
            control("Pause", "pause", store.request, run.id, "pause", done="Pausing after the current step")
        if not view.is_going:
            label, icon = ("Finish again", "replay") if run.status == "done" else ("Resume", "play_arrow")
            control(label, icon, launch.resume, store, run.id, done="Resuming")
        elif not stopping and run.status != "finishing":
            control("Stop", "stop", store.request, run.id, "stop", done="Stopping after the current step")
