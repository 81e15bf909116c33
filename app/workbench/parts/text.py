"""Text on a page. Streamlit reads its labels and messages as Markdown, so other people's words come through here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import streamlit as st
from markupsafe import Markup

from kernelgrove.app.words import clipped

Tone = Literal["good", "busy", "warn", "bad", "plain"]


@dataclass(frozen=True)
class Stat:
    label: str
    value: str
    detail: str = ""
    tone: Tone | None = None


def tag(name: str, kind: str, *content: object) -> Markup:
    """An element whose content is escaped, unless it was made here too."""
    return Markup('<{0} class="{1}">{2}</{0}>').format(name, kind, Markup().join(content))  # type: ignore[arg-type]


def pill(text: str, tone: Tone) -> Markup:
    return tag("span", f"pill {tone}", text)


def heading(title: str, detail: str, *pills: Markup, level: int = 1) -> None:
    shown = Markup('<h{0} title="{1}">{2}</h{0}>').format(level, title, clipped(title, 64))
    st.html(tag("div", "heading", shown, *pills) + tag("p", "muted", detail))


def muted(text: str) -> None:
    st.html(tag("p", "muted", text))


def prose(text: str) -> None:
    st.html(tag("p", "prose", text))


def notice(text: str, tone: Tone = "plain", lead: str = "") -> None:
    st.html(tag("div", f"notice {tone}", tag("b", "", f"{lead} ") if lead else "", text))


def empty(title: str, detail: str) -> None:
    st.html(tag("div", "empty", tag("b", "", title), tag("p", "muted", detail)))


def stats(*items: Stat) -> None:
    cards = (
        tag(
            "div",
            f"stat {s.tone or ''}",
            tag("p", "muted", s.label),
            tag("b", "", s.value),
            tag("p", "muted", s.detail),
        )
        for s in items
    )
    st.html(tag("div", "stats", *cards))


def listing(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    head = tag("tr", "", *(tag("th", "", name) for name in header))
    body = (tag("tr", "", *(tag("td", "", cell) for cell in row)) for row in rows)
    st.html(tag("div", "listing", tag("table", "", head, *body)))
