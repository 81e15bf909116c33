"""Jobs that say whether a mutant behaves differently, and what plain `allclose` makes of it.

They share no input and no tolerance with the verifier.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.recording import Call, Recording, clone, save
from kernelgrove.core.types import Target
from kernelgrove.core.verify.poison import Poisoned
from kernelgrove.profiling.simulator import MemoryFault, interpreting
from kernelgrove.search.playbook.library import files, with_kernels

from .faults import mutants
from .problems import PROBLEMS

_SCALES_AND_OFFSETS = ((1, 0), (3, 1), (0.003, 0), (40, 0), (1, 15), (2, -110))


def targets(folder: Path) -> dict[str, tuple[Target, Candidate]]:
    made = {}
    for index, (name, problem) in enumerate(PROBLEMS.items()):
        module, call = _build(name)
        save(Recording(module, (call,)), file := folder / f"{index}.pt")
        target = Target("operator", name, ("",), "", "", str(file), describe_guards([module], [call]), 1, 1, 0, 1, 1)
        made[name] = target, with_kernels(problem.source)
    return made


def plant(names: list[str]) -> list[tuple[str, str, str, str]]:
    return [(name, *mutant) for name in names for mutant in mutants(files()[name])]


def behaviour(name: str, right: Candidate, mutant: Candidate, folder: Path) -> str:
    """`values` if on some input its error is ten times the right kernel's and more than two roundings."""
    good, bad = _forward(right, folder, "right"), _forward(mutant, folder, "mutant")
    with interpreting(), torch.no_grad(), Poisoned():
        for module, call in _varied(name):
            wide_module, wide_call = clone((module, call), Tensor.double)
            exact = wide_call.into(wide_module)
            try:
                error = _error(clone(call).into(bad, module), exact)
            except MemoryFault:
                return "memory"
            except Exception:
                return "invalid"
            least = 2 * max(torch.finfo(PROBLEMS[name].dtype).eps, 1e-5)
            if not error <= least and not error <= 10 * _error(call.into(good, module), exact):
                return "values"
    return "same"


def is_allclose(name: str, mutant: Candidate, folder: Path) -> bool:
    """As benchmarks check: five draws of the sample input, the initial weights, and no look at memory."""
    forward, tolerance = _forward(mutant, folder, "mutant"), 1e-4 if PROBLEMS[name].dtype == torch.float32 else 1e-2
    with interpreting(check_memory=False), torch.no_grad():
        for module, call in (_build(name, seed) for seed in range(5)):
            pairs = zip(tree_leaves(call.into(module)), tree_leaves(call.into(forward, module)), strict=True)
            if not all(torch.allclose(ours, theirs, tolerance, tolerance) for theirs, ours in pairs):
                return False
    return True


def _build(name: str, seed: int = 0) -> tuple[nn.Module, Call]:
    torch.manual_seed(seed)
    problem = PROBLEMS[name]
    return problem.module().to(problem.dtype).eval(), clone(Call(problem.inputs()), lambda flat: flat.to(problem.dtype))


def _varied(name: str) -> Iterator[tuple[nn.Module, Call]]:
    for seed, (scale, offset) in enumerate(_SCALES_AND_OFFSETS):
        module, call = _build(name, seed)
        for weight in module.parameters():
            weight.uniform_(-2, 2)
        for tensor in call.args[: 2 if len(call.args) == 2 else 1]:
            tensor.mul_(scale).add_(offset)
        yield module, call


def _error(result: Any, exact: Any) -> float:
    pairs = zip(tree_leaves(result), tree_leaves(exact), strict=True)
    return float(torch.stack([(ours - truth).abs().max() / (truth.abs().max() + 1e-30) for ours, truth in pairs]).max())


def _forward(candidate: Candidate, folder: Path, package: str) -> Callable[..., Any]:
    (folder / package / "kernels").mkdir(parents=True)
    (folder / package / "__init__.py").write_text(candidate.source)
    for file, text in candidate.kernels.items():
        (folder / package / "kernels" / file).write_text(text)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    return importlib.import_module(package).forward
