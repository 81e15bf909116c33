"""Past runs: open, compare, resume and delete."""

from collections.abc import Sequence
from functools import partial

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.charts.overview import timing_bars
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.parts.chart import chart
from kernelgrove.app.workbench.parts.header import POLL_SECONDS, status_pill
from kernelgrove.core.types import Run
from kernelgrove.search import launch
from kernelgrove.search.describe import needs_reference
from kernelgrove.storage.liveness import ACTIVE

_PER_PAGE = 8


def past_runs() -> None:
    runs = session.own_store().runs()
    _watch([(run.id, run.status) for run in runs])
    st.header("Past runs")
    if not runs:
        text.empty("No run yet", "The demo needs no GPU and no key.")
        return
    rows = st.container(gap="xsmall")
    page = st.pagination(-(-len(runs) // _PER_PAGE), key="runs page") if len(runs) > _PER_PAGE else 1
    with rows:
        for run in runs[(page - 1) * _PER_PAGE : page * _PER_PAGE]:
            _row(run)
    if compared := [run for run in runs if st.session_state.get(f"compare {run.id}")]:
        _compare(compared)


@st.fragment(run_every=2 * POLL_SECONDS)
def _watch(drawn: list[tuple[str, str]]) -> None:
    if [(run.id, run.status) for run in session.own_store().runs()] != drawn:
        st.rerun()


def _row(run: Run) -> None:
    store, going = session.own_store(), run.status in ACTIVE
    with st.container(key=f"run-{run.id}", horizontal=True, wrap=False, vertical_alignment="center", border=True):
        pills = [status_pill(run)]
        if run.result and run.result.plan.winners:
            pills.append(text.pill(f"{words.times(run.result.speedup.value)} over stock", "plain"))
        detail = words.joined(
            run.id,
            words.moment(run.created),
            run.device and run.device.label,
            words.plural(run.candidates, "candidate"),
        )
        text.heading(words.workload(run), detail, *pills, level=3)
        if run.result:
            st.checkbox("Compare", key=f"compare {run.id}", persist_state="page")
        if not going and run.status != "done" and not needs_reference(run):
            st.button("Resume", key=f"resume {run.id}", on_click=session.attempt, args=(launch.resume, store, run.id))
        st.button("Open", key=f"open {run.id}", on_click=partial(session.move, "overview", run=run.id))
        with st.popover("Delete", key=f"deleting {run.id}", disabled=going):
            text.muted("Its candidates, decisions and recordings go for good.")
            st.button(
                "Delete this run",
                key=f"delete {run.id}",
                type="primary",
                on_click=session.attempt,
                args=(_delete, run.id),
            )


def _delete(run: str) -> None:
    session.own_store().delete_run(run)
    if session.here("run") == run:
        session.move(run="")


def _compare(runs: Sequence[Run]) -> None:
    st.header("Compared")
    results = [(run, run.result) for run in runs if run.result]
    left, right = st.columns(2, gap="large")
    with left:
        rows = (
            (
                f"{words.workload(run)} {run.id}",
                run.device and run.device.label,
                words.times(result.speedup.value),
                f"{run.candidates:,}",
                f"${run.cost:.2f}",
            )
            for run, result in results
        )
        text.listing(("Run", "Device", "Over stock", "Candidates", "Cost"), rows)
    with right:
        bars = [
            (f"{run.id} {name}", timing.wall_ms, name == "optimized")
            for run, result in results
            for name, timing in (("best stock", result.stock), ("optimized", result.optimized))
        ]
        chart(timing_bars(bars), "compared", "The compared runs' times")
