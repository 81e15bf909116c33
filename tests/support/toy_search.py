"""A search without a model or a device: a candidate says in a comment how fast it is."""

import itertools
import re
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from importlib.resources import files

from samples import edit, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation
from kernelgrove.profiling.nsight.diagnosis import diagnose, from_nsight
from kernelgrove.search.loop import search


def speed(times, note=""):
    return f"def forward(self, x):\n    return x  # {times}x {note}\n"


class Judge:
    """`rate(candidate)` gives a speedup, a whole Evaluation, or None for wrong code."""

    def __init__(self, rate=None, seconds=0.0):
        self.rate, self.seconds = rate or self.stated, seconds
        self.seen, self.trusted, self.busy, self.most_busy = [], [], 0, 0

    @staticmethod
    def stated(candidate):
        found = re.search(r"# ([\d.]+)x", candidate.source)
        return found and float(found[1])

    def baseline(self, target):
        return timed(1, target.eager_ms)

    def evaluate(self, target, candidate, *, trusted):
        self.seen.append((target.name, candidate))
        self.trusted.append(trusted)
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        time.sleep(self.seconds)
        rating = self.rate(candidate)
        self.busy -= 1
        if isinstance(rating, Evaluation):
            return rating
        return timed(rating, target.eager_ms) if rating else Evaluation("wrong", "Row 3 is off by 0.5.")


class Offers:
    """Offers each target its sources in turn, at any node, and then `forever` as fast as that, if it is given."""

    name = "playbook"

    def __init__(self, forever=None, **sources):
        self.forever, self.sources, self.briefs = forever, sources, []

    def propose(self, brief):
        self.briefs.append(brief)
        more = (speed(self.forever, f"{brief.target.name} {n}") for n in itertools.count()) if self.forever else ()
        tried = {node.edit.candidate.source for node in brief.tried}
        sources = itertools.chain(self.sources.get(brief.target.name, ()), more)
        return next((edit(Candidate(source), title="An edit") for source in sources if source not in tried), None)


def grow(planted, proposers, judge=None, **options):
    judge = judge or Judge()
    search(planted.store, planted.run, planted.trace, proposers, judge, **options)
    return judge


def in_background(function, *arguments, **options):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
    return found


def recorded(name):
    """The profile of one kernel in the recording of Nsight Compute."""
    whole = from_nsight(files("kernelgrove.assets").joinpath("recordings", "five_kernels.raw.csv").read_text())
    kernel = next(kernel for kernel in whole.kernels if kernel.name == name)
    return replace(whole, kernels=(kernel,), diagnosis=diagnose(kernel))


def log_of(planted):
    return "\n".join(event.text for event in planted.store.events(planted.id))
