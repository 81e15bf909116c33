"""The search tree: colour for speed, shape for outcome."""

from collections.abc import Sequence
from html import escape

import plotly.graph_objects as go

from kernelgrove.app import words
from kernelgrove.app.workbench.charts.style import AMBER, BLUE, FAINT, GREEN, GREY, RED, figure
from kernelgrove.app.workbench.data.tree import Point

_MARKS = {
    "Timed": (("timed",), "circle", GREY),
    "Right, not timed": (("untimed",), "diamond", GREY),
    "Wrong": (("wrong",), "x", RED),
    "Failed": (("error", "crashed", "timeout"), "triangle-down", RED),
    "Not run yet": (("queued", "waiting"), "circle-open-dot", BLUE),
    "Ruled out": (("rejected", "pruned"), "square-open", GREY),
}
_SPEEDS = [[0, AMBER], [0.5, "#a9b3ae"], [0.8, "#63bd9a"], [1, "#0c8a5c"]]


def tree_figure(points: Sequence[Point]) -> go.Figure:
    size = 19 if len(points) < 40 else 13 if len(points) < 150 else 8
    traces = [_edges(points, best=False), _edges(points, best=True)]
    for name, (standings, symbol, colour) in _MARKS.items():
        if not (own := [point for point in points if point.standing in standings]):
            continue
        marker: dict[str, object] = {
            "symbol": symbol,
            "size": size if name == "Timed" else size * 0.8,
            "color": colour,
            "opacity": 1,
        }
        traces.append(go.Scatter(x=[None], y=[None], mode="markers", name=name, marker=marker | {"size": 10}))
        if name == "Timed":
            marker |= {"color": [point.shade for point in own], "coloraxis": "coloraxis"}
        traces.append(
            go.Scatter(
                x=[point.across for point in own],
                y=[point.down for point in own],
                customdata=[[point.node.id] for point in own],
                hovertext=[_hover(point) for point in own],
                hoverinfo="text",
                mode="markers",
                marker=marker,
                unselected={"marker": {"opacity": 1}},
                showlegend=False,
            )
        )
    depth, width = max(point.down for point in points), points[0].across * 2
    path = [point for point in points if point.on_best_path] or [points[0]]
    bar = {"tickvals": [-1, 0, 1], "ticktext": ["Slower", "Original", "Fastest"], "thickness": 8, "len": 150}
    return figure(
        traces,
        min(520, max(240, 110 + 70 * depth)),
        annotations=[_label(point, size) for point in (path if len(path) < 9 else (path[0], path[-1]))],
        coloraxis={"colorscale": _SPEEDS, "cmin": -1, "cmax": 1, "colorbar": bar | {"lenmode": "pixels"}},
        xaxis={"visible": False, "range": [-0.02 * width - 0.5, 1.02 * width + 0.5]},
        yaxis={"visible": False, "range": [depth + 0.4 + depth / 40, -0.4 - depth / 40]},
        showlegend=True,
        legend={"orientation": "h", "y": 0, "yanchor": "top", "x": 0, "itemclick": False, "itemdoubleclick": False},
        hovermode="closest",
        dragmode="pan" if len(points) > 60 else False,
    )


def _edges(points: Sequence[Point], best: bool) -> go.Scatter:
    by_id = {point.node.id: point for point in points}
    pairs = [(by_id[p.node.parent], p) for p in points if p.node.parent is not None and p.on_best_path == best]
    return go.Scatter(
        x=[x for a, b in pairs for x in (a.across, b.across, None)],
        y=[y for a, b in pairs for y in (a.down, b.down, None)],
        mode="lines",
        line={"color": GREEN if best else FAINT, "width": 3 if best else 1.2},
        hoverinfo="skip",
        name="Best path",
        showlegend=best,
    )


def _label(point: Point, size: int) -> dict[str, object]:
    node = point.node
    label = "Original" if node.parent is None else words.times(node.speedup.value) if node.speedup else ""
    return {
        "x": point.across,
        "y": point.down,
        "text": label,
        "showarrow": False,
        "xanchor": "left",
        "xshift": size * 0.7,
        "bgcolor": "#17795a",
        "font": {"color": "white", "size": 11},
        "borderpad": 2,
    }


def _hover(point: Point) -> str:
    node = point.node
    figures = words.joined(
        point.standing,
        words.times(node.speedup.value) if node.speedup else "",
        words.duration(node.ms) if node.ms else "",
    )
    title = escape(words.clipped(node.title, 70), quote=False)
    search = f"{words.plural(point.visits, 'visit')} · reward {node.reward:.2f}"
    return f"<b>#{node.id} {title}</b><br>{figures} · by {node.author}<br>{search}"
