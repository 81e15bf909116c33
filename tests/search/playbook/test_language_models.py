"""The candidates that a GPU would get for dense language models, run in Triton's interpreter."""

import re
import sys
from pathlib import Path

import pytest
import torch
import transformers
from playbook import best, functions, imported, traced
from recorded_graphs import RecordedOperators

from kernelgrove.core import recording
from kernelgrove.core.export.package import render_package
from kernelgrove.core.recording import Call, Recording, clone
from kernelgrove.core.types import Finish
from kernelgrove.core.verify.forcing import forced
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.simulator import interpreting
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.playbook.rewrite import rewrite

SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "vocab_size": 64, "num_hidden_layers": 1, "pad_token_id": 0, "initializer_range": 0.2,
}  # fmt: skip


def layer_calls(family, dtype, run, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    layer = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[0]
    for parameter in layer.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    calls = []
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(clone(Call(*call))), with_kwargs=True):
        run(model)
    return layer, calls


def launched(layer, calls, folder):
    """The kernels of the last call, which the tape has not seen, once its result has matched the layer's own."""
    edit = rewrite(Recording(layer, tuple(calls[:-1] or calls)), "triton")
    code, ours, theirs = functions(edit.candidate, folder), clone(calls[-1]), clone(calls[-1])
    expected = layer(*theirs.args, **theirs.kwargs)
    code.prepare(layer)
    assert code.serves(layer, *ours.args, **ours.kwargs)
    with interpreting() as launches:
        result = code.forward(layer, *ours.args, **ours.kwargs)
    assert (result - expected).norm() < max(1e-5, 3 * torch.finfo(result.dtype).eps) * expected.norm()
    return [launch.kernel.__name__.removesuffix("_kernel") for launch in launches]


def generate(model):
    model.generate(torch.randint(3, 64, (1, 5)), max_new_tokens=4, min_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "options", "kernels"),
    [
        ("llama", {}, "row rope rope query row row row"),
        ("phi3", {"eos_token_id": 1}, "row rope rope query row row row"),
        ("olmo2", {}, "row norm norm rope rope query row post_norm row row post_norm"),
        ("gemma2", {"attn_implementation": "eager"}, "row rope rope query row post_norm row row post_norm"),
    ],
)
def test_a_decoding_step_takes_few_kernels(family, options, kernels, tmp_path):
    layer, calls = layer_calls(family, torch.float32, generate, **options)
    assert launched(layer, calls[1:], tmp_path) == kernels.split()


def prefill(model):
    model(torch.randint(3, 64, (1, 20)), use_cache=False)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 6}),
        ("gemma2", {"attn_implementation": "eager", "attn_logit_softcapping": 0.5}),
    ],
)
def test_a_short_prompt_takes_the_attention_kernel_and_gates_inside_its_product(family, options, tmp_path):
    kernels = launched(*layer_calls(family, torch.float16, prefill, **options), tmp_path)
    assert "flash" in kernels
    assert "tile" in kernels and "gated" not in kernels


EXPERTS = {"n_routed_experts": 8, "moe_intermediate_size": 16, "num_experts_per_tok": 2, "first_k_dense_replace": 0}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("family", "options", "gone"),
    [
        ("glm4_moe", EXPERTS, "topk"),
        ("deepseek_v3", EXPERTS | LATENT | {"n_group": 4, "topk_group": 2, "num_key_value_heads": 4}, "topk"),
        ("qwen2_moe", EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 16}, "residual + "),
        ("hunyuan_v1_dense", {}, "torch.cat"),
        ("phi", {}, " + "),
        ("glm4", {}, "repeat_interleave"),
    ],
)
def test_routers_second_residuals_and_doubled_tables_leave_no_steps_to_torch(family, options, gone, tmp_path):
    layer, calls = layer_calls(family, torch.float32, lambda model: model(torch.randint(3, 64, (1, 3))), **options)
    for buffer in layer.buffers():
        buffer.normal_(std=0.3)
    source = rewrite(Recording(layer, tuple(calls)), "triton").candidate.source.partition("def forward")[2]
    assert gone not in source and not re.search(r"return .* \+ ", source)
    launched(layer, calls, tmp_path)


@pytest.fixture(scope="module")
def generation(tmp_path_factory):
    return traced(
        Path(__file__).parents[2] / "support/small_generation.py", tmp_path_factory.mktemp("trace"), device="cpu"
    )


def layers_of(trace):
    """The decoding step, and then the prompt."""
    found = [target for target in trace.targets if target.class_name == "LlamaDecoderLayer"]
    return [(target, best(target, "triton").candidate) for target in sorted(found, key=lambda target: -target.calls)]


def test_the_evaluator_accepts_the_decoding_step(generation, tmp_path):
    with Workers(tmp_path) as workers:
        workers.use(generation.snapshot)
        evaluator = Evaluator(workers, generation.device, sandbox=False, timeout=300)
        evaluation = evaluator.evaluate(*layers_of(generation)[0], trusted=True)
    assert evaluation.right, evaluation.reason


def test_under_the_graph_finish_the_kernels_serve_every_call_of_generate(generation, tmp_path):
    workload = recording.load(generation.snapshot.file)
    fast = imported(render_package(layers_of(generation), Finish(graph=True)), tmp_path)
    sys.modules[f"{fast.__name__}._graph"].Capture = RecordedOperators

    def logits():
        with forced(workload.model) as steps:
            workload(workload.calls[0])
        return torch.stack(steps).nan_to_num(neginf=0)

    expected = logits()
    fast.apply(workload.model)
    with interpreting():
        *_, result = (logits() for _ in range(3))
    assert (result - expected).norm() < 0.03 * expected.norm()
    stats = fast.stats(workload.model)
    assert (stats["served"], stats["fallen_back"]) == (3 * 4 * 2, 0)
    assert stats["whole_calls"] == {"not captured yet": 2, "captured": 2, "replayed": 8}
