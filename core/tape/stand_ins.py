"""What the running module is handed in place of sizes and objects, so that the tape sees how it uses them."""

import operator
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node

from kernelgrove.core.tape.frames import is_of_the_model
from kernelgrove.core.tape.graph import Untapeable, notes, value

if TYPE_CHECKING:
    from kernelgrove.core.tape.recorder import Recorder

_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


class Size(torch.SymInt):
    """An integer that carries its expression. Comparing it, or taking its plain value, records a guard.

    A subclass of `int` would not do: `range` and indexing read such a value without telling it.
    """

    def __init__(self, recorder: "Recorder", step: Node) -> None:
        self.recorder, self.step = recorder, step

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __index__(self) -> int:
        self.recorder.notice_count(value(self.step), sys._getframe(1))
        self.recorder.guard(operator.eq, self, value(self.step))
        return value(self.step)

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __neg__(self) -> Any:
        return self.recorder.compute(operator.neg, self)


def _arithmetic(name: str, reflected: bool) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        exact = isinstance(other, int) and name not in ("truediv", "pow")
        pair = (self, other) if exact else (int(self), int(other) if type(other) is Size else other)
        function, pair = getattr(operator, name), pair[::-1] if reflected else pair
        return self.recorder.compute(function, *pair) if exact else function(*pair)

    return method


def _comparison(name: str) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        holds = getattr(operator, name)(value(self.step), unwrap(other))
        self.recorder.guard(getattr(operator, name if holds else _OPPOSITES[name]), self, other)
        return holds

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow"):
    setattr(Size, f"__{_name}__", _arithmetic(_name, reflected=False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, reflected=True))
for _name in _OPPOSITES:
    setattr(Size, f"__{_name}__", _comparison(_name))


class Spy:
    """An object such as a cache: what is done to it is recorded, and its methods are never entered."""

    _recorder: "Recorder"
    _step: Node

    def __init__(self, recorder: "Recorder", step: Node) -> None:
        vars(self).update(_recorder=recorder, _step=step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        frame = sys._getframe(1)
        # The runtime guards the class of an argument, but not of its parts.
        if notes(self._step).opaque and "isinstance" in frame.f_code.co_names and is_of_the_model(frame):
            self._recorder.touch(getattr, (self._recorder.touch(getattr, (self, "__class__")), "__name__"))
        return type(value(self._step))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and not hasattr(value(self._step), name):
            self._recorder.touch(hasattr, (self, name))  # A later call may find it there.
        if callable(getattr(value(self._step), name)):
            return lambda *args, **kwargs: self._recorder.touch(name, (self, *args), kwargs, "call")
        return self._recorder.touch(getattr, (self, name))

    def __getitem__(self, key: Any) -> Any:
        return self._recorder.touch(operator.getitem, (self, key))

    def __setattr__(self, name: str, new: Any) -> None:
        self._recorder.touch(setattr, (self, name, new), effect="write")

    def __setitem__(self, key: Any, new: Any) -> None:
        self._recorder.touch(operator.setitem, (self, key, new), effect="write")

    def __contains__(self, key: Any) -> bool:
        return self._recorder.touch(operator.contains, (self, key))

    def __bool__(self) -> bool:
        return self._recorder.touch(bool, (self,), effect="call")

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise Untapeable(f"it looks inside a {self.__class__.__name__}")

    __len__ = __iter__ = __call__ = __eq__ = __hash__ = _refuse


def step_of(stand_in: Any) -> Node | None:
    return stand_in.step if type(stand_in) is Size else stand_in._step if type(stand_in) is Spy else None


def unwrap(structure: Any) -> Any:
    return map_leaves(structure, lambda leaf: leaf if (step := step_of(leaf)) is None else value(step))


def map_leaves(structure: Any, function: Callable[[Any], Any]) -> Any:
    kind = type(structure)
    if kind in (tuple, list, torch.Size):
        return (list if kind is list else tuple)(map_leaves(item, function) for item in structure)
    if kind is dict:
        return {key: map_leaves(item, function) for key, item in structure.items()}
    if kind is slice:
        return slice(*map_leaves((structure.start, structure.stop, structure.step), function))
    return function(structure)
