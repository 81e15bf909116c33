"""Real calls, and the modules that took them, as they travel between workers."""

import copy
import pkgutil
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize

from kernelgrove.core.runtime._collecting import COLLECTOR

T = TypeVar("T")
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def into(self, function: Callable[..., T], *first: Any) -> T:
        return function(*first, *self.args, **self.kwargs)

    def context(self, module: nn.Module) -> AbstractContextManager[Any]:
        """The modes in which its forward pass runs."""
        return torch.no_grad()

    @property
    def conditions(self) -> dict[str, Any]:
        """The guards on those modes, if they are not those of inference."""
        return {}

    @property
    def extras(self) -> dict[str, Any]:
        """What it holds beside its arguments, by name."""
        return {}


@dataclass(frozen=True)
class Recording:
    """One of a target's modules, with its calls as they were before each ran."""

    module: nn.Module
    calls: tuple[Call, ...]
    """The ones to time; the first is the most typical."""
    unseen: tuple[Call, ...] = ()
    """Calls for checking only: at free sizes that the workload never named, or with other incoming gradients."""
    indices: tuple[str, ...] = ()
    """Integer attributes that differ between the target's modules, such as `self_attn.layer_idx`."""


def tensors(value: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
    """Every tensor in a value with its path, such as `[0].layers[2].keys`, inside plain objects such as caches too."""
    seen = set() if seen is None else seen
    if isinstance(value, torch.Tensor):
        yield path, value
    elif id(value) in seen or isinstance(value, _OPAQUE):
        return
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from tensors(item, f"{path}[{key!r}]", seen | {id(value)})
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from tensors(item, f"{path}[{index}]", seen | {id(value)})
    else:
        for name in [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]:
            yield from tensors(getattr(value, name, None), f"{path}.{name}", seen | {id(value)})


def clone(value: T, convert: Callable[[torch.Tensor], torch.Tensor] = torch.clone) -> T:
    """A deep copy in which views keep their strides and offsets, and shared storage stays shared.

    `convert` gets each storage once, as a flat tensor, and returns its copy: moved, cast or refilled.
    """
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    memo: dict[int, Any] = {}
    for _, tensor in tensors(value):
        storage = tensor.untyped_storage()
        if (key := (storage._cdata, tensor.dtype)) not in storages:
            flat = tensor.detach().as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            storages[key] = convert(flat)
        view = storages[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        memo.setdefault(id(tensor), nn.Parameter(view, tensor.requires_grad) if type(tensor) is nn.Parameter else view)
    return copy.deepcopy(value, memo)


class Pickler(cloudpickle.Pickler):
    """Also takes what models often hold and pickle refuses."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:
            return _new_lock, (type(value).__name__ == "RLock",)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return object.__new__, (type(value),), vars(value)
        if isinstance(value, nn.Module) and (outputs := getattr(type(value), "_can_record_outputs", None)):
            return _new_collecting, (type(value), outputs), *value.__reduce_ex__(4)[2:]
        if _holds_context(value) and (name := _global_name(value)):
            return pkgutil.resolve_name, (name,)
        return super().reducer_override(value)


def _new_collecting(kind: type, outputs: Any) -> object:
    """Transformers' constructor registers what a model can collect. Without that, its hidden states would be None."""
    if library := sys.modules.get(COLLECTOR):
        dict.setdefault(library._CAN_RECORD_REGISTRY, str(kind), outputs)
    return object.__new__(kind)


def _holds_context(value: Any) -> bool:
    """Transformers' hooks read such a global, and a copy of it would never be set."""
    fields = () if isinstance(value, _OPAQUE) else getattr(value, "__dict__", {}).values()
    return any(type(part) is ContextVar for part in (value, *fields))


def _global_name(value: object) -> str | None:
    scopes = {name: getattr(module, "__dict__", {}) for name, module in list(sys.modules.items())}
    return next((f"{name}:{key}" for name, scope in scopes.items() for key in scope if scope[key] is value), None)


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


class _WithChoices:
    """Unpickles as its value, having made the user's global choices again. Else stock would run without their TF32."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        return _choose, (self._value, torch.get_default_dtype(), tf32, torch.backends.cudnn.benchmark)


def _choose(value: T, dtype: torch.dtype, tf32: bool, benchmark: bool) -> T:
    if dtype != torch.float32:
        torch.set_default_dtype(dtype)
    if tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    if benchmark:
        torch.backends.cudnn.benchmark = True
    return value


def save(value: object, file: str | Path) -> None:
    pickling = types.ModuleType("pickling")
    pickling.__dict__.update(Pickler=Pickler)
    torch.save(_WithChoices(value), file, pickle_module=pickling, pickle_protocol=4)


def load(file: str | Path) -> Any:
    """Opens what `save` wrote. It unpickles, so never give it a file that a candidate could have written."""
    return torch.load(file, weights_only=False)
