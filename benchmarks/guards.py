"""What an exported package's guards add to a call, in microseconds: python benchmarks/guards.py

Each candidate does nothing, so the time is that of the guards and the counting alone.
"""

import importlib
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import BertConfig, BertModel, LlamaConfig, LlamaModel

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.export.package import render_package, write_package
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Call
from kernelgrove.core.runtime._facts import Survey
from kernelgrove.core.runtime._watch import has_changed, watch
from kernelgrove.core.types import Target

NOTHING = Candidate("def forward(self, *args, **kwargs):\n    pass\n")
SMALL: dict[str, Any] = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 12, "vocab_size": 64}


def microseconds(step: Callable[[], object], calls: int = 30) -> float:
    return 1e6 * min(timeit.repeat(step, number=calls, repeat=1000)) / calls


def one_target(model: nn.Module, path: str, name: str, folder: Path) -> float:
    module, calls = model.get_submodule(path), list[Call]()
    with module.register_forward_pre_hook(lambda _, *call: calls.append(Call(*call)), with_kwargs=True):
        for shape in ((2, 8), (3, 5)):
            model(torch.randint(64, shape))
    target = Target(name, "", (path,), "", "", "", describe_guards([module], calls), 1, 0, 0, 0, 0)
    write_package(render_package([(target, NOTHING)]), folder / name)
    package = importlib.import_module(name)
    forward, args, kwargs = package.apply(module).forward, calls[0].args, calls[0].kwargs
    bare = importlib.import_module(f"{name}.{name}").forward
    taken = microseconds(lambda: forward(*args, **kwargs)) - microseconds(lambda: bare(module, *args, **kwargs))
    if (stats := package.stats(module))["fallen_back"]:
        raise SystemExit(f"The guards refused the call: {stats['reasons']}")
    package.remove(module)
    return taken


@torch.no_grad()
def main() -> None:
    llama = LlamaModel(LlamaConfig(num_hidden_layers=1, **SMALL)).eval()
    watcher = watch(Survey(BertModel(BertConfig(num_hidden_layers=12, **SMALL)).eval()), everything=True)
    with tempfile.TemporaryDirectory() as folder:
        sys.path.insert(0, folder)
        print(f"RMSNorm              {one_target(llama, 'norm', 'guarded_norm', Path(folder)):6.1f} us")
        print(f"Llama decoder layer  {one_target(llama, 'layers.0', 'guarded_layer', Path(folder)):6.1f} us")
    print(f"All of a 12-layer BERT, beside its graph's replay  {microseconds(lambda: has_changed(watcher), 2):.0f} us")


if __name__ == "__main__":
    main()
