"""Runs Nsight Compute on one call of a target."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.export.package import module_name, render_package, write_package
from kernelgrove.core.types import Device, Evaluation, Snapshot, Target, Trace
from kernelgrove.profiling import sandbox
from kernelgrove.profiling.evaluation.source import PACKAGE, Source
from kernelgrove.profiling.nsight.diagnosis import from_nsight
from kernelgrove.profiling.nsight.profile import Profile
from kernelgrove.profiling.workers import Workers

_SECONDS, _MOST_KERNELS = 600, 32
_COLLECT = ("--set", "full", "--clock-control", "none", "--profile-from-start", "off")
_NO_PERMISSION = (
    "The driver keeps its counters from this user (ERR_NVGPUCTRPERM). To allow them, load the nvidia module with "
    "NVreg_RestrictProfilingToAdminUsers=0, or give the container the SYS_ADMIN capability."
)


class Forbidden(KernelgroveError):
    """No other profile will work either."""


def find_ncu() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which("ncu") or shutil.which("ncu", path=toolkit)


def obstacle(device: Device) -> str:
    """Why nothing on this device can be profiled, if that is known without trying."""
    if not device.is_gpu:
        return "Nsight Compute profiles GPU kernels, and this run is on a CPU."
    return "" if find_ncu() else "Nsight Compute's ncu is not on PATH. It comes with the CUDA toolkit."


def profile(
    workers: Workers,
    trace: Trace,
    target: Target,
    candidate: Candidate | None,
    evaluation: Evaluation | None,
    *,
    confined: bool,
) -> Profile:
    """Of the target's own code if there is no candidate. Holds the device meanwhile."""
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
        with workers.exclusive(trace.device):
            job, arguments = f"{__name__}:collect", (source, trace.snapshot, worker.folder, confined)
            said, *pages = worker.call(job, tuple[str, str, str], *arguments, timeout=_SECONDS)
    if found := from_nsight(pages[0], pages[1], evaluation):
        cut = len(found.kernels) == _MOST_KERNELS
        return replace(found, note=f"Only the call's first {_MOST_KERNELS} kernels were profiled." * cut)
    if "ERR_NVGPUCTRPERM" in said:
        raise Forbidden(_NO_PERMISSION)
    raise KernelgroveError(f"Nsight Compute gave no counters. {said}".strip())


def collect(source: Source, snapshot: Snapshot, folder: Path, confined: bool) -> tuple[str, str, str]:
    """A job: what ncu complained of, its raw page and its source page."""
    program, report = str(find_ncu()), str(folder / "report.ncu-rep")
    environment = sandbox.environment(confined) | dict.fromkeys(("HOME", "TMPDIR"), str(folder))
    # The launcher in a toolkit's `bin` looks for the program itself under /opt/nvidia.
    real = Path(program).resolve()
    reads = [program, str(real.parent if (real.parent / "sections").is_dir() else real), "/opt/nvidia"]
    reads += [source.recording, *snapshot.code]

    def ncu(*arguments: str) -> str:
        command = sandbox.wrap([program, *arguments], reads, str(folder)) if confined else [program, *arguments]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        return done.stdout.decode(errors="replace")

    replay = [sys.executable, "-P", "-m", "kernelgrove.profiling.nsight.replay", json.dumps(asdict(source))]
    output = ncu(*_COLLECT, "--launch-count", str(_MOST_KERNELS), "--export", report, *replay, *snapshot.search_path)
    said = " ".join(re.findall(r"^==(?:ERROR|WARNING)== (?!Note:)(.{1,300})", output, re.MULTILINE)[:3])
    if not Path(report).exists():
        return said, "", ""
    page = partial(ncu, "--import", report, "--csv", "--print-units", "base", "--page")
    return said, page("raw"), page("source")
