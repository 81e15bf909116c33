"""Targets and small candidates for the models in `export_models`, and packages made of them."""

import importlib
import sys
import uuid

import export_models as models
import torch

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.export.package import render_package, write_package
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Call
from kernelgrove.core.types import Finish, Target

MERGING = """\
import torch


def merge(*weights):
    for weight, part in zip(weights, torch.cat(weights).split([len(weight) for weight in weights])):
        weight.data = part


def merged(first, *others):
    if torch.compiler.is_compiling():
        return torch.cat([first, *others])
    # No check that they are adjacent, so that a `prepare` which the runtime left out shows as an error.
    return first.as_strided((len(first) + sum(map(len, others)), first.shape[1]), first.stride())
"""

BLOCK = Candidate(
    """\
import torch.nn.functional as F

from .kernels.merging import merge, merged


def prepare(self):
    merge(self.gate.weight, self.up.weight)


def forward(self, x):
    h = F.rms_norm(x, (16,), self.norm.weight, 1e-6)
    gate, up = F.linear(h, merged(self.gate.weight, self.up.weight)).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, self.down.weight) / (1 + self.index)
""",
    {"merging.py": MERGING},
)

NORM = Candidate(
    "import torch.nn.functional as F\n\n\ndef forward(self, x):\n    return F.rms_norm(x, (16,), self.weight, 1e-6)\n"
)


def target(name, model, paths, calls):
    modules = [model.get_submodule(path) for path in paths]
    guards = describe_guards(modules, calls)
    return Target(name, type(modules[0]).__name__, tuple(paths), "", "", "", guards, len(paths), 1, 0.1, 0.5, 0.5)


def calls_of(*shapes, device="cpu"):
    return [Call((torch.randn(*shape, device=device),)) for shape in shapes]


def block_target(device="cpu"):
    """Batch size and length are free."""
    calls = calls_of((2, 5, 16), (3, 7, 16), (1, 1, 16), device=device)
    return target("block", models.stack().to(device), ["blocks.0", "blocks.1"], calls)


def norm_target():
    return target("norm", models.stack(), ["norm"], calls_of((2, 5, 16)))


def written(folder, winners, finish=None):
    """Writes a package under a name of its own, and gives its folder."""
    package = folder / f"fast_{uuid.uuid4().hex[:8]}"
    write_package(render_package(winners, finish or Finish()), package)
    return package


def imported(folder, winners, finish=None):
    package = written(folder, winners, finish)
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module(package.name)
    finally:
        sys.path.remove(str(folder))
