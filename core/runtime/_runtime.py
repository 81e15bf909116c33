"""Puts the kernels into a model, takes them out again, and says how its calls went."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from ._facts import class_name
from ._patch import Patch
from ._stand_in import StandIn
from ._tally import Tally
from ._target import Target

SWITCH = "KERNELGROVE_DISABLE"


def install(
    model: nn.Module, targets: Sequence[Target], finish: Callable[[nn.Module, Tally], StandIn] | None = None
) -> None:
    """Patches the modules that the targets fit, and then puts `finish` around the whole call."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"apply() takes a torch.nn.Module, not {type(model).__name__}")
    if os.environ.get(SWITCH, "") not in ("", "0"):
        return
    model = getattr(model, "_orig_mod", model)  # What torch.compile(model) wraps.
    tally = next((stand_in.tally for stand_in in stand_ins(model)), Tally())
    found = _places(model, targets)
    for path, fitting in found.items():
        module = model.get_submodule(path)
        if not any(_own_stand_ins(module)):
            remove(module)
            vars(module)["forward"] = Patch(module, fitting, tally)
            tally.patches += 1
    if targets and not found:
        kinds = " or ".join(dict.fromkeys(target.kind for target in targets))
        tally.warn(f"no kernel was applied, because the model has no {kinds} like the one that was verified")
    for whole in _wholes(model):
        if finish and all(isinstance(stand_in, Patch) for stand_in in _own_stand_ins(whole)):
            vars(whole)["forward"] = finish(whole, tally)
    for stand_in in stand_ins(model):
        stand_in.refresh()


def remove(model: nn.Module) -> None:
    """Restores the model: its own `forward` methods, and weights with their own storage and strides."""
    for stand_in in list(stand_ins(model)):
        stand_in.remove()


def stats(model: nn.Module) -> dict[str, Any]:
    """Calls of patched modules since `apply`: how many a kernel served, how many fell back, and why."""
    found = list(stand_ins(model))
    patches = [stand_in for stand_in in found if isinstance(stand_in, Patch)]
    for patch in patches:
        patch.settle()
    tallies = {stand_in.tally for stand_in in found}
    served = sum((tally.served for tally in tallies), Counter[str]())
    reasons = sum((tally.reasons for tally in tallies), Counter[str]())
    return {
        "patched": len(patches),
        "served": served.total(),
        "fallen_back": reasons.total(),
        "reasons": dict(reasons.most_common()),
        "targets": dict(served),
        "whole_calls": dict(sum((tally.whole_calls for tally in tallies), Counter[str]())),
    }


def stand_ins(model: nn.Module) -> Iterator[StandIn]:
    for module in model.modules():
        yield from _own_stand_ins(module)


def _own_stand_ins(module: nn.Module) -> Iterator[StandIn]:
    forward = vars(module).get("forward")
    while isinstance(forward, StandIn) and forward.module is module:
        yield forward
        forward = forward.previous


def _wholes(model: nn.Module) -> list[nn.Module]:
    """The model, or its parts if it only holds them, as a `ModuleDict` does for a pipeline."""
    if type(model).forward is not nn.Module.forward or "forward" in vars(model):
        return [model]
    return [whole for child in model.children() for whole in _wholes(child)]


def _places(model: nn.Module, targets: Sequence[Target]) -> dict[str, list[Target]]:
    """The targets for each path. Of two that nest, the one that was verified there wins, or else the outer."""
    found: dict[str, list[Target]] = {}
    for target in targets:
        for path in target.find(model):
            found.setdefault(path, []).append(target)
    if not found and (alike := [target for target in targets if target.kind == class_name(type(model))]):
        return {"": alike}
    verified = [path for path, fitting in found.items() if any(path in target.paths for target in fitting)]
    kept = [path for path in found if path in verified or not any(_is_inside(other, path) for other in verified)]
    return {path: found[path] for path in kept if not any(_is_inside(path, other) for other in kept)}


def _is_inside(path: str, other: str) -> bool:
    return path != other and (not other or path.startswith(f"{other}."))
