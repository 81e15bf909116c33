"""Turns what a running module does to its tensors, sizes and objects into steps on a tape."""

import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from kernelgrove.core.runtime._conditions import autocast_state
from kernelgrove.core.tape.frames import FEW_REPEATS, Repeats, model_frames, name_steps
from kernelgrove.core.tape.graph import CASTS, Notes, Scope, Tape, Untapeable, call, notes, require, size
from kernelgrove.core.tape.pieces import Again, Cuts, starts_loop
from kernelgrove.core.tape.spelling import is_literal, public_name
from kernelgrove.core.tape.stand_ins import Size, Spy, map_leaves, step_of, unwrap

MOST_STEPS = 3000

# The runtime's guards fix what these return, or it says nothing about the result.
_FIXED = {
    "dim", "ndim", "ndimension", "dtype", "layout", "requires_grad", "is_floating_point", "is_complex", "is_cuda",
    "is_cpu", "is_meta", "is_mps", "is_xpu", "is_nested", "is_sparse", "is_quantized", "is_contiguous", "device",
    "element_size", "_set_grad_enabled", "result_type", "promote_types", "__hash__",
}  # fmt: skip
_SHAPE_FROM_DATA = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount", "as_strided"}
_SIGNS = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "truediv": "truediv", "matmul": "matmul", "neg": "neg",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge", "invert": "invert", "and": "and_",
    "or": "or_", "xor": "xor", "floordiv": "floordiv", "mod": "mod", "getitem": "getitem", "setitem": "setitem",
}  # fmt: skip
_OPENED = (F.multi_head_attention_forward,)  # Written in Python, and hiding work that entries can match.


class Recorder(TorchFunctionMode):
    def __init__(self, tape: Tape, cuts: Cuts) -> None:
        super().__init__()
        self.tape, self.cuts = tape, cuts
        self.known: dict[int, Node] = {}
        self.scopes: list[Scope] = []
        self.paused = False
        self._step = tape.call.conditions.get("training", {}) if tape.call else {}
        self.refusal: Untapeable | None = None
        """Kept, since the module may catch the exception."""
        self._repeats = Repeats()

    def step(self, kind: str, target: Any, args: Any = (), kwargs: Any = None, **facts: Any) -> Node:
        if len(self.tape.graph.nodes) > MOST_STEPS:
            raise Untapeable(f"it has more than {MOST_STEPS} steps")
        node = self.tape.graph.create_node(kind, target, self.nodes(args), self.nodes(kwargs or {}))
        node.meta["notes"] = Notes(scopes=tuple(self.scopes), **facts)
        return node

    def nodes(self, structure: Any) -> Any:
        return map_leaves(structure, self._node)

    def bind(self, node: Node, real: Any) -> Any:
        """Gives a step its value, and returns what the module gets in place of that."""
        notes(node).value = real
        opaque = notes(node).opaque
        if isinstance(real, torch.Tensor):
            self.known[id(real)] = node
            return real
        if isinstance(real, tuple):
            parts = [self.step("call_function", operator.getitem, (node, i), opaque=opaque) for i in range(len(real))]
            items = [self.bind(part, item) for part, item in zip(parts, real, strict=True)]
            return type(real)(*items) if hasattr(real, "_fields") else type(real)(items)
        if type(real) is int:
            return Size(self, node)
        if is_literal(real):
            if opaque:
                self.guard(operator.is_ if real is None or type(real) is bool else operator.eq, node, real)
            return real
        return Spy(self, node)

    def compute(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.bind(self.step("call_function", function, args), function(*unwrap(args)))

    def guard(self, comparison: Callable[..., Any], *args: Any) -> None:
        condition = self.step("call_function", comparison, args, value=True)
        self.step("call_function", require, (condition,), effect="guard")

    def touch(self, target: Any, args: Any, kwargs: Any = None, effect: str = "") -> Any:
        """Records one use of an object."""
        self.learn_names()
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.step(kind, target, args, kwargs, opaque=True, effect=effect)
        self.paused = True
        try:
            result = call(target, unwrap(args), unwrap(kwargs or {}))
            # An object may hand back the very tensor that it was given, and something else next time.
            result = map_leaves(result, _alias) if type(result) is tuple else _alias(result)
        except Exception as error:  # The module may catch it, and no guard could tell when it comes again.
            self.refusal = Untapeable(f"an object that it is given raises {type(error).__name__}")
            raise
        finally:
            self.paused = False
        return None if effect == "write" else self.bind(node, result)

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **(kwargs or {}))
        try:
            return self._record(func, args, kwargs or {})
        except Untapeable as refusal:
            self.refusal = refusal
            raise

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_property = func.__name__ == "__get__"
        name = func.__self__.__name__ if is_property else func.__name__
        if name in _FIXED or (name == "_assert" and type(args[0]) is bool):
            return func(*unwrap(args), **unwrap(kwargs))
        if func in _OPENED:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        self.learn_names()
        if name in ("shape", "size", "numel", "__len__"):
            return self._sizes(name, *args, *kwargs.values())
        if "grouped_mm" in name or _picks_matrices(name, args):
            self._cut()
        if name == "cumsum" and args and args[0].ndim > 3 and args[0].is_floating_point():  # A scan, in chunks.
            self._cut(model_frames()[:1])
        result = func(*unwrap(args), **unwrap(kwargs))
        if name in ("unbind", "split", "chunk") and len(result) > FEW_REPEATS:
            self._cut(model_frames(), is_long=True)
        writes = bool(
            re.fullmatch(r".*[^_]_|__(setitem|i(add|sub|mul|div|or|and|xor))__", name) or kwargs.get("inplace")
        )
        if (
            name in _SHAPE_FROM_DATA
            or kwargs.get("out") is not None
            or _indexes_by_mask(name, args)
            or not (writes or _tensors(result))
        ):
            self._cut()
            raise Untapeable(f"`{name}` depends on the data")
        if autocast_state() != self._step.get("autocast", ""):
            raise Untapeable("it uses autocast")
        if self._step.get("wanted") and not torch.is_grad_enabled():
            raise Untapeable("it turns gradients off, or has a backward of its own")
        if not writes and args and result is args[0]:
            if name in CASTS or "dropout" in name:
                return result
            result = _alias(result)
        target, args = (getattr, (args[0], name)) if is_property else _target(func, args, kwargs)
        kind = "call_method" if isinstance(target, str) else "call_function"
        return self.bind(self.step(kind, target, args, kwargs, effect="write" if writes else ""), result)

    def _sizes(self, name: str, tensor: torch.Tensor, dim: int | None = None) -> Any:
        shape = [self.compute(size, tensor, i) for i in range(tensor.ndim)]
        if name == "numel":
            return self.compute(torch.numel, tensor)
        return shape[0] if name == "__len__" else torch.Size(shape) if dim is None else shape[dim]

    def learn_names(self) -> None:
        """Names values as the variables of the running code do, and notices a long loop there."""
        frames = model_frames()
        if (lasting := self._repeats.looping(self._path, frames)) is not None:
            self._cut(lasting, is_long=True)
        name_steps(frames, self._step_of)

    def notice_count(self, count: int, frame: types.FrameType) -> None:
        """Hears that the frame takes the plain value of a size."""
        if count > 0 and not self.paused and starts_loop(frame):
            self._cut(model_frames())

    def _cut(self, frames: Sequence[types.FrameType] = (), is_long: bool = False) -> None:
        """Starts again with one of these frames' functions, or the running submodule, kept whole, if it can be."""
        try:
            self.cuts.ask(self.tape.module, self._path, frames, is_long)
        except Again as again:
            self.refusal = again
            raise

    @property
    def _path(self) -> str:
        return self.scopes[-1].path if self.scopes else ""

    def _step_of(self, item: Any) -> Node | None:
        return step_of(item) or self.known.get(id(item))

    def _node(self, leaf: Any) -> Any:
        if node := self._step_of(leaf):
            return node
        if isinstance(leaf, Node) or is_literal(leaf):
            return leaf
        raise Untapeable(f"it uses a {type(leaf).__name__} of unknown origin")


def _picks_matrices(name: str, args: Any) -> bool:
    """From a stack of weights, by data, as a mixture of experts does."""
    is_stack = name == "__getitem__" and isinstance(args[0], torch.nn.Parameter) and args[0].ndim == 3
    return is_stack and isinstance(args[1], torch.Tensor)


def _target(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    name = func.__name__
    if getattr(torch.Tensor, name, None) is not func and "Tensor" not in getattr(func, "__qualname__", ""):
        public_name(func)
        return func, args
    plain = name.strip("_") if name.startswith("__") else name
    if plain in _SIGNS and not kwargs:
        return getattr(operator, _SIGNS[plain]), args
    if name.startswith("__r") and plain[1:] in _SIGNS:
        return getattr(operator, _SIGNS[plain[1:]]), args[::-1]
    return name, args


def _alias(item: Any) -> Any:
    return item[...] if isinstance(item, torch.Tensor) else item


def _tensors(result: Any) -> bool:
    items = result if isinstance(result, tuple) else (result,)
    return any(isinstance(i, torch.Tensor) for i in items) and all(isinstance(i, torch.Tensor | None) for i in items)


def _indexes_by_mask(name: str, args: Any) -> bool:
    if name == "__getitem__":
        index = args[1] if type(args[1]) is tuple else (args[1],)
        return any(isinstance(part, torch.Tensor) and part.dtype == torch.bool for part in index)
    by_counts = name == "repeat_interleave" and isinstance(args[-1 if len(args) == 1 else 1], torch.Tensor)
    return by_counts or (name == "where" and len(args) == 1)


def _without_dispatch(function: Any) -> Callable[..., Any]:
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    opened = types.FunctionType(function.__code__, scope, argdefs=function.__defaults__)
    opened.__kwdefaults__ = function.__kwdefaults__
    return opened
