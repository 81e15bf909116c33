"""A kernel's counters, beside those of the kernel that it is compared with."""

from collections.abc import Callable, Mapping
from html import escape

import plotly.graph_objects as go

from kernelgrove.app.workbench.charts.style import GREEN, GREY, figure
from kernelgrove.app.workbench.data.counters import Bars, Roofline

_HEIGHT = 250


def bars(data: Bars, spell: Callable[[float], str], most: float | None = None) -> go.Figure:
    traces = [
        go.Bar(
            name=escape(name),
            y=[escape(label) for label in data.labels],
            x=values,
            text=["" if value is None else spell(value) for value in values],
            orientation="h",
            marker_color=colour,
            textposition="outside",
            constraintext="none",
            textfont_size=11,
            cliponaxis=False,
            hoverinfo="name+text",
        )
        for (name, values), colour in zip(data.series.items(), (GREEN, GREY), strict=False)
    ]
    most = most or max(value or 0 for values in data.series.values() for value in values) or 1
    xaxis = {"visible": False, "range": [0, most * 1.22]}
    return figure(
        traces,
        _HEIGHT,
        showlegend=False,
        bargap=max(0.3, 1 - 0.17 * len(data.labels)),
        xaxis=xaxis,
        yaxis={"autorange": "reversed"},
    )


def roofline(rooflines: Mapping[str, Roofline], first: str) -> go.Figure:
    traces = []
    for name, line in rooflines.items():
        colour = GREEN if name == first else GREY
        across, up = zip(*line.roof, strict=True)
        traces += [
            go.Scatter(x=across, y=up, mode="lines", line={"color": colour, "width": 1.5}, hoverinfo="skip"),
            go.Scatter(
                x=[line.intensity],
                y=[line.teraflops],
                name=escape(name),
                mode="markers",
                marker={"color": colour, "size": 12},
                hovertemplate="%{x:.3g} FLOP/byte, %{y:.3g} TFLOP/s",
            ),
        ]
    axis = {"type": "log", "dtick": 1, "showgrid": True, "exponentformat": "none"}
    xaxis, yaxis = axis | {"title": "FLOP per byte of DRAM traffic"}, axis | {"title": "TFLOP/s"}
    return figure(traces, _HEIGHT, showlegend=False, xaxis=xaxis, yaxis=yaxis)
