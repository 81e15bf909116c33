"""Finds the Python code that a module runs, and the names that this code reads."""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from ._values import as_text, is_plain

# `x.dtype` and `x.to` say nothing of a config's `dtype` or a model's `to`.
_COMMON_NAMES = frozenset(dir(torch.Tensor)) | frozenset(dir(torch.nn.Module))

MASKING = "transformers.masking_utils"
"""A capture replaces this module's `is_tracing`, which must not count as a change to the model's code."""

COMPUTED = "*"
"""Among the names read, it stands for one that is computed at run time."""


class Chain(NamedTuple):
    """A read such as `self.config.eps`. A string that follows it may be a key, or an argument of `getattr`."""

    is_local: bool
    names: list[str]
    string: str | None = None


def is_builtin(module_name: str | None) -> bool:
    """Whether it belongs to torch or Python, whose code keeps its meaning from one version to the next."""
    top = (module_name or "").partition(".")[0]
    return top == "torch" or top in sys.stdlib_module_names


def unwrapped(function: Any) -> Any:
    """What a decorator, `torch.jit.script` or `triton.jit` was given, or None."""
    fields = getattr(function, "__dict__", {})
    if type(function).__module__.startswith("triton."):
        return fields.get("fn")
    return fields.get("__wrapped__") or fields.get("_torchdynamo_inline")


def mentions(code: CodeType, name: str) -> bool:
    """Whether the name is an attribute or a string anywhere in it."""
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return name in code.co_names or name in code.co_consts or any(mentions(item, name) for item in inner)


def names_in_torch(kind: type) -> set[str]:
    """What torch's own `forward` of this class names, also by way of its methods and of `torch.nn.functional`."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith("torch.nn.") and base is not torch.nn.Module]
    scopes = [*map(vars, bases), vars(torch.nn.functional)]
    found, new = set[str](), {"forward"}
    while new:
        found |= new
        functions = [scope[name] for scope in scopes for name in new if isinstance(scope.get(name), FunctionType)]
        new = {name for function in functions for name in function.__code__.co_names} - found
    return found


class Code:
    """The functions that can be reached from those given to `follow`."""

    def __init__(self) -> None:
        self.functions: dict[FunctionType, list[str]] = {}
        """Each with the defaults, globals and captured constants that it reads, as text."""
        self.bindings: list[tuple[Mapping[str, Any], str]] = []
        """Where those functions and constants were looked up."""
        self.methods: dict[tuple[type, str], None] = {}
        """The class and the name of each method that was followed, as an ordered set."""
        self.registries: list[Mapping[str, Any]] = []
        self._names: set[str] = set()
        self._owned: dict[str, set[str]] = {}
        self._scopes: dict[type, Mapping[str, Any]] = {}

    def scope_of(self, kind: type) -> Mapping[str, Any]:
        """Always the same object, unlike `vars(kind)`, so that no entry of it is watched twice."""
        return self._scopes.setdefault(kind, vars(kind))

    def names_read(self, owner: str) -> set[str]:
        """The attributes that may be read from an object that the code knows as `owner`, or by an alias."""
        names = (self._names - _COMMON_NAMES) | self._owned.get(owner, set())
        return {name for name in names if not name.startswith("__")}

    def follow_methods(self, kind: type, names: Iterable[str]) -> None:
        for base in kind.__mro__:
            for name in vars(base).keys() & names:
                self.follow(method := vars(base)[name])
                if base is not torch.nn.Module and base is not object and hasattr(method, "__get__"):
                    self.methods[base, name] = None

    def follow(self, value: Any) -> None:
        if isinstance(value, MethodType | staticmethod | classmethod):
            self.follow(value.__func__)
        elif isinstance(value, functools.partial | functools.partialmethod | functools.cached_property):
            self.follow(value.func)
        elif isinstance(value, property):
            self.follow(value.fget)
        elif isinstance(value, type):
            self.follow_methods(value, ["forward"])
        elif callable(value):
            if (inner := unwrapped(value)) is not value:
                self.follow(inner)
            is_new = isinstance(value, FunctionType) and value not in self.functions
            if is_new and not is_builtin(value.__globals__.get("__name__")):
                self._read(value)

    def _read(self, function: FunctionType) -> None:
        constants = self.functions[function] = []
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        constants += [f"default {at}={as_text(value)}" for at, value in enumerate(defaults) if is_plain(value)]
        for value in defaults:
            self.follow(value)
        captured = dict(_captured(function))
        previous: list[str] = []
        for chain in _chains(function.__code__):
            root, *attributes = chain.names
            self._names.update(attributes)
            if previous == ["getattr"] and chain.string is None:
                self._owned.setdefault(chain.names[-1], set()).add(COMPUTED)
            previous = chain.names
            for owner, name in zip(chain.names, [*attributes, chain.string], strict=True):
                self._owned.setdefault(owner, set()).add(name or "__")
            scope = captured if chain.is_local else function.__globals__
            if root in scope and not root.startswith("__"):
                constants += self._resolve(scope, chain, watched=not chain.is_local)

    def _resolve(self, scope: Mapping[str, Any], chain: Chain, watched: bool) -> Iterator[str]:
        name, *rest = chain.names
        if name == "is_tracing" and scope.get("__name__") == MASKING:
            return
        value = scope[name]
        while rest and not is_plain(value) and not isinstance(value, torch.Tensor | Mapping):
            if isinstance(value, ModuleType) and is_builtin(value.__name__):
                return
            self.follow(value)
            name = rest.pop(0)
            scope = self.scope_of(value) if isinstance(value, type) else getattr(value, "__dict__", {})
            value = (getattr if isinstance(value, ModuleType) else inspect.getattr_static)(value, name, ...)
        if isinstance(value, Mapping):
            if isinstance(value, dict) and chain.string in value:
                scope, name, value = value, str(chain.string), value[chain.string]
            elif not is_builtin(type(value).__module__) or isinstance(value, dict):
                self.registries.append(value)
        is_constant = is_plain(value) and not isinstance(value, dict | set) and not name.startswith("__")
        if is_constant:
            yield f"{name}={as_text(value)}"
        self.follow(value)
        if watched and name in scope and (is_constant or callable(value)):
            self.bindings.append((scope, name))


def _captured(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # It was never assigned.
            continue


@functools.cache
def _chains(code: CodeType) -> list[Chain]:
    """Bytecode is read instead of source, which a notebook's classes lack in any other process."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    chains: list[Chain] = []
    is_open = False
    for step in steps:
        was_open, is_open = is_open, True
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if not was_open:
                chains.append(Chain(True, ["?"]))
            chains[-1].names.append(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") or "LOAD_FAST" in step.opname:
            name = step.argval[-1] if isinstance(step.argval, tuple) else step.argval
            chains.append(Chain(step.opname != "LOAD_GLOBAL" or name in assigned, [name]))
        else:
            is_open = False
            if (
                was_open
                and step.opname == "LOAD_CONST"
                and str(step.argval).isidentifier()
                and type(step.argval) is str
            ):
                last = chains.pop()
                is_whole = step.argval[-1] != "_"  # Otherwise it is the start of an f-string.
                is_attribute = is_whole and bool(chains) and chains[-1].names in (["getattr"], ["hasattr"])
                string = step.argval if is_whole else None
                names = last.names[:-1] if last.names[1:][-1:] == ["get"] else last.names
                chains.append(Chain(last.is_local, [*names, step.argval] if is_attribute else names, string))
    return chains + [chain for inner in code.co_consts if isinstance(inner, CodeType) for chain in _chains(inner)]
