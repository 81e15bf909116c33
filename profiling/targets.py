"""Chooses the groups of calls that become targets, and records real calls of each."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from kernelgrove.core.guards import call_kind, facts_and_indices
from kernelgrove.core.recording import Call, Recording, clone, tensors
from kernelgrove.core.runtime._values import holds_objects
from kernelgrove.core.tape.printer import print_tape
from kernelgrove.core.tape.record import record
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.groups import Group
from kernelgrove.profiling.observe import watch
from kernelgrove.profiling.training import find_losses, with_backward

SMALLEST_SHARE = 0.004
MOST_TARGETS = 24
_CALLS_PER_INPUT = 3
_FEW_MODULES = 16
_LARGEST_NETWORK = {"cpu": 100_000_000, "cuda": 300_000_000}
"""In parameters. Verifying a larger one whole, in float64, takes too long."""
_MOST_INSIDE_NETWORKS = 4
"""On a GPU, where each target compiles for many seconds, and the network's own edit covers its parts."""


def choose_targets(workload: Workload, groups: Sequence[Group], total_ms: float) -> Iterator[tuple[Group, Recording]]:
    """Layers, and the convolutional networks that hold them."""
    model, large = workload.model, [group for group in groups if group.ms >= SMALLEST_SHARE * total_ms]
    stacks = [group for group in large if _is_stack(group, model)]
    networks = list(_networks(workload, [group for group in stacks if _is_convolutional(group, model)], groups))
    yield from networks
    layers = [group for group in large if group not in stacks]
    room, holders = MOST_TARGETS - len(networks), [group for group, _ in networks]
    if holders and next(model.parameters()).is_cuda:
        inside = [layer for layer in layers if sum(len(_paths_in(layer, g)) for g in holders) == len(layer.paths)]
        layers, room = [layer for layer in layers if layer not in inside], room - _MOST_INSIDE_NETWORKS
        yield from _layers(workload, inside, groups, total_ms, _MOST_INSIDE_NETWORKS)
    yield from _layers(workload, layers, groups, total_ms, room)


def _networks(workload: Workload, pending: list[Group], groups: Sequence[Group]) -> Iterator[tuple[Group, Recording]]:
    """The outermost that the tape can hold. Inside one, images stay channels last, and fusion crosses modules."""
    room = MOST_TARGETS // 2
    while room and pending:
        level = sorted(_outermost(pending), key=lambda group: -group.ms)[:room]
        pending = [group for group in pending if group not in level]
        for group, recording in zip(level, _record_calls(workload, level, groups), strict=True):
            if recording and not _has_cache(recording.calls[0]) and _fits_tape(recording):
                pending = [other for other in pending if not _paths_in(other, group)]
                room -= 1
                yield group, recording


def _has_cache(call: Call) -> bool:
    """A model that writes about an image is searched by layer, as any language model is."""
    return holds_objects((call.args, call.kwargs))


def _layers(
    workload: Workload, pending: list[Group], groups: Sequence[Group], total_ms: float, room: int
) -> Iterator[tuple[Group, Recording]]:
    """The outermost modules, and inside those that the tape cannot hold, their parts."""
    while room and (pending := [group for group in pending if group.ms >= SMALLEST_SHARE * total_ms]):
        outermost = _outermost(pending)
        level = sorted(outermost, key=lambda group: -group.ms)[:room]
        pending = [group for group in pending if group not in outermost]
        for group, recording in zip(level, _record_calls(workload, level, groups), strict=True):
            if recording is None:
                continue
            if _fits_tape(recording):
                for other in () if _is_large_model(group, workload.model) else pending:
                    for path in _paths_in(other, group):
                        del other.times[path]
            elif not group.paths[0] and pending and not _fits_tape(recording, as_it_is=False):
                continue  # A whole model that the tape cannot hold is too much for one edit.
            room -= 1
            yield group, recording


def _outermost(groups: list[Group]) -> list[Group]:
    return [g for g in groups if not any(_paths_in(g, other) for other in groups if other is not g)] or groups


def _is_large_model(group: Group, model: nn.Module) -> bool:
    """Its parts stay targets too, so that a proposer has something smaller to work on."""
    return not group.paths[0] and len(list(model.modules())) > _FEW_MODULES


def _is_convolutional(group: Group, model: nn.Module) -> bool:
    """Whether it has filters for images, if only in a patch embedding, or nothing but filters for sequences."""
    weights = list(model.get_submodule(group.paths[0]).parameters())
    filters, matrices = ([weight for weight in weights if weight.ndim == rank] for rank in (4, 2))
    if not filters and (matrices or sum(weight.ndim == 3 for weight in weights) < 2):
        return False
    return sum(map(torch.numel, weights)) <= _LARGEST_NETWORK["cuda" if weights[0].is_cuda else "cpu"]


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


def _fits_tape(recording: Recording, as_it_is: bool = True) -> bool:
    """A tape with a lifted loop can be printed only once an entry has replaced that loop."""
    try:
        tape = record(recording)
        if as_it_is:
            print_tape(tape, "")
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
            if group and room.get(group) and path in _sources(group) and key not in sizes:
                sizes.add(key)  # type: ignore[arg-type]
                room[group] -= 1
                try:
                    kept[group].append(clone(call))
                except (TypeError, RuntimeError):
                    uncopied.add(group)

        watch(workload, inputs, keep, paths={path for group in level for path in _sources(group)})
    losses = find_losses(workload)
    for group in level:
        if group in uncopied or not named[group]:
            yield None
            continue
        modules = [model.get_submodule(path) for path in group.paths]
        _, indices = facts_and_indices(modules)
        recording = Recording(modules[0], *_without_openings(named[group], unseen[group]), tuple(indices))
        yield with_backward(recording, losses.get(group.paths[0]))


def _sources(group: Group) -> list[str]:
    """The modules whose calls are recorded. The rows of other experts show that their number is free."""
    return group.paths if group.shares_rows else group.paths[:1]


def _without_openings(named: list[Call], unseen: list[Call]) -> tuple[tuple[Call, ...], tuple[Call, ...]]:
    """A prompt of one token looks like a step, but fills an empty cache. The tape must hold what the steps do."""
    first, *later = [len(list(tensors(call))) for call in named]
    is_opening = len(later) > 1 and first < later[0] == later[1]
    kept = [[call for call in calls if not is_opening or len(list(tensors(call))) > first] for calls in (named, unseen)]
    return tuple(kept[0]), tuple(kept[1])
