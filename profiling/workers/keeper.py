"""A worker's parent process. It runs none of the worker's code, so it can always watch, pause and end it."""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import psutil

from kernelgrove.profiling.workers.protocol import CONTINUE, PACKET_BYTES, STOP, Limits, Report, Spawn

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_TAIL_BYTES = 8000
_WATCH_SECONDS = 0.25


def keep(control: socket.socket, channel: socket.socket, spawn: Spawn, work: Callable[[], None]) -> None:
    """Forks `work`. Ends it and all that it started when it exits, breaks a limit, or the run closes `control`."""
    os.setpgid(0, 0)  # Killing the server must leave us to clean up.
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Daemons that the worker starts stay our descendants.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    output, printed = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setpgid(0, 0)
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            control.close()
            os.dup2(printed, 1)
            os.dup2(printed, 2)
            os.close(printed)
            os.close(output)
            channel.set_inheritable(False)
            work()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    channel.close()
    keeper = _Keeper(pid, control, output, spawn)
    try:
        os.setpgid(pid, pid)
        broke = keeper.watch()
    finally:
        status = _end_all(pid)
    while select.select([output], [], [], 0)[0]:
        keeper.drain()
    keeper.send(Report(status=status, broke=broke, output=keeper.tail.decode(errors="replace")))


class _Keeper:
    def __init__(self, pid: int, control: socket.socket, output: int, spawn: Spawn) -> None:
        self.pid, self.control, self.output, self.spawn = pid, control, output, spawn
        self.tail, self.printed, self.stopped = b"", 0, False

    def watch(self) -> str:
        """Returns the limit that the worker broke, or nothing if it ended or is no longer wanted."""
        woken, wake = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        limits, due = self.spawn.limits, time.monotonic() + _WATCH_SECONDS
        self.send(Report())
        while not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            sources = [self.control.fileno(), self.output, woken]
            ready, _, _ = select.select(sources, [], [], _WATCH_SECONDS if limits else None)
            if woken in ready:
                os.read(woken, 4096)
            if self.output in ready:
                self.drain()
            if self.control.fileno() in ready:
                if not (order := self.control.recv(PACKET_BYTES)):
                    break
                self.send(self.obey(order))
            if limits and self.printed > limits.output_bytes:
                return f"printed more than {limits.output_bytes >> 20} MiB"
            if limits and not self.stopped and time.monotonic() > due:
                if broke := _broken(limits, Path(self.spawn.folder)):
                    return broke
                due = time.monotonic() + _WATCH_SECONDS
        return ""

    def obey(self, order: bytes) -> Report:
        if order not in (STOP, CONTINUE):
            return Report(children=sum(process.pid != self.pid for process in _living()))
        self.stopped = order == STOP
        _signal(self.pid, signal.SIGSTOP if self.stopped else signal.SIGCONT)
        return Report()

    def drain(self) -> None:
        chunk = os.read(self.output, 1 << 16)
        self.tail, self.printed = (self.tail + chunk)[-_TAIL_BYTES:], self.printed + len(chunk)

    def send(self, report: Report) -> None:
        self.control.send(json.dumps(asdict(report)).encode())


def _broken(limits: Limits, folder: Path) -> str:
    processes, memory, disk = _living(), 0, 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory += process.memory_info().rss
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                disk += Path(parent, name).lstat().st_blocks * 512
    if len(processes) > limits.processes:
        return f"started more than {limits.processes} processes"
    if memory > limits.memory_bytes:
        return f"used more than {limits.memory_bytes >> 20} MiB of memory"
    if disk > limits.disk_bytes:
        return f"wrote more than {limits.disk_bytes >> 20} MiB"
    return ""


def _living() -> list[psutil.Process]:
    living = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def _end_all(pid: int) -> int:
    """Kills and reaps every descendant, and returns the worker's exit status."""
    _signal(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
    return status


def _signal(pid: int, number: int) -> None:
    """To the worker's process group, and to the worker, which may have left it."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, number)
    os.kill(pid, number)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
