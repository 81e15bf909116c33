"""A workbench in a process of its own, Chromium to look at it with, and made-up runs to fill it."""

import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
from playwright.sync_api import expect, sync_playwright
from samples import GPU, Planted, target, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation, Interval, Plan, Result, Verdict
from kernelgrove.profiling.nsight.diagnosis import diagnose
from kernelgrove.profiling.nsight.samples import sample_profile
from kernelgrove.search.playbook.library import with_kernels
from kernelgrove.search.profiles import PROFILE
from kernelgrove.search.winners import winners
from kernelgrove.storage.encoding import encode

PAGES = ("", "overview", "tree", "candidate", "review", "export")
_QUIET = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    "--no-first-run",
)
_SOURCE = """from .kernels.rms_norm import rms_norm

WARPS = {number}


def forward(self, x):
    return rms_norm(x, self.weight, warps=WARPS)
"""


@dataclass(frozen=True)
class Served:
    address: str
    token: str
    pid: int


@contextmanager
def serving(home, **variables):
    command = [sys.executable, "-P", "-c", "from kernelgrove.app.cli import main; main()", "--port", "0"]
    own = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    environment = own | {"KERNELGROVE_HOME": str(home)} | variables
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            address, token = process.stdout.readline().split()[-1].split("/?token=")
            yield Served(address, token, process.pid)
        finally:
            process.kill()


@contextmanager
def chromium():
    """The one in KERNELGROVE_CHROMIUM or on PATH, or else Playwright's own."""
    program = os.environ.get("KERNELGROVE_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    with sync_playwright() as playwright:
        if not (program or os.environ.get("CI") or os.path.exists(playwright.chromium.executable_path)):  # noqa: PTH110
            pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
        with playwright.chromium.launch(executable_path=program, args=_QUIET) as browser:
            yield browser


def visit(tab, served, path=""):
    tab.goto(f"{served.address}/{path}{'&' if '?' in path else '?'}token={served.token}")
    drawn(tab)


def go_to(tab, page):
    tab.get_by_role("link", name=page.title() or "Start").click()
    expect(tab.locator(f".st-key-page-{page.title() or 'Start'}")).to_be_visible()
    drawn(tab)


def click(tab, name):
    tab.get_by_role("button", name=name).click()


def drawn(tab):
    expect(tab.locator(".heading, .empty").first).to_be_visible(timeout=60_000)
    expect(tab.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning", timeout=60_000)
    expect(tab.get_by_test_id("stSkeleton")).to_have_count(0, timeout=60_000)
    expect(tab.get_by_test_id("stException")).to_have_count(0)


def made_up(store, candidates, **settings):
    """Its figures are drawn at random, and all of its candidates are in one target's tree."""
    chance = random.Random(0)
    run = Planted(store, target("block"), target("head", share=0.2), device=GPU, **settings)
    store.set_trace(run.id, replace(run.trace, module_ms={"": 20, "block": 10, "block.norm": 3, "head": 4}))
    kernels, profile = with_kernels(_SOURCE).kernels, sample_profile()
    grown = [(run.root, 1.0)]
    for number in range(candidates):
        parent, speed = max(chance.choices(grown, k=2), key=lambda pair: pair[1])
        speed *= chance.uniform(0.75, 1.3)
        outcome = chance.choice(["timed"] * 7 + ["wrong", "error", "untimed"])
        failure = Evaluation(outcome, "NameError: name 'w' is not defined (block.py, line 7: `return`)")
        evaluation = timed(speed) if outcome == "timed" else failure
        code = Candidate(_SOURCE.format(number=number), kernels)
        words = {"title": f"Made-up edit {number}", "reason": "For a test.", "prompt": "Asked.", "reply": "Answered."}
        node = run.add(parent, code, evaluation, "claude", reward=speed / (speed + 4), cost=0.01, **words)
        grown += [(node, speed)] * (outcome == "timed")
    for winner in winners(store, run.id):
        for node, kernel in zip((winner.id, winner.parent), profile.kernels[1:], strict=False):
            store.attach(node, PROFILE, encode(replace(profile, kernels=(kernel,), diagnosis=diagnose(kernel))))
    return run


def finish(run):
    plan = Plan(tuple(node.id for node in winners(run.store, run.id)))
    timings = (timed(speed).timing for speed in (1, 1.5, 3))
    run.store.set_result(run.id, Result(plan, "default", *timings, Interval(2, 1.9, 2.1), Verdict(True, "Right."), 1))
    run.store.set_status(run.id, "done")
    return run
