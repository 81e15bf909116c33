"""Which confinement this machine allows, and the command that starts a fork server inside it."""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from kernelgrove.profiling.sandbox import landlock
from kernelgrove.profiling.sandbox.restrict import IN_BUBBLEWRAP, devices, is_supported
from kernelgrove.profiling.sandbox.view import environment, installed


@dataclass(frozen=True)
class Confinement:
    level: Literal["full", "landlock", "bubblewrap", "none"]
    detail: str
    """What is in force, what is not, and how to get more."""

    @property
    def available(self) -> bool:
        """Whether confined code is kept from the network, the credentials and the user's files."""
        return self.level != "none"


@cache
def confinement() -> Confinement:
    """Found by trying, since containers and distributions forbid these features in many ways."""
    trouble = _bubblewrap_trouble()
    if not trouble and is_supported():
        return Confinement("full", "bubblewrap, Landlock and seccomp: no network, no credentials, none of your files.")
    if not trouble:
        lacking = "Candidates can reach each other's scratch folders: that needs Landlock (Linux 6.2 or newer)."
        return Confinement("bubblewrap", f"bubblewrap: no network, no credentials, none of your files. {lacking}")
    if is_supported():
        signals = "" if landlock.version() >= landlock.SCOPES else ", and can signal your processes"
        lacking = f"Candidates can see the names of files and processes{signals}, because {trouble}."
        return Confinement("landlock", f"Landlock and seccomp: no network, no credentials, no file contents. {lacking}")
    return Confinement("none", f"Candidates are not confined: {trouble}, and Landlock needs Linux 6.2 or newer.")


def wrap(command: Sequence[str], reads: Sequence[str], writes: str) -> list[str]:
    """The command inside bubblewrap, where that works."""
    if confinement().level not in ("full", "bubblewrap"):
        return list(command)
    return [*_bubblewrap(reads), "--bind", writes, writes, "--", *command]


def _bubblewrap(reads: Sequence[str]) -> list[str]:
    # No --die-with-parent, which follows the starting thread. The server ends when its socket closes.
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--as-pid-1", "--cap-drop", "ALL"]
    command += ["--proc", "/proc", "--dev", "/dev", "--chdir", "/", "--setenv", IN_BUBBLEWRAP, "1"]
    for device in devices():
        command += ["--dev-bind", device, device]
    bound: list[Path] = []
    for path in sorted({Path(path) for path in (*installed(), *reads)}):
        if not any(path.is_relative_to(outer) for outer in bound):
            bound.append(path)
            command += ["--ro-bind-try", str(path), str(path)]
    return command


def _bubblewrap_trouble() -> str:
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed"
    command = [*_bubblewrap(()), "--", sys.executable, "-P", "-c", "import kernelgrove.core.errors"]
    tried = subprocess.run(command, env=environment(confined=True), capture_output=True, text=True, check=False)
    return f"bubblewrap does not work here ({tried.stderr.strip()[-200:]})" if tried.returncode else ""
