import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from verdict_targets import CPU, SUPPORT

from kernelgrove.core.errors import BadInput, Outage
from kernelgrove.core.types import Interval, Snapshot
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.workers import WorkerFailed, Workers
from kernelgrove.profiling.workers.blame import describe


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with Workers(tmp_path_factory.mktemp("scratch")) as workers:
        workers.use(Snapshot("", (SUPPORT,)))
        yield workers


def marked(marker):
    return [p for p in psutil.process_iter(["cmdline"]) if marker in " ".join(p.info["cmdline"] or ())]


def eventually(condition):
    end = time.monotonic() + 60
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)
    return condition()


def failure(workers, job, *args, result=None, timeout=30):
    with pytest.raises(WorkerFailed) as caught:
        workers.run(job, result, *args, timeout=timeout)
    return caught.value


def test_results_come_back_as_the_type_asked_for(workers):
    found = workers.run("kernelgrove.core.types:Interval", Interval, 1, 0.5, float("inf"), timeout=30)
    assert found == Interval(1, 0.5, float("inf"))
    assert "malformed" in failure(workers, "os:getcwd", result=int).reason


def test_a_full_disk_is_no_verdict_on_the_job(workers):
    with pytest.raises(Outage, match="disk is full"):
        workers.run("pathlib:Path.write_text", None, Path("/dev/full"), "a result", timeout=30)


def test_each_job_has_a_fresh_process_that_prints_to_nobody(workers, capfd):
    assert len({workers.run("os:getpid", int, timeout=30) for _ in range(3)}) == 3
    workers.run("builtins:print", None, "chatter" * 100_000, timeout=30)
    assert capfd.readouterr() == ("", "")


def test_an_open_worker_keeps_its_object_and_outlives_an_error(workers):
    with workers.open() as worker:
        worker.hold("verdict_jobs:Tally", 1, timeout=30)
        with pytest.raises(WorkerFailed, match="TypeError"):
            worker.call("add", int, "two", timeout=30)
        assert [worker.call("add", int, 2, timeout=30) for _ in range(2)] == [3, 5]


def test_bad_input_is_raised_again_unless_untrusted_code_claims_it(workers):
    with pytest.raises(BadInput, match="No such thing"):
        workers.run("verdict_jobs:refuse", None, timeout=30)
    with workers.open(limited=True) as worker, pytest.raises(WorkerFailed):
        worker.call("verdict_jobs:refuse", None, timeout=30)


def test_an_error_names_its_line_and_holds_no_values(workers):
    reason = failure(workers, "verdict_jobs:fail").reason
    assert reason.startswith("ValueError: odd weights <values> and [<values>] (verdict_jobs.py, line ")


def test_a_crash_and_a_hang_each_cost_one_worker(workers):
    crash, hang = failure(workers, "verdict_jobs:crash"), failure(workers, "time:sleep", 600, timeout=0.2)
    assert (crash.outcome, hang.outcome) == ("crashed", "timeout")
    assert "verdict_jobs.py, line" in crash.reason
    assert workers.run("operator:add", int, 1, 2, timeout=30) == 3


def test_another_thread_can_end_a_call(workers, tmp_path):
    worker = workers.open()
    with ThreadPoolExecutor() as pool:
        call = pool.submit(worker.call, "verdict_jobs:announce_and_sleep", None, tmp_path / "on", 600, timeout=600)
        assert eventually((tmp_path / "on").exists)
        worker.close()
        assert isinstance(call.exception(timeout=30), WorkerFailed)


def test_a_daemon_ends_with_the_worker_that_started_it(workers):
    marker = uuid.uuid4().hex
    with workers.open() as worker:
        worker.call("verdict_jobs:start_daemon", None, marker, timeout=30)
        assert marked(marker)
        assert worker.children()
    assert not marked(marker)


def test_a_link_is_not_taken_for_a_result(workers, tmp_path):
    (tmp_path / "answer").write_text("expected values")
    with workers.open() as worker:
        (worker.folder / "result").symlink_to(tmp_path / "answer")
        with pytest.raises(WorkerFailed, match="plain file"):
            worker.take("result", workers.scratch / "taken")


def test_a_cpu_timing_stops_other_workers_and_their_children_without_using_up_their_time(workers, tmp_path):
    ticks, started = tmp_path / "ticks", tmp_path / "started"
    with workers.open() as other, ThreadPoolExecutor() as pool:
        other.call("verdict_jobs:tick_in_child", None, ticks, timeout=30)
        with workers.exclusive(CPU):
            waiting = pool.submit(other.call, "verdict_jobs:announce_and_sleep", None, started, 0, timeout=1.5)
            assert workers.run("operator:add", int, 1, 2, timeout=30) == 3
            size = ticks.stat().st_size
            time.sleep(2)
            assert ticks.stat().st_size == size
            assert not started.exists()
        assert waiting.result() is None
        assert eventually(lambda: ticks.stat().st_size > size)


def test_the_device_lock_admits_one_holder():
    entered = threading.Event()

    def enter():
        with device_lock(CPU, shared=True):
            entered.set()

    with device_lock(CPU):
        threading.Thread(target=enter).start()
        assert not entered.wait(0.2)
    assert entered.wait(120)


def test_a_killed_run_leaves_no_process_and_no_lock_behind(tmp_path):
    marker = uuid.uuid4().hex
    script = f"""
import pathlib, sys, time
from kernelgrove.core.types import Device, Snapshot
from kernelgrove.profiling.workers import Workers
with Workers(pathlib.Path({str(tmp_path)!r})) as workers:
    workers.use(Snapshot("", ({SUPPORT!r},)))
    worker = workers.open()
    worker.call("verdict_jobs:start_daemon", None, {marker!r}, timeout=60)
    with workers.exclusive(Device("cpu", "", 1, 1)):
        print("torch" in sys.modules, flush=True)
        time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-P", "-c", script], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "False\n"
        family = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(family) >= 4
    assert eventually(lambda: all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family))
    with device_lock(CPU):
        assert not marked(marker)


def test_a_failed_capture_is_described_by_what_broke_it_without_cudas_stock_advice():
    def capture():
        try:
            raise RuntimeError(
                "CUDA error: not permitted\nSearch for `it' in the docs.\nCUDA kernel errors might be late."
            )
        finally:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    with pytest.raises(RuntimeError) as raised:
        capture()
    assert describe(raised.value).startswith("RuntimeError: CUDA error: not permitted (test_workers.py, line")


def test_a_library_that_starts_cuda_is_kept_out_of_the_fork_server(tmp_path, monkeypatch):
    spoil = "os.register_at_fork(after_in_child=lambda: setattr(torch.cuda, '_is_in_bad_fork', lambda: True))"
    (tmp_path / "eager_library.py").write_text(f"import os, torch\n{spoil}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with Workers(tmp_path / "scratch") as own:
        own.use(Snapshot("", libraries=("eager_library",)))
        assert own.run("torch.cuda:_is_in_bad_fork", bool, timeout=60) is False
