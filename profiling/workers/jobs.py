"""Inside a worker: takes on its limits, then runs the jobs that arrive."""

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import resource
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from pydantic_core import to_json

from kernelgrove.core.errors import BadInput
from kernelgrove.profiling.clock import steady_heap
from kernelgrove.profiling.sandbox.restrict import restrict
from kernelgrove.profiling.workers.blame import describe
from kernelgrove.profiling.workers.protocol import Limits, Reply, Spawn

_CACHES = ("HOME", "TMPDIR", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def serve_jobs(channel: socket.socket, spawn: Spawn, threads: int) -> None:
    faulthandler.enable(all_threads=False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    steady_heap()
    sys.path[:0] = spawn.search_path
    if spawn.limits:
        _limit(spawn.limits, spawn.folder)
    if spawn.confined:
        restrict(spawn.folder, spawn.reads)
    torch.set_num_threads(threads)  # Only now: confinement binds the calling thread and those that it starts later.
    held, pid, requests = None, os.getpid(), channel.makefile("rb")
    while request := requests.read(int.from_bytes(requests.read(8))):
        try:
            job, hold, args = pickle.loads(request)
            value: Any = (pkgutil.resolve_name(job) if ":" in job else getattr(held, job))(*args)
            if hold:
                held, value = value, None
            reply = to_json(Reply("value", value))
        except BadInput as error:
            reply = to_json(Reply("bad input", str(error).encode(errors="replace").decode()))
        except BaseException as error:
            reply = to_json(Reply("error", describe(error)))
        if os.getpid() != pid:  # The job forked, and this copy must not answer too.
            return
        channel.sendall(reply + b"\n")


def _limit(limits: Limits, folder: str) -> None:
    # Not RLIMIT_AS: CUDA reserves terabytes of addresses that it never fills.
    for kind, most in ((resource.RLIMIT_DATA, limits.memory_bytes), (resource.RLIMIT_FSIZE, limits.disk_bytes)):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard),) * 2)
    with contextlib.suppress(OSError):  # If a container runs out of memory first, this is the process to end.
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.chdir(folder)
    os.environ.update(dict.fromkeys(_CACHES, folder))
    tempfile.tempdir = folder
