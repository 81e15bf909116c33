"""Tree: one target's search, as a picture and as a table."""

from collections.abc import Sequence

import streamlit as st

from kernelgrove.app import words
from kernelgrove.app.workbench import session
from kernelgrove.app.workbench.charts.tree import tree_figure
from kernelgrove.app.workbench.data.standing import standing
from kernelgrove.app.workbench.data.tree import points
from kernelgrove.app.workbench.parts import text
from kernelgrove.app.workbench.parts.chart import chart
from kernelgrove.app.workbench.parts.header import header
from kernelgrove.app.workbench.session import View
from kernelgrove.search.tree import Tree
from kernelgrove.storage.records import Summary

_READABLE = 200


def page(view: View) -> None:
    header(view)
    names = list(dict.fromkeys(node.target for node in view.review.nodes.values()))
    if not names:
        text.empty("No tree yet", "Each target gets one once the model has been traced.")
        return
    if session.here("target") not in names:
        session.move(target=view.plan[0].target if view.plan else names[0])
    name = st.session_state["target"] = session.here("target")
    nodes = [node for node in view.review.nodes.values() if node.target == name]
    best = view.best(name)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        st.selectbox(
            "Target", names, key="target", width=320, on_change=lambda: session.move(target=st.session_state["target"])
        )
        whole = len(nodes) > _READABLE and st.toggle(f"Draw all {len(nodes):,} nodes", key="whole tree")
        st.space("stretch")
        if best and best.speedup:
            label = f"Open the best, {words.times(best.speedup.value)}"
            st.button(label, key="best", on_click=_open, args=(best.id,))
    shown = points(view.review, nodes, best, len(nodes) if whole else _READABLE)
    key = f"tree of {name}"
    with st.container(border=True):
        chart(
            tree_figure(shown),
            key,
            "The search tree. The table below lists the same candidates.",
            tools=len(shown) > 60,
            on_select=lambda: _clicked(key),
            selection_mode="points",
        )
    thinning = f"The best and the newest {len(shown):,} are drawn. " * (len(shown) < len(nodes))
    text.muted(
        f"{thinning}Click a node to open it. In the table, move with the arrow keys and open a row with Shift+Space."
    )
    _table(view, nodes, f"table of {name}")


def _table(view: View, nodes: Sequence[Summary], key: str) -> None:
    tree, number = Tree(nodes), st.column_config.NumberColumn
    columns = {
        "#": [node.id for node in nodes],
        "Edit": [node.title for node in nodes],
        "Author": [node.author for node in nodes],
        "Outcome": [standing(view.review, node) for node in nodes],
        "Speedup": [node.speedup and node.speedup.value for node in nodes],
        "Time": [node.ms for node in nodes],
        "Reward": [node.reward for node in nodes],
        "Visits": [tree.visits(node.id) for node in nodes],
        "Parent": [node.parent for node in nodes],
    }
    formats = {
        "#": number(format="%d", width=50),
        "Edit": st.column_config.TextColumn(width="large"),
        "Speedup": number(format="%.2f\N{MULTIPLICATION SIGN}"),
        "Time": number(format="%.3f ms"),
        "Reward": st.column_config.ProgressColumn(format="%.2f", min_value=0, max_value=1),
        "Parent": number(format="%d"),
    }

    def picked() -> None:
        # Nodes are only ever appended, so a row's number means the same after a live update.
        for row in st.session_state[key].selection.rows:
            _open(nodes[row].id)

    st.dataframe(
        columns,
        key=key,
        column_config=formats,
        hide_index=True,
        placeholder=words.NOTHING,
        on_select=picked,
        selection_mode="single-row",
        alt="The target's candidates",
    )


def _clicked(key: str) -> None:
    for point in st.session_state[key].selection.points:
        if "customdata" in point:
            _open(point["customdata"][0])


def _open(node: int) -> None:
    session.move("candidate", node=node)
