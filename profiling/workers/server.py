"""The fork server: imports torch once, then forks on order. It never runs an operator or starts CUDA."""

import contextlib
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
import zlib

import torch

from kernelgrove.profiling.workers.jobs import serve_jobs
from kernelgrove.profiling.workers.keeper import keep
from kernelgrove.profiling.workers.protocol import PACKET_BYTES, Spawn


def serve(orders: socket.socket, unsafe: list[str]) -> None:
    """`unsafe` are libraries whose import starts CUDA, after which no fork could use it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # An import may run an operator, and a fork hangs once OpenMP has started threads.
    tried = set(unsafe)
    while message := orders.recv(PACKET_BYTES, socket.MSG_PEEK):  # The order stays queued if this process restarts.
        spawn: Spawn = pickle.loads(zlib.decompress(message))
        _preload([name for name in spawn.libraries if name not in tried])
        tried.update(spawn.libraries)
        _, descriptors, _, _ = socket.recv_fds(orders, PACKET_BYTES, 2)
        if os.fork() == 0:
            try:
                orders.close()
                control, channel = (socket.socket(fileno=descriptor) for descriptor in descriptors)
                keep(control, channel, spawn, lambda: serve_jobs(channel, spawn, threads))  # noqa: B023
            except ConnectionError:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


def _preload(names: list[str]) -> None:
    previous = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or a subprocess's exit status would be lost.
    for at, name in enumerate(names):
        with contextlib.suppress(Exception):  # The job that needs it meets the same error, and reports it.
            importlib.import_module(name)
        if _has_started_cuda():  # Each worker will import it for itself, and the rest of its package.
            package = name.partition(".")[0]
            os.execv(sys.executable, [*sys.orig_argv, *(n for n in names[at:] if n.partition(".")[0] == package)])
    signal.signal(signal.SIGCHLD, previous)
    gc.freeze()  # Or each fork's first collection would copy every page.


def _has_started_cuda() -> bool:
    """As `fla` does. Where NVML fails, `is_available` does too, and only a fork can tell."""
    if (pid := os.fork()) == 0:
        os._exit(torch.cuda._is_in_bad_fork())
    return bool(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    descriptor, *unsafe = sys.argv[1:]
    del sys.argv[1:]
    serve(socket.socket(fileno=int(descriptor)), unsafe)
    os._exit(0)
