"""Stock baselines and finishing, in real workers."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import finishing
import pytest
import samples
import torch
from finishing import RIGHT, SLOW, WRONG, Approving, Ending

from kernelgrove.core import recording
from kernelgrove.core.recording import Call
from kernelgrove.core.types import Finish, Measurement, Plan, Snapshot
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.model import field as field_module
from kernelgrove.profiling.model.check import ModelCheck
from kernelgrove.profiling.model.field import Entrant, Field
from kernelgrove.profiling.sandbox import confinement
from kernelgrove.profiling.workers import Worker, WorkerFailed, Workers
from kernelgrove.search import finish as finish_module
from kernelgrove.search import finishes
from kernelgrove.search import trials as trials_module
from kernelgrove.search.finish import patched_module_ms
from kernelgrove.search.trials import Trials
from kernelgrove.storage.store import Store


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finishing")
    trace = finishing.traced(folder)
    with Workers(folder / "scratch") as workers:
        workers.use(trace.snapshot)
        yield trace, workers


@pytest.fixture
def ending(shared, monkeypatch):
    monkeypatch.setattr(finish_module, "_HEADLINE_SECONDS", 0)
    monkeypatch.setattr(trials_module, "_DUEL_SECONDS", 0)
    monkeypatch.setattr(field_module, "_SPAN_MS", 1)
    monkeypatch.setattr(finishes, "_on_a_cpu", lambda *_: None)  # Compiling would take most of a minute.
    return Ending(Store(), *shared)


def test_the_plan_keeps_the_winners_that_are_right_and_help(ending):
    racy = RIGHT + "# racy\n"
    refused, wrong = ending.add("first", racy, 9), ending.add("first", WRONG, 8)
    right, slow = ending.add("first", RIGHT, 7), ending.add("second", SLOW, 2)
    result = ending.finish(evaluator := Approving(refuses=[racy]))

    assert result.plan == Plan((right,), Finish())
    assert (result.best_stock, result.served, result.fallen_back) == ("eager", 1, 0)
    assert result.verdict.accepted and "every replaced call on get_inputs() is right" in result.verdict.reason
    assert result.speedup.low <= result.speedup.value <= result.speedup.high
    assert all(thorough for _, _, thorough in evaluator.asked)
    assert ending.store.node(refused).evaluation.reason == "It races."
    assert "whole-model check. On get_inputs(), in call 1 of 0" in ending.store.node(wrong).evaluation.reason
    assert f"Left out node {slow}" in ending.log()
    assert set(patched_module_ms(ending.store, ending.run.id)) == {"", "0", "1", "1.linear"}
    assert set(result.measurements) == set(ending.store.measurements(ending.run.id))


def test_a_plan_that_is_slower_gives_way_to_stock(ending):
    ending.add("first", SLOW, 2)
    result = ending.finish()
    assert (result.plan, result.served) == (Plan(), 0)
    assert result.verdict.reason.startswith("Stock PyTorch is fastest, in its eager mode. The best plan ran at 0.")
    assert patched_module_ms(ending.store, ending.run.id) is None


def test_a_gain_that_noise_hid_is_not_reported_as_a_loss(ending):
    ending.store.set_evaluation(ending.add("first", RIGHT, 2), samples.timed(2, spread=0.6), 0.5)
    result = ending.finish()
    assert result.plan == Plan()
    assert result.verdict.reason.startswith(finish_module.TOO_NOISY)


def test_winners_that_crash_or_serve_no_call_never_ship(ending):
    crashing = ending.add("first", "import os\n\ndef forward(self, x):\n    os.abort()\n", 9)
    idle = ending.add("second", RIGHT + "\ndef serves(self, x):\n    return False\n", 9)
    assert (result := ending.finish()).plan == Plan() and "winners were left out" in result.verdict.reason
    assert "ended by a signal" in ending.store.node(crashing).evaluation.reason
    assert f"Left out node {idle}: it serves no call of second" in ending.log()


@pytest.mark.skipif(not confinement().available, reason="this machine cannot confine a process")
def test_untrusted_code_runs_confined_and_cannot_read_the_expected_outputs(ending):
    reference = ending.store.run_folder(ending.run.id) / "model" / "reference.pt"
    peeking = f"import contextlib\nwith contextlib.suppress(OSError):\n    open({str(reference)!r}, 'rb')\n    1 / 0\n"
    node = ending.add("first", peeking + RIGHT, 9, author="claude")
    assert ending.finish().plan.winners == (node,)
    assert reference.exists()


def test_a_clock_that_untrusted_code_has_slowed_is_caught(ending):
    slowed = "import time\nfrom kernelgrove.profiling import clock\nclock.perf_counter = lambda: time.time() / 100\n"
    node = ending.add("first", slowed + SLOW, 9, author="claude")
    with closing(ending.baselines()) as baselines, pytest.raises(WorkerFailed, match="for calls that took"):
        trials = Trials(ending.store, ending.run, ending.trace, baselines)
        trials.race([trials.trial([ending.store.node(node)]).entrant], 0)


def test_slow_messages_do_not_condemn_honest_untrusted_code(ending, monkeypatch):
    call = Worker.call

    def delayed(worker, job, *args, **options):
        time.sleep(0.05 if job == "sample" else 0)
        return call(worker, job, *args, **options)

    monkeypatch.setattr(Worker, "call", delayed)
    monkeypatch.setattr(field_module, "_SPAN_MS", 40)
    node = ending.add("first", RIGHT, 9, author="claude")
    with closing(ending.baselines()) as baselines:
        trials = Trials(ending.store, ending.run, ending.trace, baselines)
        assert trials.race([trials.trial([ending.store.node(node)]).entrant], 0).timing("kernels").wall_ms.value >= 10


def test_a_mode_past_its_limit_is_missing_and_a_resumed_run_measures_nothing_again(shared):
    ending = Ending(Store(), *shared, missing=())
    with closing(ending.baselines()) as baselines:
        baselines.entrants["default"].limit = 1
        first = baselines.wait()
    eager, graph, default, *_ = first
    assert eager.timing and eager.error < 1e-6 and eager.peak_bytes
    assert (graph.missing, default.missing) == ("CUDA graphs need a GPU.", "It ran past its limit of 1 s.")
    with closing(ending.baselines()) as resumed:
        assert resumed.wait() == first
        assert not any(entrant.worker for entrant in resumed.entrants.values())


def test_a_mode_that_closing_interrupts_is_not_recorded_as_missing(shared):
    ending = Ending(Store(), *shared, missing=())
    with closing(ending.baselines()) as baselines:
        work = baselines.start()
        while not baselines.entrants["default"].worker and not work.done():
            time.sleep(0.05)
    assert [measurement.name for measurement in ending.store.measurements(ending.run.id)] == ["eager", "graph"]
    assert not baselines.entrants["default"].is_alive


def test_on_a_roomy_card_finishing_begins_while_max_autotune_compiles(shared, monkeypatch):
    trace, workers = shared
    ending, tuned = Ending(Store(), replace(trace, device=samples.GPU), workers, missing=()), threading.Event()
    with closing(ending.baselines()) as baselines:

        def measure(entrant):
            tuned.wait(30 * (entrant.mode == "max-autotune"))
            baselines._keep(Measurement(entrant.mode, samples.timed(1).timing))

        monkeypatch.setattr(baselines, "_measure", measure)
        monkeypatch.setattr(baselines.field, "start", lambda _: setattr(baselines.field, "capacity", 8))
        baselines.wait_for_most()
        assert len(baselines.ranking) == 4
        tuned.set()
        assert len(baselines.wait()) == 5


def test_copies_that_do_not_fit_together_are_timed_one_after_another(shared):
    trace, workers = shared
    entrants = [Entrant("one"), Entrant("other")]
    with closing(Field(workers, trace, sandbox=True)) as field:
        field.capacity = 1
        rounds = field.race(entrants, 0)
        assert [entrant.is_alive for entrant in entrants] == [False, True]
    assert "one after another" in rounds.spoiled
    assert rounds.speedup("one", "other").value > 0


def test_an_input_that_cannot_be_shuffled_is_checked_as_it_is(shared, tmp_path):
    def by_column(model, row):
        return sum(table(index) for table, index in zip(model, row, strict=True))

    tables = torch.nn.ModuleList(torch.nn.Embedding(size, 16) for size in range(8, 0, -1))
    recording.save(Workload(tables, (Call((torch.arange(8).flip(0),)),), by_column), file := tmp_path / "tables.pt")
    trace, workers = shared
    with closing(Field(workers, replace(trace, snapshot=Snapshot(str(file))), sandbox=True)) as field:
        assert ModelCheck(field, tmp_path / "check").character().cases == ("get_inputs()",)


@pytest.mark.gpu
def test_on_a_gpu_every_stock_mode_and_finish_is_tried(tmp_path):
    trace = finishing.traced(tmp_path, replace(samples.GPU, uuid=""))
    with Workers(tmp_path / "scratch") as workers:
        workers.use(trace.snapshot)
        ending = Ending(Store(), trace, workers, missing=())
        ending.add("first", RIGHT, 9)
        timed = {measurement.name for measurement in ending.finish().measurements if measurement.timing}
    assert {"eager", "graph", "default", "reduce-overhead", "max-autotune", "kernels", "kernels + graph"} <= timed
