"""A stand-in for ncu runs the real replay on the CPU, and prints recorded counters. No real ncu runs here."""

import os
import sys
import threading
from dataclasses import replace

import pytest
import torch
from playbook import traced
from samples import Planted, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Device, Settings, Trace
from kernelgrove.profiling.nsight import ncu
from kernelgrove.profiling.nsight.samples import SAMPLES
from kernelgrove.profiling.sandbox import confinement
from kernelgrove.profiling.toolkit import find_program
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.profiles import Profiler, profile_now, profile_of, why_no_counters
from kernelgrove.search.stations.choose import open_pool
from kernelgrove.storage.store import Store

WORKLOAD = """import torch
class Total(torch.nn.Module):
    def forward(self, x):
        return (x * 2).sum(0)
get_model = Total
def get_inputs():
    return [torch.randn(64, 64)]
"""
STAND_IN = """#!{python}
import pathlib, subprocess, sys
if "--import" in sys.argv:
    page = "five_kernels.raw.csv" if "raw" in sys.argv else "uncoalesced.source.csv"
    print(pathlib.Path({samples!r}, page).read_text())
elif {complaint!r}:
    print("==ERROR==", {complaint!r})
elif subprocess.call(sys.argv[(at := sys.argv.index("--export")) + 2 :]) == 0:
    pathlib.Path(sys.argv[at + 1]).touch()
"""
RIGHT = "def forward(self, x):\n    return 2 * x.sum(0)\n"


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    (file := tmp_path_factory.mktemp("workload") / "profiled_total.py").write_text(WORKLOAD)
    return file


@pytest.fixture(scope="module")
def trace(workload):
    return traced(workload, workload.parent, device="cpu")


@pytest.fixture
def run(trace):
    run = Planted(Store(), *trace.targets)
    run.store.set_trace(run.id, trace)
    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(complaint=""):
        (program := tmp_path / "ncu").write_text(
            STAND_IN.format(python=sys.executable, samples=str(SAMPLES), complaint=complaint)
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(ncu, "obstacle", lambda device: "")

    return install


def test_a_requested_profile_reaches_the_store_from_the_background(run, trace, install):
    install()
    node, done = run.add(run.root, Candidate(RIGHT), timed(2)), threading.Event()
    with open_pool(run.store, run.run) as pool, Profiler(run.store, run.run, trace, pool) as profiler:
        profiler.request(node, trusted=True, then=lambda _: done.set())
        assert done.wait(200), run.store.events(run.id)
    profile = profile_of(run.store, node)
    assert (profile.origin, profile.diagnosis.bottleneck, len(profile.kernels[3].hottest)) == ("nsight", "spills", 8)
    assert profile.brief


def test_a_models_code_is_profiled_out_of_sight_of_the_users_files_or_not_at_all(run, trace, install, tmp_path):
    install()
    (private := tmp_path / "private.txt").write_text("mine")
    node = run.add(run.root, Candidate(f"open({str(private)!r})\n{RIGHT}"), timed(2), "claude")
    reason = "FileNotFoundError" if confinement().level in ("full", "bubblewrap") else "bubblewrap|can be profiled"
    with pytest.raises(KernelgroveError, match=reason):
        profile_now(run.store, node)


@pytest.mark.parametrize(
    ("complaint", "said"),
    [
        ("ERR_NVGPUCTRPERM - The user does not have permission", "NVreg_RestrictProfilingToAdminUsers"),
        ("Failed to initialize the profiler: LibraryNotLoaded", "LibraryNotLoaded"),
    ],
)
def test_counters_that_can_never_be_read_end_profiling_and_say_why(run, trace, install, complaint, said):
    install(complaint)
    with pytest.raises(ncu.Forbidden):
        profile_now(run.store, run.root)
    assert said in why_no_counters(run.store, run.root, trace)


def test_an_edit_that_has_not_been_evaluated_is_not_run_by_profiling_it(run):
    with pytest.raises(BadInput):
        profile_now(run.store, run.add(run.root, Candidate(RIGHT)))


def test_a_machine_without_ncu_says_so(run, trace, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "not on PATH" in why_no_counters(run.store, run.root, replace(trace, device=Device("cuda:0", "", 1, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("full", [False, True])
def test_the_real_ncu_counts_the_kernels_of_a_call(full, workload, tmp_path):
    if not find_program("ncu"):
        pytest.skip("needs Nsight Compute")
    job = "kernelgrove.profiling.trace:trace"
    with Workers(tmp_path) as workers:
        trace = workers.run(job, Trace, Settings(str(workload), device="cuda"), tmp_path, timeout=300)
        profile = ncu.profile(workers, trace, trace.targets[0], Candidate(RIGHT), None, confined=True, full=full)
    assert profile.card == torch.cuda.get_device_name() and all(kernel.ms for kernel in profile.kernels)
