"""A key-value cache of fixed size, on which one decoding step can be captured and then replayed at any length."""

import functools
import importlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ._graphs import Graphs
from ._patch import Patch, StandIn


class Room:
    """Holds a growing cache's keys and values at their own positions, and leaves that cache with views of them.

    A step writes only the position after the last, so it may be run again, and one that fails has changed nothing.
    """

    def __init__(self, whole: StandIn, cache: Any, capacity: int) -> None:
        self._whole, self._capacity = whole, capacity
        with torch.inference_mode(False):  # Later calls write to these, in any mode.
            self._states = [t.new_zeros(*t.shape[:2], capacity, t.shape[3]) for t in states_of(cache)]
            self._length = self._states[0].new_zeros((), dtype=torch.long)
            self._padding = self._length.new_zeros(len(self._states[0]), capacity)
        self._views: list[Tensor | None] = [None] * len(self._states)
        self._kind = type(cache)
        self.nbytes = sum(state.nbytes for state in self._states)
        self.graphs = Graphs(whole.module, whole.tally, self._step)
        self.drops_masks = True
        self.failure: str | None = None

    def enter(self, cache: Any, length: int, padding: Tensor | None) -> None:
        """Copies the cache in, unless it is as the last step left it. Beam search, for one, replaces its tensors."""
        given = states_of(cache)
        if any(tensor is not view for tensor, view in zip(given, self._views, strict=True)):
            for state, tensor in zip(self._states, given, strict=True):
                start = length - tensor.shape[2]
                state[:, :, start:length] = tensor
                state[:, :, length:] = 0  # A mask does not hide a NaN that an earlier text left here.
                if start:
                    state[:, :, :start] = 0
            self._padding.zero_()
        self._length.fill_(length)
        if padding is not None:
            self._padding[:, : length + 1] = padding

    def leave(self, cache: Any, length: int) -> None:
        """Makes the cache what its own `update` would have made it."""
        for layer, keys, values in zip(cache.layers, self._states[::2], self._states[1::2], strict=True):
            kept = length
            if layer.is_sliding:
                layer.cumulative_length, kept = length, min(length, layer.sliding_window - 1)
            layer.keys, layer.values = keys.narrow(2, length - kept, kept), values.narrow(2, length - kept, kept)
        self._views = [*states_of(cache)]

    def _step(self, cache_name: str, is_padded: bool, /, **kwargs: Any) -> Any:
        step, tally = _Step(self._states, self._length, self.drops_masks), self._whole.tally
        layer_type = importlib.import_module("transformers").StaticLayer
        # The model makes its masks as for a static cache. The guards know the cache by its class, so that stays.
        cache = self._kind()
        cache.layers = [layer_type(max_cache_len=self._capacity) for _ in self._states[::2]]
        for layer in cache.layers:
            layer.cumulative_length, layer.is_initialized = self._length, True
        cache.update = functools.partial(step.update, cache.layers)
        tally.step = step
        try:
            with _ScalarsOnDevice():
                mask = self._padding if is_padded else None
                result = self._whole.original(**kwargs, attention_mask=mask, **{cache_name: cache})
        finally:
            tally.step = None
        if list(result) != ["logits", cache_name] or result[cache_name] is not cache or step.waiting:
            raise RuntimeError("it returns more than logits, or does not update each layer of its cache once")
        return type(result), result["logits"]


def states_of(cache: Any) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


class _Step:
    """One pass through the model. A layer that was verified without a mask gets none: its keys carry the mask."""

    def __init__(self, states: list[Tensor], length: Tensor, drops_masks: bool) -> None:
        self._states, self._position, self._next_length = states, length.view(1), length + 1
        self._mask_shape = (len(states[0]), 1, 1, states[0].shape[2]) if drops_masks else None
        self._thread = threading.get_ident()
        self._mask: Tensor | None = None
        self._handed: list[Shown] = []
        self.waiting = set(range(len(states) // 2))

    def is_mine(self) -> bool:
        return threading.get_ident() == self._thread

    def update(
        self, layers: list[Any], key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        self.waiting.remove(layer_idx)
        layers[layer_idx].cumulative_length = self._next_length
        keys = self._states[2 * layer_idx].index_copy_(2, self._position, key_states)
        values = self._states[2 * layer_idx + 1].index_copy_(2, self._position, value_states)
        if self._mask is None:
            return keys, values
        self._handed += [Shown(keys, self._mask), Shown(values, self._mask)]
        return tuple(self._handed[-2:])

    def call(self, patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = [value for value in (*args, *kwargs.values()) if self._is_mask(value)]
        if len(masks) != 1 or _fits(patch, args, kwargs):
            return patch.run(args, kwargs)
        bare_args = tuple(None if value is masks[0] else value for value in args)
        bare_kwargs = {name: None if value is masks[0] else value for name, value in kwargs.items()}
        if not _fits(patch, bare_args, bare_kwargs):
            return patch.run(args, kwargs)
        self._mask, self._handed = masks[0], []
        result = patch.run(bare_args, bare_kwargs)
        self._mask = None
        if not self._handed or not all(shown.is_used for shown in self._handed):
            raise RuntimeError("a layer does not pass its cache's keys and values to attention")
        return result

    def _is_mask(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype is torch.bool and value.shape == self._mask_shape


def _fits(patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(target.check(args, kwargs) is None for target in patch.usable)


class _Unknown:
    """A length that differs from one replay to the next."""

    def __bool__(self, *_: Any) -> bool:
        raise TypeError("the number of keys is not known inside a graph")

    __eq__ = __bool__


class Shown:
    """The keys or the values that a mask shows. It is no tensor, so that anything but attention raises an error."""

    def __init__(self, whole: Tensor, mask: Tensor) -> None:
        self._whole, self._mask, self.is_used = whole, mask, False
        batch, heads, _, size = whole.shape
        self.shape, self.dtype, self.device = (batch, heads, _Unknown(), size), whole.dtype, whole.device

    def for_attention(self, values: "Shown", mask: Tensor | None, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, the values and the mask that mean the same."""
        if mask is not None or causal or values._mask is not self._mask:
            raise TypeError("attention over a cache of fixed size takes no further mask")
        self.is_used = values.is_used = True
        return self._whole, values._whole, self._mask

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _attend(*args, **kwargs or {}) if function is F.scaled_dot_product_attention else NotImplemented


def _attend(
    query: Tensor,
    key: Shown,
    value: Shown,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The heads of a group become rows of one head, since torch has no fused kernel for groups under a mask."""
    keys, values, mask = key.for_attention(value, attn_mask, is_causal)
    rows = query.reshape(len(query), keys.shape[1], -1, query.shape[3])
    return F.scaled_dot_product_attention(rows, keys, values, mask, dropout_p, scale=scale).reshape(
        *query.shape[:3], -1
    )


class _ScalarsOnDevice(TorchFunctionMode):
    """Transformers makes additive masks with `torch.tensor(0.0, device=...)`, a copy that a capture forbids."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), args[0], **kwargs or {})
        return function(*args, **kwargs or {})
