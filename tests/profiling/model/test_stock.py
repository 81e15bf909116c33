from contextlib import contextmanager

import pytest
import torch
import whole_models as models
from samples import GPU

from kernelgrove.core.recording import Call
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.model import stock
from kernelgrove.profiling.model.stock import Replay, compile_stock, locked_unless_compiling


@pytest.fixture
def compiled_calls(monkeypatch):
    """The mode and the keywords of each call that goes through `torch.compile`."""
    calls, running = [], []

    def compile(function, mode, **_):
        def compiled(*args, **kwargs):
            calls.extend([] if running else [(mode, kwargs)])  # A compiled function inside another is inlined.
            running.append(function)
            result = function(*args, **kwargs)
            running.pop()
            return result

        return compiled

    monkeypatch.setattr(torch, "compile", compile)
    return calls


def test_generation_is_compiled_over_a_static_cache(compiled_calls):
    compile_stock(workload := models.generating(), "max-autotune")
    compiled_calls.clear()
    workload(workload.calls[0])
    caches = [(mode, type(value).__name__) for mode, kwargs in compiled_calls for value in kwargs.values()]
    assert caches.count(("max-autotune", "StaticCache")) == 4  # Every token after the prompt's.


def test_generation_with_a_cache_of_its_own_has_its_forward_compiled(compiled_calls):
    from transformers import DynamicCache

    def run(model, prompt):
        return model.generate(prompt, max_new_tokens=3, min_new_tokens=3, past_key_values=DynamicCache())

    compile_stock(workload := models.llama(run), "default")
    workload(workload.calls[0])
    assert len(compiled_calls) == 3


@pytest.mark.parametrize(
    ("run", "count"),
    [
        (None, 1),
        (models.sample_by_hand, 5),
        (lambda model, tokens: model.layers(model.embedding(tokens)), 2),
        (lambda model, tokens: model.forward(tokens), 1),
    ],
)
def test_the_outermost_modules_that_a_workload_calls_are_compiled(run, count, compiled_calls):
    compile_stock(workload := models.stack(run=run), "default")
    workload(workload.calls[0])
    assert len(compiled_calls) == count


def test_a_gpu_is_locked_while_kernels_run_and_free_while_they_compile(monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    holders, seen = [], {}

    @contextmanager
    def lock(device):
        holders.append(device)
        yield
        holders.pop()

    def backend(graph, inputs):
        benchmarker.benchmark_gpu(None)
        seen["compiling"] = len(holders)

        def run(*args):
            object.__new__(CachingAutotuner).coordinate_descent_tuning(None)
            seen["running"] = len(holders)
            return graph(*args)

        return run

    def descend(*_):
        benchmarker.benchmark_gpu(None)
        seen["compiling variants"] = len(holders)

    monkeypatch.setattr(stock, "device_lock", lock)
    monkeypatch.setattr(CachingAutotuner, "coordinate_descent_tuning", descend)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(type(benchmarker), "benchmark_gpu", lambda *_: seen.update(autotuning=len(holders)))
    with locked_unless_compiling(GPU):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (seen, holders) == ({"compiling": 0, "compiling variants": 0, "autotuning": 1, "running": 1}, [])


@pytest.mark.gpu
def test_a_captured_call_is_replayed_on_the_present_input():
    model, x = models.Layer().cuda(), torch.randn(4, 32, device="cuda")
    workload = Workload(model, (Call((x,)),))
    replay = Replay(lambda: workload(workload.calls[0]))
    x.normal_()
    torch.testing.assert_close(replay(), model(x))
