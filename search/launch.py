"""Checks what a user asks for, and starts runs in processes of their own."""

import math
import os
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

from kernelgrove.core import names
from kernelgrove.core.errors import BadInput
from kernelgrove.core.types import Run, Settings
from kernelgrove.search.own_kernel import read_start
from kernelgrove.search.proposers.choose import proposer_names
from kernelgrove.storage.liveness import ACTIVE
from kernelgrove.storage.store import Store


def checked(settings: Settings) -> Settings:
    """The settings as a run stores them. Raises BadInput."""
    if not 0 < settings.minutes < math.inf:
        raise BadInput("The time limit must be a positive number of minutes.")
    if settings.iterations is not None and settings.iterations < 1:
        raise BadInput("The number of iterations must be at least 1.")
    if not 0 <= settings.max_cost < math.inf:
        raise BadInput("The spending cap must be zero or more US dollars.")
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        raise BadInput(f"There is no device {settings.device!r}. Choose auto, cpu, cuda or cuda:N.")
    if "claude" not in proposer_names(settings) and settings.workload.startswith(names.DESCRIBED):
        raise BadInput("A description needs Claude to write its reference. Set ANTHROPIC_API_KEY.")
    if settings.start:
        read_start(start_file := Path(settings.start).expanduser().absolute())
        settings = replace(settings, start=str(start_file))
    return replace(settings, workload=names.resolve(settings.workload))


def start(store: Store, settings: Settings) -> Run:
    """The run goes on if this process ends."""
    return _spawn(store, store.create_run(checked(settings)).id)


def resume(store: Store, run_id: str) -> Run:
    """A run that is done evaluates any new edits, and is finished again."""
    run = store.run(run_id)
    if run.status in ACTIVE:
        raise BadInput(f"Run {run.id} is still going.")
    store.set_status(run.id, "starting")
    return _spawn(store, run.id)


def _spawn(store: Store, run_id: str) -> Run:
    with (store.run_folder(run_id) / "output.log").open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kernelgrove.search.run", run_id],
            env=os.environ | {"KERNELGROVE_HOME": str(store.home)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    threading.Thread(target=process.wait, daemon=True).start()  # Until it is reaped, a dead run looks alive.
    return store.run(run_id)
