import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from playbook import best, on_triton, patched, traced
from transformers.models.bert.modeling_bert import BertConfig, BertLayer

from kernelgrove.core import recording
from kernelgrove.profiling.simulator import compile_for_gpus, interpreting

SUPPORT = Path(__file__).parents[2] / "support"
SHARED = {"rms_norm", "rope", "gated", "merged_projections"}


@pytest.fixture(scope="module", params=["demo", SUPPORT / "renamed_demo.py", SUPPORT / "small_qwen3.py"], ids=str)
def trace(request, tmp_path_factory):
    return traced(request.param, tmp_path_factory.mktemp("trace"), device="cpu")


def layer(trace):
    return next(target for target in trace.targets if len(target.paths) == 2)


def test_the_same_entries_match_whatever_the_names_and_the_order_of_arithmetic(trace):
    written_out = set() if "Qwen" in layer(trace).class_name else {"attention", "causal_mask"}
    assert set(best(layer(trace), "triton").recipe) >= SHARED | written_out


def test_the_printed_layer_is_short_and_passes_a_linter(trace):
    source = best(layer(trace)).candidate.source
    assert source.partition("def forward")[2].count("\n") < 55
    assert not re.search(r"aten|getitem|\bv\d+\b", source)
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F,E7", "-"]
    assert subprocess.run(lint, input=source, text=True).returncode == 0


def test_the_patched_model_gives_the_same_results(trace, tmp_path):
    workload = recording.load(trace.snapshot.file)
    (_, expected), *_ = recording.tensors(workload(workload.calls[0]))
    package, _ = patched(workload.model, trace.targets, tmp_path)
    (_, result), *_ = recording.tensors(workload(workload.calls[0]))
    assert (result - expected).norm() < max(1e-5, 2 * torch.finfo(result.dtype).eps) * expected.norm()
    assert package.stats(workload.model)["served"] >= 2
    assert package.stats(workload.model)["fallen_back"] == 0


def test_qwen3_passes_through_the_interpreter_and_its_kernels_compile_for_an_h100(tmp_path):
    trace = traced(SUPPORT / "small_qwen3.py", tmp_path, device="cpu")
    workload = recording.load(trace.snapshot.file)
    expected = workload(workload.calls[0]).logits.float()
    with interpreting() as launches:
        package, _ = patched(workload.model, trace.targets, tmp_path, "triton")
        result = workload(workload.calls[0]).logits.float()
    assert (result - expected).norm() < 0.02 * expected.norm()
    assert package.stats(workload.model)["fallen_back"] == 0
    compiled = compile_for_gpus(launches, [90])
    assert len({kernel.name for kernel in compiled}) >= 3
    assert not any(kernel.spilled_bytes for kernel in compiled)


def test_an_entry_that_fails_costs_only_itself(trace, monkeypatch):
    monkeypatch.setattr("kernelgrove.search.playbook.entries.rope.rewrite", lambda *_: 1 / 0)
    edit = best(layer(trace))
    assert set(edit.recipe) & {"rope", "rms_norm"} == {"rms_norm"}
    assert "The entry rope was left out, since it raised ZeroDivisionError." in edit.reason


def test_a_bert_layer_in_half_precision_leaves_torch_no_norm_activation_or_attention(tmp_path):
    config = BertConfig(hidden_size=32, intermediate_size=64, num_attention_heads=2, attn_implementation="sdpa")
    source = on_triton(BertLayer(config).half(), (torch.randn(2, 5, 32).half(),), folder=tmp_path)
    calls = re.findall(r"([\w.]+)\(", source.partition("def forward")[2])
    work = [name.removeprefix("tuned_") for name in calls if not re.search("reshape|transpose|split|contiguous", name)]
    assert work == ["linear", "attention", "linear", "add_layer_norm", "activated_linear", "linear", "add_layer_norm"]
