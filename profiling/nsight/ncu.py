"""Runs Nsight Compute on one call of a target."""

import json
import re
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.export.package import module_name, render_package, write_package
from kernelgrove.core.types import Device, Evaluation, Snapshot, Target, Trace
from kernelgrove.profiling import sandbox
from kernelgrove.profiling.evaluation.source import PACKAGE, Source
from kernelgrove.profiling.nsight.diagnosis import from_nsight
from kernelgrove.profiling.nsight.profile import Profile
from kernelgrove.profiling.toolkit import find_program
from kernelgrove.profiling.workers import Workers

_SECONDS, _BRIEF_SECONDS, _MOST_KERNELS = 600, 30, 32
READY = "The call is warm."
_BRIEF = ("SpeedOfLight", "Occupancy", "LaunchStats", "WarpStateStats")
# Not `--set full`: its PM sampling needs more of the driver than counters do, and we read none of it.
_FULL = (
    *_BRIEF, "ComputeWorkloadAnalysis", "InstructionStats", "SourceCounters", "SpeedOfLight_RooflineChart",
    *(f"MemoryWorkloadAnalysis{part}" for part in ("", "_Chart", "_Tables")),
    *(f"SpeedOfLight_Hierarchical{kind}RooflineChart" for kind in ("Half", "Single", "Tensor")),
)  # fmt: skip
# The compilers that Triton starts are left alone, as in `sanitizer`.
_COLLECT = ("--clock-control", "none", "--profile-from-start", "off", "--target-processes", "application-only")
_NO_PROFILER = "Failed to initialize the profiler"  # As under gVisor.
_NO_PERMISSION = (
    "The driver keeps its counters from this user (ERR_NVGPUCTRPERM). To allow them, load the nvidia module with "
    "NVreg_RestrictProfilingToAdminUsers=0, or give the container the SYS_ADMIN capability."
)


class Forbidden(KernelgroveError):
    """No other profile will work either."""


def obstacle(device: Device) -> str:
    """Why nothing on this device can be profiled, if that is known without trying."""
    if not device.is_gpu:
        return "Nsight Compute profiles GPU kernels, and this run is on a CPU."
    return "" if find_program("ncu") else "Nsight Compute's ncu is not on PATH. It comes with the CUDA toolkit."


def profile(
    workers: Workers,
    trace: Trace,
    target: Target,
    candidate: Candidate | None,
    evaluation: Evaluation | None,
    *,
    confined: bool,
    full: bool = True,
) -> Profile:
    """Of the target's own code if there is no candidate. A `full` one holds the device for seconds a kernel."""
    if reason := obstacle(trace.device):
        raise Forbidden(reason)
    # ncu talks to its target through a socket, which the workers' system call filter forbids. A network namespace
    # of their own lets the two talk to each other and to nobody else.
    if confined and sandbox.confinement().level not in ("full", "bubblewrap"):
        raise KernelgroveError("Code from outside the playbook is profiled only inside bubblewrap, which is missing.")
    with workers.open(limited=True) as worker:
        source = Source(target.recording, trace.device.name)
        if candidate:
            write_package(render_package([(target, candidate)]), worker.folder / PACKAGE)
            source = replace(source, package=str(worker.folder), module=module_name(target))
        worker.hold(f"{__name__}:Collector", source, trace.snapshot, worker.folder, confined, full, timeout=_SECONDS)
        with workers.exclusive(trace.device):
            worker.call("count", None, timeout=_SECONDS if full else _BRIEF_SECONDS)  # The search waits meanwhile.
        said, *pages = worker.call("pages", tuple[str, str, str], timeout=_SECONDS)
    if found := from_nsight(pages[0], pages[1], evaluation):
        cut = len(found.kernels) == _MOST_KERNELS
        return replace(
            found, note=f"Only the call's first {_MOST_KERNELS} kernels were profiled." * cut, brief=not full
        )
    if "ERR_NVGPUCTRPERM" in said:
        raise Forbidden(_NO_PERMISSION)
    kind = Forbidden if _NO_PROFILER in said else KernelgroveError
    raise kind(f"Nsight Compute gave no counters. {said}".strip())


class Collector:
    """In a worker. Its program starts and warms up first, so that only the counting has to hold the device."""

    def __init__(self, source: Source, snapshot: Snapshot, folder: Path, confined: bool, full: bool) -> None:
        self._program, self._folder, self._confined = str(find_program("ncu")), folder, confined
        self._report = str(folder / "report.ncu-rep")
        # The launcher in a toolkit's `bin` looks for the program itself under /opt/nvidia.
        real = Path(self._program).resolve()
        self._reads = [self._program, str(real.parent if (real.parent / "sections").is_dir() else real), "/opt/nvidia"]
        self._reads += [source.recording, *snapshot.code]
        replay = [sys.executable, "-P", "-m", "kernelgrove.profiling.nsight.replay", json.dumps(asdict(source))]
        wanted = [word for name in (_FULL if full else _BRIEF) for word in ("--section", name)]
        self._process = self._start(
            *wanted, *_COLLECT, "--launch-count", str(_MOST_KERNELS), "--export", self._report, *replay,
            *snapshot.search_path,
        )  # fmt: skip
        self._output = "".join(takewhile(lambda line: READY not in line, self._process.stdout or ()))

    def count(self) -> None:
        self._output += self._process.communicate("\n")[0]

    def pages(self) -> tuple[str, str, str]:
        """What ncu complained of, its raw page and its source page."""
        said = " ".join(re.findall(r"^==(?:ERROR|WARNING)== (?!Note:)(.{1,300})", self._output, re.MULTILINE)[:3])
        if not Path(self._report).exists():
            return said, "", ""
        page = partial(self._start, "--import", self._report, "--csv", "--print-units", "base", "--page")
        return said, page("raw").communicate()[0], page("source").communicate()[0]

    def _start(self, *arguments: str) -> subprocess.Popen[str]:
        command, folder = [self._program, *arguments], str(self._folder)
        return subprocess.Popen(
            sandbox.wrap(command, self._reads, folder) if self._confined else command,
            env=sandbox.environment(self._confined) | dict.fromkeys(("HOME", "TMPDIR"), folder),
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace",
        )  # fmt: skip
