"""What a candidate may take for granted about a module: its classes, code, plain attributes and weights' kinds."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ._code import COMPUTED, Code, is_builtin, mentions, names_in_torch, unwrapped
from ._hashes import bytecode, hashes, source
from ._values import Fact, as_fact, as_text, is_plain

REPLICATE, GET_STATE = "_replicate_for_data_parallel", "__getstate__"
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"forward", "_compiled_call_impl", REPLICATE, GET_STATE}
"""What torch keeps in every module."""
_FUNCTIONAL = vars(nn.functional)


def module_facts(module: nn.Module) -> dict[str, Fact]:
    """An attribute's key is its path, such as `self_attn.layer_idx`. Every other key has a colon in it."""
    survey = Survey(module)
    return survey.facts | survey.sources


class Survey:
    """The facts of a module and its submodules, and where each was found."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = dict(root.named_modules(remove_duplicate=False))
        self.code = Code()
        known = -1
        while known < len(self.code.functions):  # Code names attributes, which may hold or select more code.
            known = len(self.code.functions)
            self.facts: dict[str, Fact] = {}
            self.attributes: list[tuple[str, str]] = []
            """The module's path and the attribute's name."""
            self.settings: dict[int, Any] = {}
            """Objects such as configs whose fields are read, by id."""
            self.values: dict[str, Any] = {}
            """The numbers, strings and flags among the facts, by path."""
            self._visit()
        self.facts |= {f"bytecode:{name}": text for name, text in hashes(self.code.functions, bytecode).items()}

    @functools.cached_property
    def sources(self) -> dict[str, Fact]:
        return {f"source:{name}": text for name, text in hashes(self.code.functions, source).items()}

    def _visit(self) -> None:
        in_torch = {kind: names_in_torch(kind) for kind in dict.fromkeys(map(type, self.modules.values()))}
        helpers = {kind: _private_methods(kind, names) for kind, names in in_torch.items()}
        for kind in in_torch:
            self.code.follow_methods(kind, {"forward", "__call__"} | self.code.names_read("self") | helpers[kind])
        names = self.code.names_read("self") - BOOKKEEPING
        for path, module in self.modules.items():
            self._module(path, module, names | helpers[type(module)])
        called = self.code.names_read("F").union(self.code.names_read("functional"), *in_torch.values())
        for name in sorted(called & _FUNCTIONAL.keys()):
            self._functional(name)
        choices = {fact for fact in self.values.values() if isinstance(fact, str)}
        for registry in {id(registry): registry for registry in self.code.registries}.values():
            for key in choices:
                if key in registry and callable(registry[key]):
                    self.code.follow(registry[key])
                    self.code.bindings.append((registry, key))

    def _functional(self, name: str) -> None:
        """Libraries put their own attention or convolution in torch's place, and a kernel would go around it."""
        if name.islower() and callable(function := _FUNCTIONAL[name]):
            self.code.bindings.append((_FUNCTIONAL, name))
            self.code.follow(function)
            if not str(getattr(function, "__module__", "")).startswith("torch"):
                self.facts[f"replacement:torch.nn.functional.{name}"] = _callable_name(function)

    def _module(self, path: str, module: nn.Module, read: set[str]) -> None:
        kind, prefix = type(module), f"{path}." if path else ""
        self.facts[f"class:{path}"] = class_name(kind)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                self._tensor(prefix + name, tensor)
        if len(module._modules) > 1 and hasattr(kind, "__iter__"):
            self.facts[f"order:{path}"] = as_text(list(module._modules))
        bases = [base for base in kind.__mro__ if base not in (nn.Module, object)]
        is_read_by_torch = any(base.__module__.startswith("torch.nn.") for base in bases)
        inherited = {name: vars(base)[name] for base in reversed(bases) for name in vars(base).keys() & read}
        inherited = {name: value for name, value in inherited.items() if not hasattr(value, "__get__")}
        for name, value in (inherited | vars(module)).items():
            # Numbers count even if no read was seen, since a computed name can hide one.
            is_public = not name.startswith("_") and (is_read_by_torch or isinstance(value, int | float))
            if name not in BOOKKEEPING and (name in read or is_public):
                self.attributes.append((path, name))
                self._value(prefix + name, value)

    def _tensor(self, key: str, tensor: torch.Tensor) -> None:
        if not is_ordinary(tensor):
            self.facts[f"shape:{key}"] = f"a {type(tensor).__name__} that is not dense"
            return
        self.facts[f"shape:{key}"] = as_text(tensor.shape)
        self.facts[f"dtype:{key}"] = f"{dtype_name(tensor.dtype)} on {tensor.device.type}"
        self.facts[f"layout:{key}"] = layout(tensor)

    def _value(self, key: str, value: Any, depth: int = 3) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(key, value)
        elif is_plain(value):
            if value == "batched_mm" and "._experts_implementation" in key:
                value = "grouped_mm"  # They compute the same, and `generate` switches between them as it goes.
            if isinstance(value, dict):
                value = {name: item for name, item in value.items() if not self._is_private_field(value, name)}
            self.facts[key] = as_fact(value)
            if value is None or type(value) in (bool, int, float, str):
                self.values[key] = value
        elif _is_function(value):
            self.facts[key] = _callable_name(value)
            self.code.follow(value)
        else:
            self.facts[key] = f"a {class_name(type(value))}"
            for name, item in self._parts(value, key.rpartition(".")[2]) if depth else ():
                self._value(f"{key}{name}", item, depth - 1)

    def _is_private_field(self, config: dict[Any, Any], name: Any) -> bool:
        """A config that is a dict may note where it was loaded from, or list names in one process's order of hashes."""
        is_field = name in getattr(config, "__dict__", ()) and name.startswith("_")
        return is_field and not any(mentions(function.__code__, name) for function in self.code.functions)

    def _parts(self, value: Any, known_as: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, tuple | list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"[{at!r}]", item) for at, item in items if is_plain(at))
            return
        self.settings[id(value)] = value
        names = self.code.names_read(known_as)
        if COMPUTED in names:  # Such reads choose among flags, as `getattr(config, f"output_{kind}")` does.
            names |= {name for name, item in getattr(value, "__dict__", {}).items() if isinstance(item, bool)}
        self.code.follow_methods(type(value), names | {"__call__", "forward"})
        for name in sorted(names):
            item = getattr(value, name, ...)
            if item is not ... and not inspect.ismethod(item) and not inspect.isbuiltin(item):
                yield f".{name}", item


def difference(guards: Mapping[str, Any], survey: Survey, ignoring: tuple[str, ...] = ()) -> str | None:
    """The first way in which a module is not the one that was verified, if there is any."""
    expected, found = guards["facts"], survey.facts
    for key in sorted(expected.keys() | found.keys(), key=_most_telling_first):
        kind, _, name = key.rpartition(":")
        was, now = expected.get(key, "absent"), found.get(key, "absent")
        if was == now or kind == "source" or (kind or name.rpartition(".")[2]) in ignoring:
            continue
        if key in guards["indices"] and type(now) is int:
            continue
        if kind == "bytecode":
            if (text := expected.get(f"source:{name}")) and text == survey.sources.get(f"source:{name}"):
                continue
            return f"the source of {name}, or a constant that it reads, has changed: optimize the model again"
        if name.rpartition(".")[2] == "training" and now:
            return "the model is in training mode: call model.eval()"
        what = f"the {kind} of {name or 'the module'}" if kind else name
        return f"{what} is {now}, and was verified as {was}"
    return None


def _private_methods(kind: type, names: set[str]) -> set[str]:
    return {name for name in names if re.match("_[^_]", name) and callable(getattr(kind, name, None))}


def _most_telling_first(key: str) -> tuple[int, str]:
    return {"class": 0, "shape": 1, "bytecode": 3}.get(key.partition(":")[0], 2), key


def is_ordinary(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested


def layout(tensor: torch.Tensor) -> str:
    return "contiguous" if tensor.is_contiguous() else f"strides {as_text(tensor.stride())}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def class_name(kind: type) -> str:
    """Without its module, which depends on how the user's file was imported."""
    return f"torch.{kind.__name__}" if kind.__module__.startswith("torch.") else kind.__name__


def _is_function(value: Any) -> bool:
    """As opposed to an object with fields of its own, which may be callable too."""
    is_simple = inspect.isroutine(value) or inspect.isclass(value) or is_builtin(type(value).__module__)
    return callable(value) and is_simple and not isinstance(value, nn.Module)


def _callable_name(value: Any) -> str:
    value = unwrapped(value) or value
    if isinstance(value, functools.partial):
        given = [*enumerate(value.args), *value.keywords.items()]
        return _callable_name(value.func) + as_text({at: item for at, item in given if is_plain(item)})
    name = getattr(value, "__name__", None) or type(value).__name__
    return f"{value.__module__}.{name}" if is_builtin(getattr(value, "__module__", None)) else str(name)
