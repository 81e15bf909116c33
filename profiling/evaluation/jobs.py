"""Jobs that keep no state: the judge, and the recording of a file given to `check`."""

from pathlib import Path

import torch
from safetensors import SafetensorError

from kernelgrove.core.errors import BadInput
from kernelgrove.core.recording import Recording, clone, save
from kernelgrove.core.types import Device, Verdict
from kernelgrove.core.verify import judge
from kernelgrove.core.verify.observe import Observation
from kernelgrove.core.verify.tolerance import Conditioning, compare
from kernelgrove.core.verify.trials import Trial
from kernelgrove.core.workload import as_call, blaming, import_file, seed_everything
from kernelgrove.profiling.evaluation.loading import build
from kernelgrove.profiling.roofline import measure_device
from kernelgrove.profiling.trace import choose_device


def warm(device: str) -> None:
    """Starts CUDA and loads the judge's kernels, which its first verdict would do while it holds the lock."""
    ones = torch.ones(16, 16, device=device)
    compare("", ones.bfloat16(), ones, ones.bfloat16())


def rule(actual: Path, expected: Path, conditioning: Path | None, trial: Trial, device: str) -> tuple[Verdict, bool]:
    try:
        seen = Observation.load(actual, device)
    except (SafetensorError, ValueError, KeyError, TypeError):
        return Verdict(False, "the process left a result that cannot be read"), False
    measured = Observation.load(conditioning, device).tensors if conditioning else {}
    are_alike = trial.values in ("above", "below")
    each = {name: Conditioning(drift, jump, are_alike, usual) for name, (drift, jump, usual) in measured.items()}
    ruling = judge.judge(seen, Observation.load(expected, device), each)
    return ruling.verdict, ruling.may_be_unstable


def record(file: Path, device: str, to: Path) -> str:
    """Saves a KernelBench problem as a recording. Returns what is wrong with the file, if anything is."""
    try:
        module = import_file(file)
        if missing := [name for name in ("Model", "get_inputs") if not hasattr(module, name)]:
            raise BadInput(f"{file.name} does not define {' or '.join(missing)}.")
        with blaming(file, "building Model"):
            model = build(module.Model, module, device)
        with blaming(file, "making the inputs"):
            seed_everything(0)
            given = [module.get_inputs(), *getattr(module, "get_samples", list)()]
            calls = tuple(clone(as_call(inputs), lambda flat: flat.to(device, copy=True)) for inputs in given)
        with blaming(file, "running Model on its inputs"), torch.no_grad():
            clone(calls[0]).into(model)  # Lazy modules get their weights.
        with blaming(file, "saving Model"):
            save(Recording(model, calls), to)
    except BadInput as error:
        return str(error)
    return ""


def probe(wanted: str) -> Device:
    return measure_device(choose_device(wanted), torch.float32)
