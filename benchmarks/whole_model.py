"""Puts the whole-model check to a real model: right layers at every depth, then one layer without its RoPE at each.

    python -P benchmarks/whole_model.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--every 1]

The right layers are the playbook's best fusion. Both halves of the check are reported: outputs, and call by call.
"""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.export.package import render_package
from kernelgrove.core.types import Edit, Settings, Target, Trace, Verdict
from kernelgrove.profiling.model.check import ModelCheck
from kernelgrove.profiling.model.field import Entrant, Field, Served
from kernelgrove.profiling.workers import Workers

WORKLOAD = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = {name!r}
TEXT = "The river rose all night, and by morning the lower fields, the mill and the road to town were under water."

def get_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)

def get_inputs():  # The keys in a cache would give the missing RoPE away at once.
    return {{"input_ids": AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids, "use_cache": False}}
"""
WITHOUT_ROPE = """
import torch

def forward(self, *args, position_embeddings, **kwargs):
    cos, sin = position_embeddings
    if self.self_attn.layer_idx == {depth}:
        cos, sin = torch.ones_like(cos), torch.zeros_like(sin)
    return type(self).forward(self, *args, position_embeddings=(cos, sin), **kwargs)
"""


def judge(
    field: Field, check: ModelCheck, target: Target, candidate: Candidate, paths: tuple[str, ...]
) -> list[Verdict]:
    with closing(Entrant("layers", package=render_package([(target, candidate)]))) as entrant:
        served = field.ask(entrant, "served", Served)
        assert sum(served.targets.values()) == target.calls, served.reasons
        return [check.outputs(entrant), check.calls(entrant, paths)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--every", type=int, default=1, help="try only every Nth depth")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Workers(folder := Path(name)) as workers:
        (file := folder / "real_weights.py").write_text(WORKLOAD.format(name=options.model))
        trace = workers.run("kernelgrove.profiling.trace:trace", Trace, Settings(str(file)), folder, timeout=3600)
        workers.use(trace.snapshot)
        target = next(target for target in trace.targets if target.class_name.endswith("DecoderLayer"))
        check = ModelCheck(field := Field(workers, trace, sandbox=False), folder / "check")
        job, language = "kernelgrove.search.playbook.rewrite:rewrite_file", "triton" if trace.device.is_gpu else "cpp"
        fused = workers.run(job, Edit, target.recording, language, None, timeout=600)
        for verdict in judge(field, check, target, fused.candidate, target.paths):
            print(f"Right layers: {'accepted' if verdict.accepted else 'REFUSED'}. {verdict.reason}", flush=True)
        refusals = []
        for depth in range(0, len(target.paths), options.every):
            wrong = Candidate(WITHOUT_ROPE.format(depth=depth))
            verdicts = judge(field, check, target, wrong, target.paths[depth : depth + 1])
            refusals.append([not verdict.accepted for verdict in verdicts])
            print(f"No RoPE at depth {depth}:", *(verdict.reason for verdict in verdicts), sep="\n  ", flush=True)
    by_outputs, by_calls = map(sum, zip(*refusals, strict=True))
    print(f"Of {len(refusals)} depths, the outputs refuse {by_outputs} and the calls refuse {by_calls}.")


if __name__ == "__main__":
    main()
