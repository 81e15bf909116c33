"""The charts of a whole run."""

from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

import plotly.graph_objects as go

from kernelgrove.app.words import between, duration
from kernelgrove.app.workbench.charts.style import AMBER, CLEAR, GREEN, GREY, SERIES, TIMES, figure
from kernelgrove.app.workbench.data.progress import Step
from kernelgrove.app.workbench.data.time_spent import Slice
from kernelgrove.core.types import Interval

_AXES = {
    "Time": ("seconds", "Seconds since the start"),
    "Cost": ("dollars", "Dollars spent on edits"),
    "Candidates": ("candidates", "Candidates evaluated"),
}
AXES = tuple(_AXES)


def timing_bars(timings: Sequence[tuple[str, Interval, bool]]) -> go.Figure:
    """Each is a name, a time, and whether to stress it."""
    rows = list(range(len(timings)))
    names, intervals, stressed = zip(*timings, strict=True)
    bars = go.Bar(
        y=rows,
        x=[i.value for i in intervals],
        orientation="h",
        width=0.6,
        marker_color=[GREEN if each else GREY for each in stressed],
        error_x={
            "array": [i.high - i.value for i in intervals],
            "arrayminus": [i.value - i.low for i in intervals],
            "thickness": 1.2,
            "color": AMBER,
        },
        hovertext=[between(i, duration) for i in intervals],
        hoverinfo="text",
    )
    labels = [
        {"x": i.high, "y": row, "text": duration(i.value), "xanchor": "left", "xshift": 6, "showarrow": False}
        for row, i in enumerate(intervals)
    ]
    return figure(
        [bars],
        max(150, 30 + 36 * len(rows)),
        annotations=labels,
        xaxis={"range": [0, max(i.high for i in intervals) * 1.2], "ticksuffix": " ms", "showgrid": True},
        yaxis={
            "tickvals": rows,
            "ticktext": [escape(name, quote=False) for name in names],
            "range": [max(len(rows), 3) - 0.5, -0.5],
        },
    )


def icicle(slices: Sequence[Slice], full_ms: float) -> go.Figure:
    """As wide as its part of `full_ms`, so that two of them can be compared."""
    depths: dict[str | None, int] = {None: 0}
    for each in slices:
        depths[each.path] = depths.get(each.parent, 0) + 1
    levels = min(max(depths.values()), 5)
    greys = ("#55625c", "#55625c", "#626f69", "#6e7b75")
    chart = go.Icicle(
        ids=[f"/{s.path}" for s in slices],
        parents=["" if s.parent is None else f"/{s.parent}" for s in slices],
        values=[s.ms * (1 - 1e-9 * depths[s.path]) for s in slices],  # Rounding must not let parts outweigh a whole.
        labels=[f"{escape(s.label)}  {duration(s.ms)}" for s in slices],
        hovertext=[f"{escape(s.path or s.label)}<br>{duration(s.ms)}, {s.ms / slices[0].ms:.1%}" for s in slices],
        hoverinfo="text",
        branchvalues="total",
        maxdepth=levels,
        tiling={"orientation": "v", "pad": 1},
        pathbar_visible=False,
        leaf_opacity=1,
        sort=False,
        marker={
            "colors": ["#1d8260" if s.replaced else greys[min(depths[s.path], 3)] for s in slices],
            "line": {"color": CLEAR, "width": 0},
        },
        textfont={"color": "white", "size": 12},
        textposition="middle left",
        domain={"x": [0, min(1, slices[0].ms / full_ms)]},
    )
    margin = dict.fromkeys("lrtb", 0)
    return figure([chart], 34 * levels, margin=margin, uniformtext={"minsize": 11, "mode": "hide"})


def progress_lines(lines: Mapping[str, Sequence[Step]], against: str) -> go.Figure:
    attribute, title = _AXES[against]
    traces = [
        go.Scatter(
            x=[getattr(step, attribute) for step in steps],
            y=[step.speedup for step in steps],
            name=escape(target),
            mode="lines+markers",
            marker_size=5,
            line={"shape": "hv", "color": colour, "width": 2.2},
            hovertemplate=f"%{{y:.2f}}{TIMES}",
        )
        for (target, steps), colour in zip(lines.items(), cycle(SERIES))
    ]
    xaxis = {"title": title, "minallowed": 0}
    return figure(traces, 270, showlegend=True, xaxis=xaxis, yaxis={"ticksuffix": TIMES}, uirevision=against)
