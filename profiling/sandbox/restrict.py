"""What each confined worker does to itself before it runs a job. None of it can be undone."""

import os
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelgrove.profiling.sandbox import landlock, seccomp
from kernelgrove.profiling.sandbox.view import installed

IN_BUBBLEWRAP = "KERNELGROVE_IN_BUBBLEWRAP"
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522
_PLAIN_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")


def is_supported() -> bool:
    return landlock.version() >= landlock.TRUNCATION and seccomp.is_supported()


def devices() -> list[str]:
    """The GPU driver's device files; `dxg` is the one under WSL."""
    return [str(path) for pattern in ("nvidia*", "dxg") for path in Path("/dev").glob(pattern)]


def restrict(folder: str, reads: Sequence[str]) -> None:
    """Leaves this process `folder` to write in, and `reads` and the installed software to read."""
    if not is_supported():
        return
    is_wrapped = IN_BUBBLEWRAP in os.environ
    use = landlock.READ | landlock.WRITE_FILE | landlock.TRUNCATE
    rights = dict.fromkeys(filter(None, sys.path), landlock.LIST)  # An import lists a folder to find its file.
    rights |= dict.fromkeys((*installed(), *reads, "/proc"), landlock.READ)
    # CUDA writes its threads' names under /proc. All of the machine's own /proc would give root far too much.
    rights |= dict.fromkeys((*_PLAIN_DEVICES, *devices(), "/proc" if is_wrapped else "/proc/self/task"), use)
    landlock.checked("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    landlock.allow_only(rights | {folder: landlock.EVERYTHING})
    landlock.checked("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    seccomp.install(has_own_network=is_wrapped)
