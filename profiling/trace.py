"""The first job of a run: load the workload, find where its time goes, and save its targets. It runs in a worker."""

import re
import site
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from pickle import PicklingError

import torch

from kernelgrove.core import recording
from kernelgrove.core.errors import BadInput
from kernelgrove.core.guards import describe_guards
from kernelgrove.core.outline import outline_of, source_of
from kernelgrove.core.recording import Recording
from kernelgrove.core.types import Device, Settings, Snapshot, Target, Trace
from kernelgrove.core.workload import Workload, load_workload
from kernelgrove.profiling.groups import Group, find_groups
from kernelgrove.profiling.lock import device_lock
from kernelgrove.profiling.observe import call_times, summed
from kernelgrove.profiling.roofline import floor_ms, measure_device
from kernelgrove.profiling.targets import choose_targets
from kernelgrove.profiling.training import step_ms

_WORD = re.compile(r"[A-Z][a-z]{1,2}[A-Z](?=[A-Z][a-z]|$)|[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*[a-z]?(?![a-z])|\d+")
"""Of a class's name, such as ViT, MLP or Qwen3."""


def trace(settings: Settings, folder: Path) -> Trace:
    path_before, modules_before = set(sys.path), set(sys.modules)
    name = choose_device(settings.device)
    workload = load_workload(settings.workload, name, settings.seed, settings.free)
    snapshot = _save(workload, folder, [p for p in sys.path if p not in path_before], set(sys.modules) - modules_before)
    device = measure_device(name, _main_dtype(workload))
    with device_lock(device):
        times, total_ms = call_times(workload)
        whole_ms = step_ms(workload, workload.calls[0], name) if workload.training else total_ms
    targets: list[Target] = []
    groups = [group for group in find_groups(workload, times) if not settings.start or group.paths == [""]]
    for group, recorded in choose_targets(workload, groups, total_ms):
        file = folder / f"{_name(recorded, targets)}.pt"
        recording.save(recorded, file)
        targets.append(_target(workload, group, recorded, file, device, whole_ms))
    return Trace(device, snapshot, tuple(sorted(targets, key=lambda t: -t.worth)), summed(times, total_ms))


def choose_device(wanted: str) -> str:
    name = {"auto": "cuda:0" if torch.cuda.is_available() else "cpu", "cuda": "cuda:0"}.get(wanted, wanted)
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise BadInput(f"This machine has no device {wanted!r}. It has {', '.join(present)}.")
    if name != "cpu":
        torch.cuda.set_device(name)
    return name


def _target(workload: Workload, group: Group, recorded: Recording, file: Path, device: Device, total: float) -> Target:
    eager_ms = group.ms / group.calls
    if workload.training:
        with device_lock(device):
            eager_ms = step_ms(lambda call: call.into(recorded.module), recorded.calls[0], device.name)
    share = min(eager_ms * group.calls / total, 1)
    floor = min(floor_ms(recorded, device), eager_ms)
    return Target(
        name=file.stem,
        class_name=type(recorded.module).__name__,
        paths=tuple(group.paths),
        source=source_of(recorded.module),
        outline=outline_of(recorded),
        recording=str(file),
        guards=describe_guards([recorded.module], recorded.calls, recorded.unseen)
        | {"indices": list(recorded.indices)},
        calls=group.calls,
        eager_ms=eager_ms,
        floor_ms=floor,
        share=share,
        worth=share * (1 - floor / eager_ms),
        borrowed=_borrowed(workload.model, group.paths),
    )


def _borrowed(model: torch.nn.Module, paths: list[str]) -> tuple[str, ...]:
    names = {part: name for name, part in model.named_modules()}
    held = [pair for path in paths for pair in model.get_submodule(path).named_modules(prefix=path)]
    return tuple(sorted({names[part] for _, part in held} - {name for name, _ in held}))


def _name(recorded: Recording, others: list[Target]) -> str:
    words = _WORD.findall(type(recorded.module).__name__)
    name = "_".join(words).lower().lstrip("0123456789_") or "module"
    taken = {other.name for other in others}
    return next(n for n in (name, *(f"{name}_{i}" for i in range(2, len(taken) + 3))) if n not in taken)


def _main_dtype(workload: Workload) -> torch.dtype:
    amounts: Counter[torch.dtype] = Counter({torch.float32: 0})
    for _, tensor in recording.tensors((list(workload.model.parameters()), workload.calls[0])):
        amounts[tensor.dtype] += tensor.numel() * tensor.is_floating_point()
    return amounts.most_common(1)[0][0]


def _save(workload: Workload, folder: Path, search_path: list[str], imported: set[str]) -> Snapshot:
    file = folder / "the-workload.pt"
    try:
        recording.save(workload, file)
    except (TypeError, RuntimeError, PicklingError) as error:
        raise BadInput(f"The model and its inputs cannot be copied to a worker: {error}") from error
    installed = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    files = {
        name: vars(module).get("__file__") for name in imported if hasattr(module := sys.modules[name], "__dict__")
    }
    own = {
        name: path for name, path in files.items() if path and Path(path).is_file() and not path.startswith(installed)
    }
    classes = {type(module).__module__ for module in workload.model.modules()}
    libraries = [name for name in sorted(classes & imported) if name not in own and files.get(name)]
    code = [path for name, path in own.items() if not name.startswith("kernelgrove.")]
    return Snapshot(str(file), tuple(dict.fromkeys(search_path)), tuple(sorted(code)), tuple(libraries))
