"""benchmarks/models.py, short of its long runs."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from samples import CPU, timed

from kernelgrove.core import recording
from kernelgrove.core.recording import Call
from kernelgrove.core.types import Finish, Interval, Measurement, Plan, Result, Verdict
from kernelgrove.core.workload import Workload

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def taking(ms):
    return timed(1, ms).timing


def test_the_table_shows_losses_and_missing_modes_and_averages_only_over_compiled_baselines():
    script = runpy.run_path(str(BENCHMARKS / "models.py"))

    def row(name, gain, default):
        eager = Measurement("eager", taking(30), error=0.02, peak_bytes=5 << 20)
        ours = Measurement("kernels + graph", taking(10 / gain), peak_bytes=7 << 20)
        times = taking(30), taking(10), ours.timing
        plan, speedup = Plan((1,), Finish(graph=True)), Interval(gain, gain - 0.1, gain + 0.1)
        result = Result(plan, "graph", *times, speedup, Verdict(True, "", 0.01), measurements=(eager, default, ours))
        rival, leads = Measurement("freezing", taking(4)), {"freezing": Interval(0.8, 0.7, 0.9)}
        return script["Row"](name, "1", CPU, result, (rival,), leads, 1.5, 90, 200, ())

    compiled, late = Measurement("default", taking(12)), Measurement("default", missing="It ran past its limit.")
    text = script["table"]([row("a", 2, compiled), row("b", 8, compiled), row("c", 50, late)])
    cells = "| a | 30 | **10** | 12 |  |  | freezing 4 (0.80x ours) | 5 (kernels + graph) | 1.5 | 2.00x (1.90 to 2.10) "
    assert cells + "| 0.01 (0.02) | 7 (5) | 90, 200 |" in text
    assert "c, default: It ran past its limit." in text
    assert "the 2 workloads that torch.compile can take: 4.00x" in text


def test_the_floor_counts_the_weights_once_for_each_call_of_the_model(tmp_path):
    model, x = torch.nn.Linear(1000, 1000, bias=False), torch.ones(1, 1000)
    recording.save(Workload(model, (Call((x,)),), lambda model, x: model(model(model(x)))), tmp_path / "workload.pt")
    floor = runpy.run_path(str(BENCHMARKS / "model_floor.py"))["floor"]
    assert floor(str(tmp_path / "workload.pt"), replace(CPU, bytes_per_second=4e9)) == pytest.approx(3, rel=0.01)
