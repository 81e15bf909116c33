"""Judges a right and a wrong candidate for every decoder layer of a real model.

    python -P benchmarks/layer_verdicts.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--dtype bfloat16]

The right one is the playbook's best fusion. The wrong one is the layer without its RoPE, which a few huge
activations hide from a comparison of norms.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Call, Recording, clone, save
from kernelgrove.core.types import Snapshot, Target
from kernelgrove.profiling.evaluate import Evaluator
from kernelgrove.profiling.roofline import measure_device
from kernelgrove.profiling.trace import choose_device
from kernelgrove.profiling.workers import Workers
from kernelgrove.search.playbook.rewrite import rewrite_file

PROMPT = (
    "A kernel is a small program that a graphics card runs on many pieces of data at once. Most of its time goes "
    "into moving that data, so two kernels joined into one can be twice as fast as the pair."
)
WITHOUT_ROPE = Candidate(
    "import torch\n\n\n"
    "def forward(self, *args, position_embeddings, **kwargs):\n"
    "    cos, sin = position_embeddings\n"
    "    unturned = torch.ones_like(cos), torch.zeros_like(sin)\n"
    "    return type(self).forward(self, *args, position_embeddings=unturned, **kwargs)\n"
)


def layer_targets(model: Any, tokens: torch.Tensor, folder: Path) -> Iterator[Target]:
    layers, calls = model.model.layers, []
    hooks = [
        layer.register_forward_pre_hook(lambda _, *given: calls.append(clone(Call(*given))), with_kwargs=True)
        for layer in layers
    ]
    with torch.no_grad():
        model(tokens, use_cache=False)  # The keys in a cache would give the missing RoPE away at once.
    for hook in hooks:
        hook.remove()
    for depth, (layer, call) in enumerate(zip(layers, calls, strict=True)):
        save(Recording(layer, (call,)), file := folder / f"{depth}.pt")
        yield Target(
            "layer", type(layer).__name__, ("",), "", "", str(file), describe_guards([layer], [call]), 1, 1, 0, 1, 1
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    dtype = getattr(torch, options.dtype)
    device = measure_device(choose_device(options.device), dtype)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device.name).eval()
    tokens = AutoTokenizer.from_pretrained(options.model)(PROMPT, return_tensors="pt").input_ids.to(device.name)
    accepted = refused = layers = 0
    with tempfile.TemporaryDirectory() as folder, Workers(Path(folder)) as workers:
        workers.use(Snapshot("", libraries=(type(model).__module__,)))
        evaluator = Evaluator(workers, device, sandbox=False)
        for depth, target in enumerate(layer_targets(model, tokens, Path(folder))):
            fused = rewrite_file(target.recording, "triton" if device.is_gpu else "cpp", None)
            assert fused is not None, "The playbook has nothing for this layer."
            right, wrong = (evaluator.evaluate(target, each, trusted=True) for each in (fused.candidate, WITHOUT_ROPE))
            print(f"{depth:2} fused: {right.outcome}. {right.reason}\n   no RoPE: {wrong.outcome}. {wrong.reason}")
            accepted, refused, layers = accepted + right.right, refused + (wrong.outcome == "wrong"), depth + 1
    print(f"Of {layers} layers: {accepted} right ones accepted, {refused} without RoPE refused.")


if __name__ == "__main__":
    main()
