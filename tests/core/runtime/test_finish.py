import copy
import sys

import export_models as models
import export_samples as samples
import pytest
import torch
from recorded_graphs import RecordedOperators

from kernelgrove.core.types import Finish

COMPILE = torch.compile

pytestmark = pytest.mark.filterwarnings("ignore:fast_")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The graphs that were compiled. Dynamo is real, and Inductor, which is slow, is left out."""
    compiled = []

    def backend(graph, inputs):
        compiled.append(graph.code)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: COMPILE(function, backend=backend))
    with torch.no_grad():
        yield compiled


def agree(model, plain, calls=3):
    for _ in range(calls):
        x = torch.randn(2, 5, 16)
        torch.testing.assert_close(model(x), plain(x))


def blocks(tmp_path, finish):
    fast = samples.imported(tmp_path, [(samples.block_target(), samples.BLOCK)], finish)
    return fast, fast.apply(models.stack()), models.stack()


@pytest.mark.parametrize(("what", "count"), [("targets", 2), ("model", 1)])
def test_compiled_candidates_are_counted_on_every_call_without_compiling_again(tmp_path, graphs, what, count):
    fast, model, plain = blocks(tmp_path, Finish(what))
    agree(model, plain)
    assert fast.stats(model)["served"] == 6
    assert len(graphs) == count
    assert all("rms_norm" in code for code in graphs)


@pytest.mark.parametrize("what", ["targets", "model"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, _: model.blocks[0].up.register_forward_hook(lambda *call: -call[2]),
        lambda model, _: setattr(model.blocks[0].norm, "eps", 0.5),
        lambda _, monkeypatch: monkeypatch.setattr(models, "gated", lambda gate, up: gate + up),
    ],
)
def test_the_guards_hold_after_compiling(tmp_path, monkeypatch, what, change):
    fast, model, plain = blocks(tmp_path, Finish(what))
    agree(model, plain, calls=1)
    change(model, monkeypatch)
    change(plain, monkeypatch)
    agree(model, plain, calls=1)
    assert fast.stats(model)["fallen_back"]


def test_a_copy_of_a_compiled_model_uses_its_own_weights(tmp_path):
    _, model, plain = blocks(tmp_path, Finish("model"))
    agree(model, plain, calls=1)
    duplicate = copy.deepcopy(model)
    for weight in model.parameters():
        weight.zero_()
    agree(duplicate, plain, calls=1)


@pytest.mark.parametrize("finish", [Finish(), Finish("targets"), Finish("model")])
def test_the_user_can_compile_a_patched_root_as_one_graph(tmp_path, finish):
    fast = samples.imported(tmp_path, [(samples.block_target(), samples.BLOCK)], finish)
    block = fast.apply(models.stack().blocks[0])
    agree(COMPILE(block, fullgraph=True, backend="eager"), models.stack().blocks[0], calls=1)
    assert fast.stats(block)["served"] == 1


def test_a_machine_that_cannot_compile_runs_the_model_all_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: torch._dynamo.optimize(lambda *_: 1 / 0)(function))
    fast, model, plain = blocks(tmp_path, Finish("model"))
    agree(model, plain)
    assert fast.stats(model)["served"] == 6


def test_a_stock_export_compiles_generation_over_a_static_cache_and_leaves_no_trace(tmp_path, graphs):
    fast = samples.imported(tmp_path, [], Finish("model"))
    model, plain, prompt = fast.apply(fast.apply(models.llama())), models.llama(), torch.randint(3, 64, (1, 4))
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(model.generate(prompt, **options), expected := plain.generate(prompt, **options))
    assert any("index_copy_" in code for code in graphs)
    asked = model.generate(prompt, return_dict_in_generate=True, **options)
    assert torch.equal(asked.sequences, expected)
    assert any(type(value).__name__ == "DynamicCache" for value in asked.values())
    fast.remove(model)
    assert vars(model).keys() == vars(plain).keys()


def test_a_graph_around_compiled_targets_keeps_what_it_reads_and_compiles_nothing_anew(tmp_path, graphs):
    fast, model, plain = blocks(tmp_path, Finish("targets", graph=True))
    sys.modules[f"{fast.__name__}._graph"].Capture = RecordedOperators
    agree(model, plain, calls=4)
    assert (fast.stats(model)["whole_calls"]["replayed"], fast.stats(model)["served"], len(graphs)) == (2, 8, 2)
    (graph,) = model.forward._graphs._graphs.values()
    assert model.norm.weight.untyped_storage() in graph._rehearsal._borrowed
