"""A profile: one sentence on the bottleneck, and under it the charts that show why."""

from collections.abc import Callable, Mapping

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench.charts import nsight as charts
from kernelgrove.app.workbench.data.counters import counterpart, lined_up, rooflines
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.parts.chart import chart
from kernelgrove.profiling.nsight.diagnosis import diagnose
from kernelgrove.profiling.nsight.profile import Diagnosis, Kernel, Profile
from kernelgrove.profiling.nsight.samples import sample_profile

_percent = "{:.0%}".format


def show_profile(profile: Profile, parent: Profile | None) -> None:
    _sentence(profile.diagnosis)
    if profile.origin == "compiler":
        rows = [
            (k.name, k.registers, words.size(k.spilled_bytes or 0), words.size(k.shared_bytes or 0))
            for k in profile.kernels
        ]
        if rows:
            text.listing(("Kernel, as compiled", "Registers", "Spilled", "Shared memory"), rows)
        return
    text.muted(words.joined("Nsight Compute", profile.card, profile.note))
    with st.container(horizontal=True):
        own = _pick("Kernel", profile, profile.diagnosis.kernel)
        kernels = {"This candidate": own}
        if parent and parent.origin == "nsight":
            kernels["Its parent"] = _pick("The parent's kernel", parent, own.name)
    if diagnose(own) != profile.diagnosis:
        text.prose(diagnose(own).sentence)
    _charts(kernels)


def show_samples() -> None:
    profile = sample_profile()
    text.muted(
        f"Real counters, and no part of your runs: five test kernels, each written to have one bottleneck, "
        f"recorded with Nsight Compute 2025.3 on an {profile.card}."
    )
    with st.container(horizontal=True):
        own, other = _pick("Recorded kernel", profile, "matmul_spills"), _pick("Beside", profile, "matmul")
    _sentence(diagnose(own))
    _charts({own.name: own, other.name: other})


def _sentence(diagnosis: Diagnosis) -> None:
    is_fault = diagnosis.bottleneck not in ("compute", "bandwidth", "unknown")
    text.notice(diagnosis.advice, "warn" if is_fault else "plain", diagnosis.sentence)


def _pick(label: str, profile: Profile, name: str) -> Kernel:
    names = [f"{index}. {k.name} · {words.duration(k.ms or 0)}" for index, k in enumerate(profile.kernels, 1)]
    return profile.kernels[names.index(st.selectbox(label, names, counterpart(name, profile), width=360))]


def _charts(kernels: Mapping[str, Kernel]) -> None:
    first, own = next(iter(kernels.items()))
    st.html(text.tag("div", "heading", *(text.tag("span", f"key series-{i}", name) for i, name in enumerate(kernels))))
    cells = iter([cell for _ in range(2) for cell in st.columns(3, border=True)])

    def bars(
        title: str,
        detail: str,
        read: Callable[[Kernel], Mapping[str, float | None]],
        spell: Callable[[float], str],
        most: float | None = None,
        top: int | None = None,
    ) -> None:
        with next(cells):
            _title(title, detail)
            if (data := lined_up(kernels, read, top)).labels:
                chart(charts.bars(data, spell, most), title, title)
            else:
                text.muted("This profile lacks these counters.")

    bars("Speed of light", "Share of each unit's peak", lambda k: k.utilization, _percent, most=1)
    with next(cells):
        _title("Roofline", "Under the card's limits at the measured clocks")
        if lines := rooflines(kernels):
            chart(charts.roofline(lines, first), "roofline", "Roofline")
        if missing := [name for name in kernels if name not in lines]:
            text.muted(f"No arithmetic was counted for {' or '.join(missing)}.")
    bars("Memory traffic", "Bytes through DRAM, and between L2 and the cores", lambda k: k.traffic, words.size)
    limiter = f"Limited by {own.limiter}" if own.limiter else "Of the warps that a multiprocessor can hold"
    bars("Occupancy", limiter, lambda k: {"achieved": k.occupancy, "possible": k.occupancy_limit}, _percent, most=1)
    bars(
        "Occupancy limiter",
        "Blocks that fit on a multiprocessor, by resource",
        lambda k: k.block_limits,
        "{:.0f}".format,
    )
    bars("Stalls", "Cycles that a warp waits for each instruction", lambda k: k.stalls, "{:.1f}".format, top=5)
    if own.hottest:
        _title("Hottest instructions", f"Where the warps of {own.name} were found waiting")
        rows = ((text.tag("span", "mono", i.text), f"{i.samples:,}", f"{i.wasted_sectors:,}") for i in own.hottest)
        text.listing(("Instruction", "Samples", "Wasted sectors"), rows)


def _title(title: str, detail: str) -> None:
    st.html(text.tag("b", "", title) + text.tag("p", "muted", detail))
