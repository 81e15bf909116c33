"""Replays the prompt and each decoding step of a Transformers model's `generate` as one CUDA graph.

The loop's cache is true after each of the model's calls, so any step may run the ordinary way.
"""

import contextlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ._caches import (
    crossed,
    growing,
    is_empty,
    is_pair,
    is_plain,
    is_recurrent,
    keys_and_values,
    named,
    outline,
    own,
    recurrent_places,
    recurrent_states,
)
from ._capturable import capturable
from ._finish import Generate, WholeCall
from ._graphs import Graphs, first_line
from ._loop import Latest, Loop
from ._room import ENCODED, SWITCH, Room, decoding

SMALLEST_CAPACITY = 256
LEAST_BUDGET = 256 << 20
"""The caches of fixed size may together take as many bytes as the weights, or this many."""
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoding(Generate):
    def __init__(self, whole: WholeCall) -> None:
        super().__init__(whole)
        self._rooms: OrderedDict[Hashable, Room] = OrderedDict()
        self._prompts: Graphs | None = None
        self._lock = threading.Lock()
        self._thread: int | None = None
        self._cache: weakref.ref[Any] | None = None
        """The one that has its turn in the rooms."""
        self._latest: Latest | None = None

    @staticmethod
    def suits(model: nn.Module) -> bool:
        return (
            hasattr(model, "get_compiled_call") and hasattr(type(model), "generate") and "generate" not in vars(model)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(kwargs.get(name) is not None for name in _CACHE_NAMES) or not self._lock.acquire(blocking=False):
            return self._original(*args, **kwargs)
        model, self._thread = self._whole.module, threading.get_ident()
        try:
            if hasattr(type(model), SWITCH):  # Made for a whole loop, that change to the model would end its graphs.
                vars(model)[SWITCH] = contextlib.nullcontext
            if len(args) <= 1 and Loop.suits(model, kwargs):
                kwargs["custom_generate"] = Loop(self._whole, self._take_latest, kwargs.get("streamer"))
            return self._original(*args, **kwargs)
        finally:
            try:
                vars(model).pop(SWITCH, None)
                self._hand_back()
            finally:
                self._thread = None
                self._lock.release()

    def _take_latest(self) -> Latest | None:
        latest, self._latest = self._latest, None
        return latest

    def _hand_back(self) -> None:
        """A cache that outlives the call gets memory of its own."""
        used, self._cache, self._latest = self._cache, None, None
        if used is None:
            return
        if (cache := used()) is not None:
            for layer in growing(cache).values():
                if layer.is_initialized:
                    layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
            for holder, key in recurrent_places(own(cache).layers):
                holder[key] = holder[key].clone()
        if (device := next(self._whole.module.parameters()).device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # The next call may come on another stream.

    def run(self, graphs: Graphs, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = next((name for name in _CACHE_NAMES if kwargs.get(name) is not None), "")
        cache = kwargs.get(name)
        if self._thread != threading.get_ident():
            return graphs.run(args, kwargs)
        self._latest = None
        if args or not kwargs.get("use_cache") or not is_plain(cache) or not kwargs.get("return_dict"):
            return graphs.run(args, kwargs)
        if kwargs.get("output_attentions") or kwargs.get("output_hidden_states"):
            return graphs.run(args, kwargs)
        if is_empty(cache):
            return self._prompt(name, kwargs)
        length = _length_before_step(cache, kwargs)
        if (self._cache and self._cache() not in (None, cache)) or length is None:
            return graphs.run(args, kwargs)
        return self._step(name, length, kwargs)

    def _prompt(self, name: str, kwargs: dict[str, Any]) -> Any:
        """Given no cache, the model makes one, and the call changes no argument. Its layers move into the loop's."""
        self._prompts = self._prompts or Graphs(self._whole.module, self._whole.tally, self._without_cache)
        cache = kwargs[name]
        result, reason = self._prompts.attempt((), kwargs | {name: None})
        if not reason and (not is_plain(result.get(name)) or outline(result[name]) != outline(cache)):
            reason = "the model makes another cache than generate does"
        if reason:
            self._whole.tally.whole_calls[reason] += 1
            return self._whole.original(**kwargs)
        vars(cache).update(vars(result[name]))
        result[name] = cache
        return result

    def _without_cache(self, /, **kwargs: Any) -> Any:
        with capturable(self._whole.tally):
            return self._whole.original(**kwargs)

    def _step(self, name: str, length: int, kwargs: dict[str, Any]) -> Any:
        cache = kwargs[name]
        # By this flag, a model says that it works over keys of a fixed number. Recurrent models rarely set it.
        if not getattr(self._whole.module, "_can_compile_fullgraph", False) and not any(
            map(is_recurrent, own(cache).layers)
        ):
            return self._ordinary("the model does not say that it takes a cache of fixed size", kwargs)
        room = self._room(cache, max(SMALLEST_CAPACITY, 1 << length.bit_length()))
        if room is None:
            return self._ordinary("a cache of fixed size would take too much memory", kwargs)
        if room.failure:
            return self._ordinary(room.failure, kwargs)
        exempt = len(room.exempt)
        try:
            outcome, refusal = room.attempt(cache, name, length, kwargs)
        except Exception as error:
            reason = f"a step on a cache of fixed size raised {first_line(error)}"
            result = self._ordinary(reason, kwargs)  # If this raises too, the room is not at fault.
            if len(room.exempt) == exempt:
                room.failure, room.drops_masks = None if room.drops_masks else reason, False
            return result
        if refusal:
            return self._ordinary(refusal, kwargs)
        self._cache, self._latest = weakref.ref(cache), Latest(room, cache, length + 1)
        kind, fields = outcome
        encoded = {ENCODED: kwargs["encoder_outputs"][0]} if is_pair(cache) else {}
        return kind(**fields, **{name: cache}, **encoded)

    def _room(self, cache: Any, capacity: int) -> Room | None:
        grown, states = keys_and_values(cache), [*recurrent_states(own(cache).layers), *crossed(cache)]
        key = capacity, outline(cache), *((len(t), t.dtype, t.device) for t in grown[:1]), *(t.shape for t in states)
        if key not in self._rooms:
            needed = sum(t.nbytes // t.shape[2] * capacity for t in grown) + 2 * sum(t.nbytes for t in states)
            spare = max(LEAST_BUDGET, sum(weight.nbytes for weight in self._whole.module.parameters())) - needed
            if spare < 0:
                return None
            while sum(room.nbytes for room in self._rooms.values()) > spare:
                del self._rooms.popitem(last=False)[1].graphs  # They refer to their room, which would outlive this.
            try:
                self._rooms[key] = Room(self._whole, cache, capacity)
            except torch.OutOfMemoryError:
                return None
        self._rooms.move_to_end(key)
        return self._rooms[key]

    def _ordinary(self, reason: str, kwargs: dict[str, Any]) -> Any:
        self._whole.tally.whole_calls[reason] += 1
        with decoding(self._whole.module):
            return self._whole.original(**kwargs)


def _length_before_step(cache: Any, kwargs: dict[str, Any]) -> int | None:
    """Of the keys. None unless there is one new token for each text, after as many in every layer."""
    tokens, padding = (kwargs.get(named(cache, name)) for name in ("input_ids", "attention_mask"))
    layers = [*growing(cache).values()]
    if not all(isinstance(tensor, Tensor) for tensor in crossed(cache)):
        return None
    if not isinstance(tokens, Tensor) or tokens.shape[1:] != (1,):
        return None
    if not layers:
        return 0
    length = layers[0].get_seq_length()
    if not length or any(layer.get_seq_length() != length for layer in layers) or len(tokens) != len(layers[0].keys):
        return None
    fits = padding is None or (isinstance(padding, Tensor) and padding.shape == (len(tokens), length + 1))
    return length if fits else None
