"""Keeps a function or a submodule whole, as one step, where the tape cannot hold its insides or should not.

The recorder asks for a cut when it meets a loop over a size, or a choice that is made by data. The recording then
starts again, with that function replaced by one that records a single step.
"""

import dis
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten
from torch.utils.weak import WeakIdKeyDictionary

from kernelgrove.core.tape.graph import Piece, Untapeable, plain_name
from kernelgrove.core.tape.loops import Loop, lift_loop
from kernelgrove.core.tape.size_rules import sliced_dimensions
from kernelgrove.core.tape.stand_ins import Spy, unwrap

if TYPE_CHECKING:
    from kernelgrove.core.tape.recorder import Recorder

_ONLY_LOOKS = {"get", "size", "dim", "numel", "len", "data_ptr", "is_floating_point", "is_contiguous"}


class Again(Untapeable):
    """The cuts have changed, so the recording starts again."""


@dataclass
class Cuts:
    """Shared by all the calls of one recording."""

    made: list[Piece] = field(default_factory=list)
    tried: set[Piece] = field(default_factory=set)
    loops: dict[Piece, Loop] = field(default_factory=dict)

    def ask(self, root: nn.Module, path: str, frames: Sequence[FrameType], is_long: bool) -> None:
        """Raises `Again` unless nothing is left to try: these frames' functions, the submodule, a long loop alone."""
        owner = root.get_submodule(path)
        pieces = [piece for frame in frames for piece in _names_of(frame, owner, path)]
        for piece in (*pieces, *([Piece(path, "forward")] if path else [])):
            if piece not in self.tried:
                self.tried.add(piece)
                self.made.append(piece)
                raise Again
        for frame in frames if is_long else ():
            piece = Piece(path, frame.f_code.co_qualname, line=frame.f_lineno)
            is_new = all((other.path, other.name) != (path, piece.name) for other in self.tried if other.line)
            self.tried.add(piece)
            with torch._C.DisableTorchFunction():
                if is_new and (loop := lift_loop(frame)):
                    self.loops[piece] = loop
                    self.made.append(piece)
                    raise Again


def starts_loop(frame: FrameType) -> bool:
    """Whether the frame is about to iterate over the result of its current call, as in `for t in range(n)`."""
    later = (step.opname for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next((name for name in later if "CALL" not in name), "") == "GET_ITER"


@contextmanager
def cutting(recorder: "Recorder") -> Iterator[None]:
    with ExitStack() as undo:
        for piece in recorder.cuts.made:
            if piece.line:
                undo.enter_context(recorder.cuts.loops[piece].through(partial(_stand_in, recorder, piece)))
                continue
            owner = recorder.tape.module.get_submodule(piece.path)
            holder = _globals_of(owner) if piece.is_global else vars(owner)
            function = holder[piece.name] if piece.is_global else getattr(owner, piece.name)
            if piece.name in holder:
                undo.callback(holder.__setitem__, piece.name, function)
            else:
                undo.callback(holder.pop, piece.name)
            holder[piece.name] = _stand_in(recorder, piece, function)
        yield


def _stand_in(recorder: "Recorder", piece: Piece, function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(_as_one_step, recorder, replace(piece, function=function))


def _globals_of(owner: nn.Module) -> dict[str, Any]:
    return getattr(inspect.unwrap(type(owner).forward), "__globals__", {})


def _names_of(frame: FrameType, owner: nn.Module, path: str) -> Iterator[Piece]:
    """The ways in which a candidate can reach the frame's function from the module."""

    def runs_there(name: str, item: Any) -> bool:
        """A decorator may leave no trace of the function but its name. A wrong guess costs one more recording."""
        return callable(item) and (
            name == frame.f_code.co_name or (inspect.isfunction(item) and item.__code__ is frame.f_code)
        )

    methods = {
        name: item
        for base in reversed(type(owner).__mro__)
        if base not in nn.Module.__mro__
        for name, item in vars(base).items()
    }
    yield from (Piece(path, name) for name, item in methods.items() if name != "forward" and runs_there(name, item))
    yield from (
        Piece(path, name, is_global=True) for name, item in _globals_of(owner).items() if runs_there(name, item)
    )


def _as_one_step(recorder: "Recorder", piece: Piece, /, *args: Any, **kwargs: Any) -> Any:
    if recorder.paused:
        return piece(*args, **kwargs)
    recorder.learn_names()
    try:
        node = recorder.step("call_function", piece, args, kwargs)
        if any(type(leaf) is Spy for leaf in tree_leaves((args, kwargs))):
            raise Untapeable("it is given an object")
        recorder.paused = True
        node.target, result = _observed(piece, recorder.tape.module, unwrap(args), unwrap(kwargs))
    except Exception as error:
        recorder.cuts.made.remove(piece)
        recorder.refusal = Again()
        raise recorder.refusal from error
    finally:
        recorder.paused = False
    return tree_unflatten(tree_leaves(recorder.bind(node, _in_tuples(result))), tree_structure(result))


def _in_tuples(result: Any) -> Any:
    """The tape takes a tuple apart, and would take a list for an object."""
    return tuple(map(_in_tuples, result)) if type(result) in (tuple, list) else result


def _observed(piece: Piece, root: nn.Module, args: Any, kwargs: Any) -> tuple[Piece, Any]:
    """Runs it, and notes what it does. It may only compute new tensors, and must hide no layer from the search."""
    held = {
        id(item): (f"{path}.{key}".lstrip("."), item)
        for path, module in root.named_modules()
        for key, item in (module._parameters | module._buffers | vars(module)).items()
        if isinstance(item, torch.Tensor)
    }
    given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    watched = [*given, *(tensor for _, tensor in held.values())]
    versions = [tensor._version for tensor in watched]
    with register_module_forward_pre_hook(_refuse_layers), _Observer(given) as seen:
        result = piece(*args, **kwargs)
    leaves = tree_leaves(_in_tuples(result), is_leaf=lambda item: type(item) is not tuple)
    items = [item for item in leaves if item is not None]
    storages = {tensor.untyped_storage()._cdata for tensor in watched}
    is_new = [isinstance(item, torch.Tensor) and item.untyped_storage()._cdata not in storages for item in items]
    if versions != [tensor._version for tensor in watched] or not (is_new and all(is_new)):
        raise Untapeable("it does more than compute new tensors")
    weights = {held[key][0]: held[key][1] for key in seen.foreign if key in held}
    operators = seen.operators | ({"a tensor of unknown origin"} if len(weights) < len(seen.foreign) else set())
    constants, unread = frozenset(seen.constants), frozenset(seen.unread)
    counts = {*seen.counts, *_named_counts(piece, root.get_submodule(piece.path), tree_leaves((args, kwargs)))}
    counts -= {size for tensor in (*given, *weights.values()) for size in tensor.shape}
    piece = replace(piece, clamps=frozenset(seen.clamps), reach=max(counts | seen.widths, default=0))
    return replace(piece, operators=frozenset(operators), constants=constants, weights=weights, unread=unread), result


def _named_counts(piece: Piece, owner: nn.Module, arguments: list[Any]) -> list[int]:
    """Those that Python may compare with a length, out of torch's sight."""
    function = inspect.unwrap(getattr(piece.function, "func", piece.function))
    if (code := getattr(function, "__code__", None)) is None:
        return []
    known = function.__globals__ | vars(owner)
    numbers = (*arguments, *(function.__defaults__ or ()), *code.co_consts, *map(known.get, code.co_names))
    return [abs(number) for number in numbers if type(number) is int]


def _refuse_layers(module: nn.Module, args: Any) -> None:
    if next(module.parameters(), None) is not None:
        raise Untapeable("it calls a layer")


class _Observer(TorchFunctionMode):
    def __init__(self, given: list[torch.Tensor]) -> None:
        super().__init__()
        self.operators: set[str] = set()
        self.constants: set[float] = set()
        self.clamps: set[tuple[Any, Any]] = set()
        self.counts: set[int] = set()
        """The integers that tensors are compared with."""
        self.widths: set[int] = set()
        """Of the slices that reach past the end."""
        self.foreign: dict[int, torch.Tensor] = {}
        self.unread = set(map(id, given))
        self._own = WeakIdKeyDictionary()
        self._own.update((tensor, None) for tensor in given)

    def __torch_function__(self, func: Callable[..., Any], kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        leaves = tree_leaves((args, kwargs))
        name = func.__name__.partition(".")[0].strip("_")
        if not made and name in _ONLY_LOOKS:
            return result
        if any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in (*made, *leaves)):
            self.operators.add(plain_name(name))
            if name == "clamp":
                self._note_clamp(*args, **(kwargs or {}))
        if name in ("lt", "le", "gt", "ge"):
            self.counts.update(leaf for leaf in leaves if type(leaf) is int)
        elif name == "getitem":
            self._note_slices(*args)
        if not name.startswith("new_") and not name.endswith("_like"):
            self.unread.difference_update(map(id, leaves))
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf not in self._own:
                self.foreign[id(leaf)] = leaf
            elif type(leaf) is float:
                self.constants.add(leaf)
        self._own.update((tensor, None) for tensor in made if id(tensor) not in self.foreign)
        return result

    def _note_slices(self, tensor: torch.Tensor, index: Any) -> None:
        for dim, part in sliced_dimensions(index, tensor.ndim):
            start, stop = (end if type(end) is int else 0 for end in (part.start, part.stop))
            if max(abs(start), abs(stop)) > tensor.shape[dim]:
                self.widths.add(abs(stop - start))

    def _note_clamp(self, input: Any, min: Any = None, max: Any = None) -> None:
        if not all(bound is None or type(bound) in (int, float) for bound in (min, max)):
            self.operators.add("a clamp whose bounds are not numbers")
        else:
            least, most = (
                None if b is None or b == end else float(b) for b, end in ((min, -math.inf), (max, math.inf))
            )
            self.clamps.add((least, most))
