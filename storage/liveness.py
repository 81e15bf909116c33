"""Whether the process that works on a run is still there."""

import json
import os
import socket
import time

import psutil

from kernelgrove.storage.tables import RunRow

ACTIVE = ("starting", "tracing", "searching", "paused", "finishing")
SILENCE_SECONDS = 60
"""How long a run may go without a heartbeat where its process cannot be looked up."""


def this_process() -> str:
    return json.dumps([socket.gethostname(), os.getpid(), _started(psutil.Process())])


def is_alive(run: RunRow) -> bool:
    if run.status not in ACTIVE:
        return False
    host, pid, started = json.loads(run.owner) if run.owner else (None, 0, 0)
    if host != socket.gethostname():  # Not started yet, or in a container that shares this folder.
        return time.time() - run.heartbeat < SILENCE_SECONDS
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(_started(process) - started) < 2
    except psutil.Error:
        return False


def _started(process: psutil.Process) -> float:
    """Tells a process from a later one with its id. Counted from boot, since the clock may be set meanwhile."""
    return process.create_time() - psutil.boot_time()
