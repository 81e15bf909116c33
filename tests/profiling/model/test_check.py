"""The check's jobs, called in this process. tests/search/test_finish.py runs them in workers."""

import pytest
import torch
import torch.nn.functional as F
import whole_models as models
from samples import CPU
from torch import nn

from kernelgrove.core import recording
from kernelgrove.core.recording import Call, clone
from kernelgrove.core.verify.tolerance import widen
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.model import outputs
from kernelgrove.profiling.model.calls import judge_calls, record_calls
from kernelgrove.profiling.model.outputs import TIMED, cases, observe, save
from kernelgrove.profiling.model.reference import judge_outputs, make_reference

LAYERS = ("layers.0", "layers.1")
LLAMA = ("model.layers.0", "model.layers.1")


class Check:
    def __init__(self, workload, folder):
        self.folder, self.snapshot = folder, str(folder / "workload.pt")
        recording.save(workload, self.snapshot)
        self.character = make_reference(self.snapshot, CPU, folder / "reference.pt")

    def patched(self, paths, change):
        workload = recording.load(self.snapshot)
        for path in paths:
            module = workload.model.get_submodule(path)
            module.forward = change(module)
        return workload

    def saved(self, workload, name):
        found = {case.name: observe(workload, case.call, self.character.own_loop) for case in cases(workload)}
        save(found, self.folder / name)
        return self.folder / name

    def outputs(self, paths, change, stock=()):
        file = self.saved(self.patched(paths, change), "plan")
        return judge_outputs(self.folder / "reference.pt", file, stock, self.character.cases)

    def calls(self, paths, change):
        arguments = (TIMED, paths, self.character.own_loop)
        save(record_calls(self.patched(paths, change), *arguments), self.folder / "calls")
        return judge_calls(self.snapshot, CPU, self.folder / "calls", *arguments)

    def assert_accepts(self, paths, change):
        for verdict in (self.outputs(paths, change), self.calls(paths, change)):
            assert verdict.accepted, verdict.reason


def fused(module):
    """Right, with other roundings than eager's, as a kernel is: each linear layer and activation in float32."""
    twin = widen(module, torch.float32)
    return lambda x, **options: twin(x.float(), **widen(options, torch.float32)).to(x.dtype)


def then(change):
    def replace(module):
        forward = module.forward
        return lambda *args, **kwargs: change(forward(*args, **kwargs))

    return replace


def scaled(factor):
    return then(lambda result: result * factor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_roundings_pass_and_another_activation_does_not(dtype, tmp_path):
    check = Check(models.stack(dtype), tmp_path)
    assert check.character.cases == (TIMED, "get_inputs(), shuffled", "get_samples()[0]", "unseen size 1")
    assert not check.character.remarks
    check.assert_accepts(LAYERS, fused)

    def relu(layer):
        return lambda x: x + layer.down(F.relu(layer.up(x)))

    assert not check.outputs(LAYERS[1:], relu).accepted
    assert "in call 1 of layers.1, the output is off by" in check.calls(LAYERS[1:], relu).reason


def test_a_fault_at_only_an_unseen_size_is_found(tmp_path):
    verdict = Check(models.stack(), tmp_path).outputs(LAYERS, then(lambda y: y * (1 + (y.shape[1] == 13))))
    assert not verdict.accepted and verdict.reason.startswith("On unseen size 1")


def test_a_graph_that_ignores_its_input_is_found(tmp_path):
    def stale(module):
        forward, results = module.forward, {}
        return lambda x: results.setdefault(x.shape, forward(x))

    verdict = Check(models.stack(), tmp_path).outputs([""], stale)
    assert not verdict.accepted and verdict.reason.startswith("On get_inputs(), shuffled")


def test_stock_compiles_error_is_allowed_unless_it_is_miscompiled(tmp_path):
    check = Check(models.stack(), tmp_path)
    assert not check.outputs([""], scaled(1.03)).accepted
    assert check.outputs([""], scaled(1.03), [check.saved(check.patched([""], scaled(1.02)), "stock")]).accepted
    assert not check.outputs([""], scaled(1.5), [check.saved(check.patched([""], scaled(1.5)), "stock")]).accepted


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda answer: answer.parts["rows"][1][0].add_(1), "the output.parts['rows'][1][0]"),
        (lambda answer: answer.best.add_(1), "the output.best"),
        (lambda answer: answer.parts.pop("rows"), "is missing"),
        (lambda answer: setattr(answer, "mean", 2 * answer.mean), "the output.mean"),
    ],
)
def test_every_part_of_a_nested_output_is_compared(spoil, named, tmp_path):
    check = Check(models.stack(finish=models.nested), tmp_path)
    check.assert_accepts(LAYERS, fused)
    verdict = check.outputs([""], then(lambda answer: (spoil(answer), answer)[1]))
    assert not verdict.accepted and named in verdict.reason


def test_a_cache_in_the_output_is_compared(tmp_path):
    check = Check(models.llama(use_cache=True), tmp_path)

    def forget(output):
        output.past_key_values.layers[1].values.zero_()
        return output

    assert "layers[1].values" in check.outputs([""], then(forget)).reason


def test_a_call_that_skips_its_cache_update_is_refused(tmp_path):
    def uncached(layer):
        forward = layer.forward
        return lambda *args, **kwargs: forward(*args, **clone(kwargs))

    verdict = Check(models.llama(use_cache=True), tmp_path).calls(LLAMA, uncached)
    assert not verdict.accepted and "was not updated" in verdict.reason


def test_an_overwritten_input_is_refused(tmp_path):
    def overwriting(module):
        forward = module.forward
        return lambda tokens: (forward(tokens), tokens.zero_())[0]

    assert "the argument [0] was made or changed" in Check(models.stack(), tmp_path).outputs([""], overwriting).reason


@pytest.mark.parametrize("options", [{"do_sample": False}, {"do_sample": True, "top_k": 20}, {"num_beams": 3}])
def test_generation_is_compared_on_forced_logits(options, tmp_path):
    check = Check(models.generating(**options), tmp_path)
    assert check.character.calls_generate and not check.character.remarks
    check.assert_accepts([f"{path}.mlp" for path in LLAMA], fused)
    verdict = check.outputs(LLAMA, then(lambda y: -y if y.shape[1] == 1 else y))  # Wrong only after the prompt.
    assert not verdict.accepted and "logits" in verdict.reason


def test_a_sampling_loop_of_the_users_own_is_forced_too(tmp_path):
    check = Check(models.stack(run=models.sample_by_hand), tmp_path)
    assert check.character.own_loop and not check.character.remarks and not check.character.calls_generate
    check.assert_accepts(LAYERS, fused)
    assert not check.outputs(LAYERS, then(lambda y: -y if y.shape[1] == 52 else y)).accepted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_random_draws_pass_and_a_fault_among_them_does_not(dtype, tmp_path):
    check = Check(models.stack(dtype, layer=models.Dropping), tmp_path)
    assert "random" in check.character.remarks

    def redrawn(module):
        forward = module.forward
        return lambda x: (torch.rand(7), forward(x))[1]

    check.assert_accepts(LAYERS, redrawn)
    assert not check.outputs(LAYERS[1:], scaled(-1)).accepted and not check.calls(LAYERS[1:], scaled(-1)).accepted


@pytest.mark.parametrize("seed", range(6))
def test_routing_near_a_tie_passes_and_wrong_routing_does_not(seed, tmp_path):
    check = Check(models.stack(layer=models.Routing, seed=seed, length=256), tmp_path)
    check.assert_accepts(LAYERS, fused)

    def shifted(module):
        module.experts = nn.Parameter(module.experts.roll(1, 0))
        return module.forward

    assert not check.outputs(LAYERS, shifted).accepted and not check.calls(LAYERS, shifted).accepted


def test_a_model_whose_output_is_noise_is_reported_and_checked_call_by_call(tmp_path):
    check = Check(models.chaotic_mamba(), tmp_path)
    mixers = [f"backbone.layers.{index}.mixer" for index in range(12)]
    assert "output is noise" in check.character.remarks
    check.assert_accepts(mixers, fused)
    assert check.outputs(mixers[7:8], scaled(1.2)).accepted
    assert "in call 1 of backbone.layers.7.mixer" in check.calls(mixers[7:8], scaled(1.2)).reason


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x):
        return self.total.add_(x).clone()


def test_each_input_meets_the_model_in_the_same_state(tmp_path):
    check = Check(Workload(Counting(), (Call((torch.randn(16),)),)), tmp_path)
    check.assert_accepts([""], scaled(1))
    assert "the buffer total is missing, or was not" in check.calls([""], lambda m: lambda x: m.total + x).reason


def test_a_model_with_no_wider_form_is_compared_with_eager(tmp_path):
    check = Check(models.stack(torch.float32, finish=lambda scores: scores @ torch.ones(64, 16)), tmp_path)
    assert "no higher precision" in check.character.remarks
    assert check.outputs(LAYERS, fused).accepted and not check.outputs(LAYERS, scaled(1.01)).accepted


def test_a_huge_output_is_thinned_and_keeps_its_last_row(monkeypatch):
    monkeypatch.setattr(outputs, "_MOST_ELEMENTS", 1000)
    workload = models.stack()
    ((name, rows),) = observe(workload, workload.calls[0], False).items()
    assert name == "one row in 7 of the output [2, 48, 64]"
    assert rows.numel() <= 1000 and torch.equal(rows[-1], workload(workload.calls[0])[-1, -1])


def test_shuffling_leaves_masks_and_positions_alone():
    inputs = {"ids": torch.randperm(16), "mask": torch.arange(16) < 9, "positions": torch.arange(16)}
    twin = cases(Workload(nn.Identity(), (Call(kwargs=inputs),)))[1].call.kwargs
    assert [name for name in inputs if not torch.equal(twin[name], inputs[name])] == ["ids"]
