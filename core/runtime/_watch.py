"""Tells in microseconds whether a module has changed, so that its facts are gathered again only when it has."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import assert_size_stride

from ._facts import BOOKKEEPING, Survey, is_ordinary
from ._generated import Function
from ._values import is_plain, tensors_in


def watch(survey: Survey, everything: bool = False) -> Callable[[], bool | None]:
    """A function that is true, or raises, once something behind the facts has changed, or any attribute at all.

    It keeps no weight alive, and does not mind changes to the weights' values.
    """
    lines = Function()
    modules = list(dict.fromkeys(survey.modules.values()))
    for module in modules:
        _structure(lines, module, is_root=module is modules[0])
    for kind in dict.fromkeys(map(type, modules)):
        if "forward" not in vars(kind):
            lines.refuse(f"'forward' in {lines.name(vars(kind))}")
    for kind, name in survey.code.methods:
        _entry(lines, survey.code.scope_of(kind), name)
    attributes = [(survey.modules[path], name) for path, name in survey.attributes]
    settings = dict(survey.settings)
    if everything:
        unread = BOOKKEEPING | {"generate"}  # That calls the model, and is no part of a call.
        attributes += [(module, name) for module in modules for name in vars(module) if name not in unread]
    for module, name in dict.fromkeys(attributes):
        if name in vars(module):
            _entry(lines, vars(module), name)
        else:
            lines.refuse(
                f"{lines.attribute(lines.name(type(module)), name)} is not {lines.name(getattr(module, name))}"
            )
    for holder in settings.values():
        _fields(lines, getattr(holder, "__dict__", {}))
    for scope, name in survey.code.bindings:
        if isinstance(scope, dict) and scope[name] is not scope[name]:  # It makes an instance of what it holds.
            lines.refuse(f"dict.get({lines.name(scope)}, {name!r}) is not {lines.name(dict.get(scope, name))}")
        else:
            _entry(lines, scope, name)
    return lines.build()


def _structure(lines: Function, module: nn.Module, is_root: bool) -> None:
    lines.refuse(f"type({lines.name(module)}) is not {lines.name(type(module))}")
    # Most ways to change a module add an entry: a new attribute, `forward` on the instance, a hook, a child.
    hooks = [] if is_root else [module._forward_hooks, module._forward_pre_hooks]
    holders: list[Any] = [module._modules, module._parameters, module._buffers, *hooks]
    _sizes(lines, [vars(module), *holders])
    if "forward" in vars(module) and not is_root:
        _entry(lines, vars(module), "forward")
    if hasattr(type(module), "__iter__"):  # Some containers renumber their children into a new dict.
        _entry(lines, vars(module), "_modules", by_identity=True)
    for holder in holders:
        for name in holder:
            _entry(lines, holder, name)


def _sizes(lines: Function, holders: Iterable[Any]) -> None:
    sizes = [f"len({lines.name(holder)}) != {len(holder)}" if holder else lines.name(holder) for holder in holders]
    lines.refuse(" or ".join(sizes))


def _fields(lines: Function, fields: dict[str, Any]) -> None:
    if tensors_in(fields, depth=2):
        _sizes(lines, [fields])
        for name in fields:
            _entry(lines, fields, name)
    else:
        kept = {name: copy.deepcopy(value) if is_plain(value) else value for name, value in fields.items()}
        lines.refuse(f"{lines.name(fields)} != {lines.name(kept)}")


def _entry(lines: Function, holder: Any, key: Any, by_identity: bool = False) -> None:
    value, entry = holder[key], f"{lines.name(holder)}[{lines.literal(key)}]"
    if isinstance(value, torch.Tensor) and is_ordinary(value):
        _tensor(lines, lines.local(entry), value)
    elif isinstance(value, list | dict | set) and is_plain(value) and not by_identity:
        lines.refuse(f"{entry} != {lines.name(copy.deepcopy(value))}")
    else:
        lines.refuse(f"{entry} is not {lines.name(value)}")
        if isinstance(value, tuple | list | dict) and not by_identity and tensors_in(value, depth=3):
            _sizes(lines, [value])
            for at in value if isinstance(value, dict) else range(len(value)):
                _entry(lines, value, at)


def _tensor(lines: Function, tensor: str, value: torch.Tensor) -> None:
    shape, strides = tuple(value.shape), value.stride()
    lines.refuse(f"{tensor}.data_ptr() != {value.data_ptr()} or {tensor}.dtype is not {lines.name(value.dtype)}")
    # Inductor's check takes a third of the time. It passes any empty tensor, which the address has ruled out,
    # and any stride of a size of 1, as `is_contiguous` does.
    if value.data_ptr() and (value.is_contiguous() or 1 not in shape):
        lines.run(f"{lines.name(assert_size_stride)}({tensor}, {shape}, {strides})")
    else:
        lines.refuse(f"{tensor}.shape != {shape} or {tensor}.stride() != {strides}")


def has_changed(watcher: Callable[[], bool | None]) -> bool:
    try:
        return bool(watcher())
    except Exception:  # Something that it watches is gone, or is now of another kind.
        return True
