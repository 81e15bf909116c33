"""`generate` under the graph finish, with the candidates that a GPU would get, run in Triton's interpreter."""

import sys

import pytest
import torch
from playbook import imported, traced
from recorded_graphs import RecordedOperators

from kernelgrove.core import recording
from kernelgrove.core.export.package import render_package
from kernelgrove.core.types import Finish
from kernelgrove.core.verify.forcing import forced
from kernelgrove.profiling.simulator import interpreting
from kernelgrove.search.playbook.rewrite import rewrite_file

WORKLOAD = """
import torch, transformers

def get_model():
    config = transformers.AutoConfig.for_model(
        {family!r}, hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=1, head_dim=4,
        vocab_size=16, num_hidden_layers=2, pad_token_id=0, initializer_range=0.4, **{options}
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()

def get_inputs():
    return [torch.randint(3, 16, (2, 6)), torch.tensor([[0] * {padded} + [1] * (6 - {padded}), [1] * 6])]

def run(model, tokens, mask):
    return model.generate(tokens, attention_mask=mask, max_new_tokens=4, min_new_tokens=4)
"""


def with_steps(source, folder, recipe=None):
    """A package with the candidates for the layers' decoding steps, and the workload."""
    (file := folder / "generation.py").write_text(source)
    trace = traced(file, folder, device="cpu")
    steps = [target for target in trace.targets if target.class_name.endswith(("Layer", "Block")) and target.calls > 2]
    winners = [(step, rewrite_file(step.recording, "triton", recipe).candidate) for step in steps]
    fast = imported(render_package(winners, Finish(graph=True)), folder)
    sys.modules[f"{fast.__name__}._graph"].Capture = RecordedOperators
    return fast, recording.load(trace.snapshot.file)


def logits_of(workload):
    with forced(workload.model) as scores:
        workload(workload.calls[0])
    return scores


@pytest.mark.parametrize(
    ("family", "options", "padded"),
    [
        ("mistral", {"sliding_window": 4}, 0),
        ("gemma2", {"sliding_window": 5, "attn_implementation": "eager", "attn_logit_softcapping": 0.5}, 4),
    ],
)
def test_one_kernel_serves_every_step_under_padding_and_a_full_window(family, options, padded, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgrove.profiling.observe._MOST_RUNS", 1)
    fast, workload = with_steps(WORKLOAD.format(family=family, options=options, padded=padded), tmp_path)
    expected = logits_of(workload)
    fast.apply(workload.model)
    with interpreting() as launches:
        logits_of(workload)
        launches.clear()
        torch.testing.assert_close(logits_of(workload), expected, rtol=1e-3, atol=1e-4)
    names = [launch.kernel.__name__ for launch in launches]
    assert (names.count("query_kernel"), names.count("rope_kernel")) == (6, 0), fast.stats(workload.model)


LATENT = """
import torch, transformers

def get_model():
    config = transformers.DeepseekV3Config(
        hidden_size=8, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2, vocab_size=16, kv_lora_rank=4,
        num_hidden_layers=1, q_lora_rank=None, qk_rope_head_dim=2, qk_nope_head_dim=4, v_head_dim=4, pad_token_id=0,
        initializer_range=0.4,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()

""" + WORKLOAD[WORKLOAD.index("def get_inputs") :].format(padded=0)


def test_the_kernels_serve_the_steps_of_latent_attention_though_verified_without_padding(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgrove.profiling.observe._MOST_RUNS", 1)
    fast, workload = with_steps(LATENT, tmp_path, ("latent_cache",))
    workload.calls[0].args[1][0, :3] = 0
    expected = logits_of(workload)
    fast.apply(workload.model)
    with interpreting():
        logits_of(workload)
        before = fast.stats(workload.model)
        torch.testing.assert_close(logits_of(workload), expected, rtol=1e-3, atol=1e-4)
    after = fast.stats(workload.model)
    assert after["served"] - before["served"] == 3 <= after["whole_calls"]["replayed"], after


NARROW = {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
PAIR = """
import torch, transformers

def get_model():
    config = transformers.AutoConfig.for_model(
        {family!r}, hidden_size=8, num_attention_heads=2, vocab_size=16, pad_token_id=0, decoder_start_token_id=1,
        **{options}
    )
    return transformers.AutoModelForSeq2SeqLM.from_config(config).eval()

def get_inputs():
    return [torch.randint(3, 16, (1, 6)), torch.ones(1, 6, dtype=torch.long)]

def run(model, tokens, mask):
    return model.generate(tokens, attention_mask=mask, max_new_tokens=5, min_new_tokens=5)
"""


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"d_kv": 4, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 2}),
        ("bart", {"encoder_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.4} | NARROW),
    ],
)
def test_the_kernels_serve_a_decoders_steps_beside_an_encoders_mask_and_a_bias(family, options, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgrove.profiling.observe._MOST_RUNS", 1)
    fast, workload = with_steps(PAIR.format(family=family, options=options), tmp_path, ("flash_attention",))
    expected = logits_of(workload)
    fast.apply(workload.model)
    with interpreting() as launches:
        logits_of(workload)
        logits_of(workload)
        before = fast.stats(workload.model)["whole_calls"]["replayed"]
        launches.clear()
        torch.testing.assert_close(logits_of(workload), expected, rtol=1e-3, atol=1e-4)
    stats = fast.stats(workload.model)
    assert stats["whole_calls"]["replayed"] - before >= 4, stats
    assert [launch.kernel.__name__ for launch in launches].count("query_kernel") >= 8, stats
