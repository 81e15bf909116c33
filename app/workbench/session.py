"""What one tab is looking at, and how it acts on the store."""

import atexit
import getpass
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import streamlit as st

from kernelgrove import storage
from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Run, Trace
from kernelgrove.search import example
from kernelgrove.search.review import Review
from kernelgrove.search.winners import contenders, winners
from kernelgrove.storage.liveness import ACTIVE
from kernelgrove.storage.records import Summary
from kernelgrove.storage.store import Store

PLACE = ("run", "target", "node")
"""These are kept in the address, so that a reload or a link comes back to the same place."""


@dataclass(frozen=True)
class View:
    """One run as it was at one moment."""

    store: Store
    run: Run
    revision: tuple[float, ...]

    @property
    def is_going(self) -> bool:
        return self.run.status in ACTIVE

    @property
    def is_example(self) -> bool:
        return self.store is example_store()

    @property
    def review(self) -> Review:
        return _review(self.store, self.run.id, self.revision)

    @cached_property
    def trace(self) -> Trace | None:
        return self.store.trace(self.run.id)

    @cached_property
    def plan(self) -> list[Summary]:
        """The winners as they were measured, or until then the ones that lead."""
        measured = None if self.is_going else self.run.result
        ids = measured.plan.winners if measured else _leading(self.store, self.run.id, self.revision)
        return [self.review.nodes[node] for node in ids if node in self.review.nodes]

    @cached_property
    def queue(self) -> list[Summary]:
        """What waits for a person: to run, or to be exported."""
        return [*self.review.waiting(), *(node for node in self.plan if self.needs_approval(node.id))]

    def needs_approval(self, node: int) -> bool:
        """To run, or to be exported if it wins."""
        review, outcome = self.review, self.review.nodes[node].outcome
        if review.is_excluded(node) or outcome not in (None, "timed"):
            return False
        return not review.may_export(node) or not (outcome or review.may_run(node))

    def best(self, target: str) -> Summary | None:
        return self.review.pin(target) or next(iter(contenders(self.review, target)), None)

    def chosen(self) -> Summary | None:
        return self.review.nodes.get(int(node)) if (node := here("node")).isdecimal() and len(node) < 20 else None


@lru_cache(maxsize=8)
def _review(store: Store, run: str, _revision: object) -> Review:
    return Review(store, run)


@lru_cache(maxsize=8)
def _leading(store: Store, run: str, _revision: object) -> tuple[int, ...]:
    return tuple(node.id for node in winners(store, run))


_open = lru_cache(Store)


def own_store() -> Store:
    return _open(storage.home())


def example_store() -> Store | None:
    return _unpacked(example.EXAMPLE) if example.EXAMPLE.exists() else None


@lru_cache
def _unpacked(file: Path) -> Store:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return example.unpack(file, Path(folder.name))


def current() -> View | None:
    """The run in the address, or with none there the newest."""
    if not here("run") and (runs := own_store().runs()):
        move(run=runs[0].id)
    for store in filter(None, (own_store(), example_store())):
        with suppress(BadInput):
            run = store.run(here("run"))
            return View(store, run, store.revision(run.id))
    return None


def here(name: str) -> str:
    return st.session_state.get("place", {}).get(name, "")


def move(page: str = "", **place: object) -> None:
    """For callbacks. Opening another run forgets the target and the node."""
    kept = {} if "run" in place else st.session_state.get("place", {})
    st.session_state["place"] = {name: str(value) for name, value in (kept | place).items() if value}
    st.query_params.from_dict(st.session_state["place"])
    if page:
        st.session_state["next page"] = page


def follow_address() -> None:
    """Streamlit empties the address between pages, and the back button refills it."""
    given = {name: st.query_params[name] for name in PLACE if name in st.query_params}
    if given:
        st.session_state["place"] = given
    elif st.session_state.get("place"):
        move()


def attempt(action: Callable[..., object], *args: object, done: str = "") -> None:
    """Tells the user `done`, or why it could not be done."""
    try:
        action(*args)
    except KernelgroveError as error:
        st.session_state["problem"] = str(error)
    else:
        st.session_state.update(problem="", news=done)


def user() -> str:
    return getpass.getuser()
