"""Colours that read on both themes, and the frame that every chart shares."""

from typing import Any

import plotly.graph_objects as go

GREEN, GREY, BLUE, AMBER, RED, VIOLET = "#2a9d72", "#8d9993", "#4c8ed9", "#dd9433", "#d9594c", "#9778d6"
FAINT, CLEAR = "rgba(141,153,147,0.35)", "rgba(0,0,0,0)"
SERIES = (GREEN, BLUE, AMBER, VIOLET, RED, GREY)
TIMES = "\N{MULTIPLICATION SIGN}"


def figure(traces: list[Any], height: int, **layout: Any) -> go.Figure:
    frame = {
        "height": height,
        "margin": {"l": 4, "r": 8, "t": 8, "b": 4},
        "legend": {"orientation": "h", "yanchor": "bottom", "y": 1.01, "x": 0, "title": None},
        "hoverlabel": {"align": "left"},
        "barcornerradius": 3,
        "dragmode": False,
        "uirevision": "kept",  # A live update leaves the zoom and the hidden series as they were.
    }
    return go.Figure(traces, frame | layout)
