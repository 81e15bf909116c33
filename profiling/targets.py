"""Chooses the groups of calls that become targets, and records real calls of each."""

from collections.abc import Iterator, Sequence

from torch import nn

from kernelgrove.core.guards import call_kind, describe_guards
from kernelgrove.core.recording import Call, Recording, clone, tensors
from kernelgrove.core.tape.printer import print_tape
from kernelgrove.core.tape.record import record
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.groups import Group
from kernelgrove.profiling.observe import watch

SMALLEST_SHARE = 0.004
MOST_TARGETS = 24
_CALLS_PER_INPUT = 3


def choose_targets(workload: Workload, groups: Sequence[Group], total_ms: float) -> Iterator[tuple[Group, Recording]]:
    """The outermost modules that are not stacks of layers, and inside those that the tape cannot hold, their parts."""
    model, room = workload.model, MOST_TARGETS
    pending = [group for group in groups if not _is_stack(group, model)]
    while room and (pending := [group for group in pending if group.ms >= SMALLEST_SHARE * total_ms]):
        outermost = [
            g for g in pending if not any(_paths_in(g, other) for other in pending if other is not g)
        ] or pending
        level = sorted(outermost, key=lambda group: -group.ms)[:room]
        pending = [group for group in pending if group not in outermost]
        for group, recording in zip(level, _record_calls(workload, level, groups), strict=True):
            if recording is None:
                continue
            if _fits_tape(recording):
                for other in pending:
                    for path in _paths_in(other, group):
                        del other.times[path]
            elif not group.paths[0] and pending:
                continue  # A whole model that the tape cannot hold is too much for one edit.
            room -= 1
            yield group, recording


def _paths_in(inner: Group, outer: Group) -> list[str]:
    prefixes = tuple(f"{path}.".lstrip(".") for path in outer.paths)
    return [path for path in inner.paths if path.startswith(prefixes) and path not in outer.times]


def _is_stack(group: Group, model: nn.Module) -> bool:
    """Whether it holds a list of layers of one class. A block that the model repeats is a layer, whatever it holds."""
    module = model.get_submodule(group.paths[0])
    if len(group.paths) > 1 and not isinstance(module, nn.Sequential):
        return False
    for part in module.modules():
        if isinstance(part, nn.ModuleList | nn.Sequential | nn.ModuleDict):
            layers = [type(child) for child in part.children() if child._modules and type(child) is not nn.Sequential]
            if len(set(layers)) < len(layers):
                return True
    return False


def _fits_tape(recording: Recording) -> bool:
    try:
        print_tape(record(recording), "")
    except Exception:  # Mostly `Untapeable`. Whatever else a stranger's code provokes must not end the run.
        return False
    return True


def _record_calls(workload: Workload, level: Sequence[Group], groups: Sequence[Group]) -> Iterator[Recording | None]:
    """The first module of each group, with its calls at each distinct size. None if these cannot be copied."""
    model = workload.model
    named: dict[Group, list[Call]] = {group: [] for group in level}
    unseen: dict[Group, list[Call]] = {group: [] for group in level}
    sizes: set[tuple[Group, object]] = set()
    uncopied: set[Group] = set()
    for number, inputs in enumerate((*workload.calls, *workload.unseen)):
        kept = named if number < len(workload.calls) else unseen
        room = dict.fromkeys(level, _CALLS_PER_INPUT)

        def keep(path: str, call: Call, kept: dict[Group, list[Call]] = kept, room: dict[Group, int] = room) -> None:
            kind = call_kind(model.get_submodule(path), call)
            rivals = [group for group in groups if path in group.times and group.kind == kind]
            group = min(rivals, key=lambda rival: rival.distance(call), default=None)
            key = group, tuple(tensor.shape for _, tensor in tensors(call))
            if group and room.get(group) and path == group.paths[0] and key not in sizes:
                sizes.add(key)  # type: ignore[arg-type]
                room[group] -= 1
                try:
                    kept[group].append(clone(call))
                except (TypeError, RuntimeError):
                    uncopied.add(group)

        watch(workload, inputs, keep, paths={group.paths[0] for group in level})
    for group in level:
        if group in uncopied or not named[group]:
            yield None
            continue
        modules = [model.get_submodule(path) for path in group.paths]
        indices = describe_guards(modules, named[group])["indices"]
        yield Recording(modules[0], tuple(named[group]), tuple(unseen[group]), tuple(indices))
