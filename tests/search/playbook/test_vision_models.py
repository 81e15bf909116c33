from pathlib import Path

import pytest
import small_vision
import torch
from playbook import best, functions, traced

from kernelgrove.core.recording import Call, Recording
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.simulator import interpreting
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.playbook.rewrite import rewrite

ENTRIES = {
    "resnet": {"convolution", "pooling"},
    "efficientnet": {"convolution", "pooling"},
    "convnext": {"convolution", "pooling"},
    "swin": {"attention", "layer_norm"},
    "image_decoder": {"convolution", "group_norm"},
    "unet_step": {"convolution", "group_norm", "layer_norm", "gated", "merged_projections"},
    "sd3_block": {"adaptive_layer_norm", "linear_epilogue", "merged_projections"},
}
BY_LANGUAGE = {
    ("convnext", "cpp"): {"depthwise_layer_norm", "scale_add"},
    ("convnext", "triton"): {"channels_last_tail", "filter_layout"},
    ("swin", "triton"): {"shifted_windows"},
    ("image_decoder", "triton"): {"group_norm_moments"},
    ("unet_step", "triton"): {"group_norm_moments", "gated_projection"},
}


def trace_of(name, folder, dtype="float32"):
    file = folder / f"small_{name}_{dtype}.py"
    file.write_text(
        f"import sys, torch\nsys.path.append({str(Path(small_vision.__file__).parent)!r})\n"
        f"from small_vision import {name} as build\n"
        f"def get_model(): return build()[0].to(torch.{dtype})\n"
        f"def get_inputs(): return [x.to(torch.{dtype}) for x in build()[1]]\n"
    )
    return traced(file, folder, device="cpu")


def whole(trace):
    return next(target for target in trace.targets if target.paths == ("",))


@pytest.mark.parametrize("name", ENTRIES)
@pytest.mark.parametrize("language", ["triton", "cpp"])
def test_the_expected_entries_match_and_the_results_agree(name, language, tmp_path):
    torch.manual_seed(0)
    model, inputs = getattr(small_vision, name)()
    edit = rewrite(Recording(model.requires_grad_(False), (Call(tuple(inputs)),)), language)
    assert set(edit.recipe) >= ENTRIES[name] | BY_LANGUAGE.get((name, language), set())
    assert "F.batch_norm(" not in edit.candidate.source and "conv2d(" not in edit.candidate.source
    code = functions(edit.candidate, tmp_path)
    code.prepare(model)
    with interpreting(check_memory=False):
        torch.testing.assert_close(
            code.forward(model, *inputs), model(*inputs), rtol=1e-4, atol=1e-4, check_stride=True
        )


@pytest.mark.parametrize(("name", "dtype"), [("resnet", "float32"), ("efficientnet", "bfloat16")])
def test_a_convolutional_network_is_one_target_beside_its_blocks_and_passes_the_evaluator(name, dtype, tmp_path):
    trace = trace_of(name, tmp_path, dtype)
    assert len(trace.targets) > 2
    with Workers(tmp_path / "workers") as workers:
        workers.use(trace.snapshot)
        evaluator = Evaluator(workers, trace.device, sandbox=False)
        evaluation = evaluator.evaluate(whole(trace), best(whole(trace)).candidate, trusted=True)
    assert evaluation.right, evaluation.reason
