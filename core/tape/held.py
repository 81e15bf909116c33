"""What a module and its arguments hold beside plain tensors: how that gets on the tape, is guarded, or changes."""

import inspect
import operator
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from kernelgrove.core.recording import Call
from kernelgrove.core.runtime._code import is_builtin
from kernelgrove.core.tape.graph import ITEM, Tape, is_tensor, notes, value
from kernelgrove.core.tape.printer import can_check_early
from kernelgrove.core.tape.recorder import Recorder
from kernelgrove.core.tape.spelling import is_literal
from kernelgrove.core.tape.stand_ins import Size, Spy


def guard_what_objects_held(tape: Tape) -> None:
    """The tape cannot see `is None`, and takes a tensor's dtype and rank for fixed, so all must be as they were.

    Replies of methods, and reads after a change, are checked where they are printed: a None there raises.
    """
    for node in list(tape.graph.nodes):
        if not notes(node).opaque or node.target not in (getattr, operator.getitem) or is_literal(value(node)):
            continue
        if not isinstance(value(node.args[0]), tuple) and (can_check_early(node) or not node.users):
            default = [None] * (node.target is getattr)
            again = tape.add(node, node.target, *node.args, *default, like=value(node))
            notes(again).opaque = notes(again).guarded = notes(node).guarded = True
            tape.guard(node, tape.add(node, operator.is_not, again, None))
            for name in ("dtype", "ndim") if is_tensor(node) else ():
                fact = tape.add(node, getattr, again, name)
                tape.guard(node, tape.add(node, operator.eq, fact, value(fact)))


def bind_held_tensors(recorder: Recorder, path: str, holder: Any) -> None:
    """Such as a table that the module has worked out once. The runtime guards the keys, shapes and dtypes."""
    for key, item in holder.items() if type(holder) is dict else enumerate(holder):
        if isinstance(item, torch.Tensor) and type(key) in (int, str) and id(item) not in recorder.known:
            recorder.bind(recorder.step("get_attr", f"{path}{ITEM}{key!r}"), item)


def guard_held_tensors(tape: Tape, is_grad_enabled: bool) -> None:
    """Modules go around such a table, and drop it, when gradients are on."""
    if held := [node for node in tape.graph.find_nodes(op="get_attr") if ITEM in node.target and node.users]:
        notes(mode := tape.add(held[0], torch.is_grad_enabled, like=is_grad_enabled)).opaque = True
        tape.guard(held[0], tape.add(held[0], operator.is_, mode, is_grad_enabled))


def all_held(root: nn.Module, call: Call) -> list[Any]:
    """Everything that the module and the call hold, and the tensors in the globals that each `forward` names."""
    forwards = dict.fromkeys(inspect.unwrap(type(module).forward) for module in root.modules())
    named = [f.__globals__.get(name) for f in forwards if inspect.isfunction(f) for name in f.__code__.co_names]
    own = [item for holder in (call.args, call.kwargs, *map(vars, root.modules())) for item in _held(holder)]
    return own + [item for item in _held(named) if issubclass(type(item), torch.Tensor)]


def _held(holder: Any, depth: int = 5) -> Iterator[Any]:
    """What lies in containers and plain objects, at any depth that matters."""
    kind = type(holder)  # `isinstance` would ask a stand-in.
    if issubclass(kind, dict):
        items = [*holder, *dict.values(holder)]
    elif issubclass(kind, (tuple, list, set, deque)):
        items = list(holder)
    elif kind in (Spy, Size) or callable(holder) or issubclass(kind, torch.Tensor):
        return
    else:
        is_own = kind is SimpleNamespace or not is_builtin(kind.__module__)
        items = list(getattr(holder, "__dict__", {}).values()) if is_own else []
    for item in items if depth else ():
        yield item
        yield from _held(item, depth - 1)
