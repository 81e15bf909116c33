"""A cache of fixed size, on which one decoding step can be captured and then replayed at any length."""

import contextlib
import copy
import functools
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from ._caches import (
    crossed,
    growing,
    is_pair,
    keys_and_values,
    named,
    outline,
    own,
    recurrent_places,
    recurrent_states,
    static_twin,
)
from ._capturable import capturable
from ._graphs import Graphs
from ._stand_in import StandIn
from ._step import Step
from ._values import copied, holds_objects

ENCODED = "encoder_last_hidden_state"
SWITCH = "_optimize_model_for_decode"
"""The method with which some versions of Transformers choose other code for the experts while they decode."""
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class Room:
    """Holds a cache's keys and values at their own positions, and its recurrent states, and leaves it views of them.

    A step writes only the position after the last, and recurrent states are kept aside, so a step may be run again.
    """

    def __init__(self, whole: StandIn, cache: Any, capacity: int) -> None:
        self._whole, self.capacity, self._kind = whole, capacity, type(own(cache))
        given = keys_and_values(cache)
        first = (given or recurrent_states(own(cache).layers))[0]
        with torch.inference_mode(False):  # Later calls write to these, in any mode.
            self._states = [t.new_zeros(*t.shape[:2], capacity, t.shape[3]) for t in given]
            self.length = first.new_zeros((), dtype=torch.long)
            self._padding = self.length.new_zeros(len(first) if given else 0, capacity)
            self._layers = [static_twin(layer, self.length, capacity) for layer in own(cache).layers]
            self._recurrent = recurrent_states(self._layers)
            self._before = [state.clone() for state in self._recurrent]
            self._pair = copy.copy(cache) if is_pair(cache) else None
            if self._pair is not None:
                self._pair.cross_attention_cache = copied(cache.cross_attention_cache)
                self._pair.self_attention_cache, self._pair.is_updated = None, dict(cache.is_updated)
        self._crossed, self._crossed_from = crossed(self._pair), list[weakref.ref[Tensor]]()
        pairs = zip(growing(cache), self._states[::2], self._states[1::2], strict=True)
        self._slots = {index: (keys, values, outline(cache)[index][1]) for index, keys, values in pairs}
        self._views: list[Tensor | None] = [None] * len(self._states)
        self._has_entered = self._has_run = False
        self.nbytes = sum(state.nbytes for state in (*self._states, *self._recurrent, *self._before, *self._crossed))
        self.graphs = Graphs(whole.module, whole.tally, self._step)
        self.drops_masks = True
        self.exempt: set[Any] = set()
        self.failure: str | None = None
        if any(window for *_, window in self._slots.values()) and not _masks_windows(whole.module):
            self.failure = "the cache has a window of which the model's masks know nothing"

    def attempt(self, cache: Any, name: str, length: int, kwargs: dict[str, Any]) -> tuple[Any, str | None]:
        """One step's kind of result and its fields, or else the reason that the cache is still as it was."""
        others = {key: value for key, value in kwargs.items() if key != name}
        padding = others.pop(named(cache, "attention_mask"), None) if self._slots else None
        # Under capture Transformers would keep an encoder's mask that hides nothing, and the layers would not fit.
        if is_pair(cache) and isinstance(mask := others.get("attention_mask"), Tensor) and _hides_nothing(mask):
            others["attention_mask"] = None
        # Transformers lengthens these at each step, though only a prompt reads them.
        grown = [key for key, value in others.items() if key.endswith("token_type_ids") and _is_long(value)]
        names, others = (name, *grown), {key: value for key, value in others.items() if key not in grown}
        self._has_entered = self._has_run = False
        enter = functools.partial(self._enter, cache, length, padding)
        try:
            outcome, refusal = self.graphs.attempt(names, others, enter)
            if self._has_run and self._recurrent:  # Capturing ran it more than once.
                self._undo()
                outcome, refusal = self.graphs.attempt(names, others, enter)
        except Exception:
            self._undo()
            raise
        if refusal:
            self._undo()
        else:
            self.leave(cache, length + 1)
        return outcome, refusal

    def _enter(self, cache: Any, length: int, padding: Tensor | None) -> None:
        """Copies the cache in, unless it is as the last step left it. Beam search, for one, replaces its tensors."""
        given = keys_and_values(cache)
        if any(tensor is not view for tensor, view in zip(given, self._views, strict=True)):
            torch._foreach_zero_(self._states)  # A mask does not hide a NaN that an earlier text left here.
            for state, tensor in zip(self._states, given, strict=True):
                state.narrow(2, length - tensor.shape[2], tensor.shape[2]).copy_(tensor)
            self._padding.zero_()
        self.length.fill_(length)
        self._padding[:, : length + 1] = 1 if padding is None else padding  # Some models cannot do without a mask.
        if self._recurrent:
            states = recurrent_states(own(cache).layers)
            torch._foreach_copy_(self._before, states)
            if any(theirs is not ours for theirs, ours in zip(states, self._recurrent, strict=True)):
                torch._foreach_copy_(self._recurrent, self._before)
        if [id(earlier()) for earlier in self._crossed_from] != list(map(id, sources := crossed(cache))):
            torch._foreach_copy_(self._crossed, sources)
            self._crossed_from = list(map(weakref.ref, sources))
        self._has_entered = True

    def _undo(self) -> None:
        if self._has_entered and self._recurrent:
            torch._foreach_copy_(self._recurrent, self._before)

    def show(self, position: int) -> None:
        """Marks a new token as no padding."""
        self._padding.narrow(1, position, 1).fill_(1)

    def leave(self, cache: Any, length: int) -> None:
        """Makes the cache what its own updates would have made it."""
        for index, (keys, values, window) in self._slots.items():
            layer, kept = own(cache).layers[index], length
            if window:
                layer.cumulative_length, kept = length, min(length, window - 1)
            layer.keys, layer.values = keys.narrow(2, length - kept, kept), values.narrow(2, length - kept, kept)
        for (holder, key), state in zip(recurrent_places(own(cache).layers), self._recurrent, strict=True):
            holder[key] = state
        self._views = [*keys_and_values(cache)]

    def _step(self, cache_name: str, /, *grown: str, **kwargs: Any) -> Any:
        self._has_run, tally = True, self._whole.tally
        kwargs |= dict.fromkeys(grown, _UNREAD)
        step = Step(self._slots, self.length, self.drops_masks, self.exempt)
        cache = self._kind()  # The guards know the cache by its class, so that stays.
        cache.layers, cache.takes_deferred = self._layers, self.drops_masks
        cache.update = functools.partial(step.update, cache.layers)
        if self._pair is not None:
            self._pair.self_attention_cache, cache = cache, self._pair
        for index in self._slots:
            self._layers[index].cumulative_length = self.length
        if self._slots:
            kwargs[named(cache, "attention_mask")] = self._padding
        tally.step = step
        try:
            with decoding(self._whole.module), capturable(tally):
                result = self._whole.original(**kwargs, **{cache_name: cache})
        finally:
            tally.step = None
        in_place = list(map(id, recurrent_states(self._layers))) == list(map(id, self._recurrent))
        fields = {name: field for name, field in result.items() if name not in (ENCODED, cache_name)}
        if holds_objects(fields) or result.get(cache_name) is not cache or not step.is_complete():
            raise RuntimeError("it returns more than tensors, or does not update each layer of its cache once")
        if not in_place:
            raise RuntimeError("it replaces a recurrent state")
        return type(result), fields


class _Unread(Tensor):
    """Stands for an argument that a graph cannot hold, and proves that the step has no use for it."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError("it reads the types of earlier tokens")


_UNREAD = _Unread()


def _is_long(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.shape[1] > 1


def _masks_windows(model: torch.nn.Module) -> bool:
    """A config's window makes the ordinary cache drop old keys, whatever the model. Here only a mask can hide them."""
    files = {sys.modules.get(base.__module__) for module in model.modules() for base in type(module).__mro__}
    return any(name in getattr(file, "__dict__", ()) for file in files for name in _WINDOW_MASKS)


def _hides_nothing(padding: Tensor) -> bool:
    return padding.ndim == 2 and bool((padding == 1).all())


def decoding(model: Any) -> Any:
    return getattr(type(model), SWITCH, contextlib.nullcontext)(model)
