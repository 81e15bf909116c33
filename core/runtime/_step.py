"""One pass through a model over a cache of fixed size, and what its layers get in place of keys and values."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._patch import Patch


class Swap(NamedTuple):
    whole: Tensor
    """The model's mask over the whole cache."""
    given: Tensor | None = None
    """What the layer has in its place."""


class Step:
    """A layer that was verified without a mask, or with one of its window's length, gets that. Its keys carry ours."""

    def __init__(
        self, slots: dict[int, tuple[Tensor, Tensor, int | None]], length: Tensor, drops_masks: bool, exempt: set[Any]
    ) -> None:
        """`slots` holds the keys, the values and the window of each layer that has them.

        `exempt` holds the targets of layers that must keep the model's mask. One that fails without it joins them.
        """
        self._exempt = exempt
        self._slots, self._position, self._next_length = slots, length.view(1), length + 1
        self._mask_shapes = {(len(keys), 1, 1, keys.shape[2]) for keys, *_ in slots.values() if drops_masks}
        self._thread = threading.get_ident()
        self._swap: Swap | None = None
        self._cuts: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._handed: list[Shown] = []
        self._waiting = set(slots)

    def is_mine(self) -> bool:
        return threading.get_ident() == self._thread

    def is_complete(self) -> bool:
        return not self._waiting and all(shown.is_used for shown in self._handed)

    def update(
        self, layers: list[Any], key_states: Any, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        """Keys that are still to be rotated come as a function, and go on to a kernel that can store them."""
        self._waiting.remove(layer_idx)
        layers[layer_idx].cumulative_length = self._next_length
        keys, values, window = self._slots[layer_idx]
        token = Token(self._position, window, key_states, value_states)
        if self._swap is None and not callable(key_states):
            return token.store(keys, values)
        if self._swap and self._swap.given is not None and self._swap.given.shape[3] != window:
            raise RuntimeError("a layer's mask is not as long as its window")
        self._handed += [Shown(keys, self._swap, token), Shown(values, self._swap, token)]
        return tuple(self._handed[-2:])

    def call(self, patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        masks = [value for value in (*args, *kwargs.values()) if self._is_mask(value)]
        if len(masks) != 1 or patch.usable in self._exempt or _fits(patch, args, kwargs):
            return patch.run(args, kwargs)
        for swap in self._swaps(masks[0]):
            other_args = tuple(swap.given if value is swap.whole else value for value in args)
            other_kwargs = {name: swap.given if value is swap.whole else value for name, value in kwargs.items()}
            if _fits(patch, other_args, other_kwargs):
                try:
                    return self._swapped(patch, swap, other_args, other_kwargs)
                except Exception:
                    self._exempt.add(patch.usable)
                    raise
        return patch.run(args, kwargs)

    def _swapped(self, patch: Patch, swap: Swap, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._swap, before = swap, len(self._handed)
        result = patch.run(args, kwargs)
        self._swap = None
        if len(self._handed) == before or not all(shown.is_used for shown in self._handed[before:]):
            raise RuntimeError("a layer does not pass its cache's keys and values to attention")
        return result

    def _is_mask(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape in self._mask_shapes

    def _swaps(self, mask: Tensor) -> Iterator[Swap]:
        if mask.dtype is torch.bool:
            yield Swap(mask)
        for window in {window for *_, window in self._slots.values() if window}:
            if (id(mask), window) not in self._cuts:
                hidden = torch.finfo(mask.dtype).min if mask.is_floating_point() else 0
                places = torch.arange(window, device=mask.device) + self._position
                padded = F.pad(mask, (window - 1, 0), value=hidden)
                self._cuts[id(mask), window] = mask, padded.index_select(3, places)  # Holding the mask keeps its id.
            cut = self._cuts[id(mask), window][1]
            yield Swap(mask, cut)
            yield Swap(mask, cut[:1].expand_as(cut))  # As Transformers lays out a mask for texts without padding.


def _fits(patch: Patch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(target.check(args, kwargs) is None for target in patch.usable)


class Token(NamedTuple):
    """The new key and value, which see the `window` positions up to their own."""

    position: Tensor
    window: int | None
    key: Any
    value: Tensor

    def store(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        key = self.key() if callable(self.key) else self.key
        return keys.index_copy_(2, self.position, key), values.index_copy_(2, self.position, self.value)


class _Unknown:
    """A length that differs from one replay to the next."""

    def __bool__(self, *_: Any) -> bool:
        raise TypeError("the number of keys is not known inside a graph")

    __eq__ = __bool__


class Shown:
    """Keys or values, with their mask and a token to store. It is no tensor, so anything but attention raises."""

    def __init__(self, whole: Tensor, swap: Swap | None, token: Token) -> None:
        self._whole, self._swap, self._token, self.is_used = whole, swap, token, False
        batch, heads, length, size = whole.shape
        count = length if swap is None else _Unknown() if swap.given is None else swap.given.shape[3]
        self.shape = (batch, heads, count, size)
        self.dtype, self.device, self.ndim = whole.dtype, whole.device, whole.ndim

    def for_attention(self, values: "Shown", mask: Tensor | None, causal: bool) -> tuple[Tensor, Tensor, Any]:
        """The keys, the values and the mask that mean the same."""
        if causal:
            raise TypeError("attention over a cache of fixed size takes no causal flag")
        all_keys, all_values, mask, token = self.for_storing_attention(values, mask)
        return *token.store(all_keys, all_values), mask

    def for_storing_attention(self, values: "Shown", mask: Tensor | None) -> tuple[Tensor, Tensor, Any, Token]:
        """The same for a kernel that stores the token itself."""
        bias = mask if self._is_bias(mask) else None
        is_expected = (bias is not None or mask is self._swap.given) if self._swap else mask is not None
        if not is_expected or values._token is not self._token:
            raise TypeError("attention over a cache of fixed size takes only the mask that its layer was given")
        if any(
            new.shape != (*old.shape[:2], 1, old.shape[3])
            for new, old in zip(self._token[2:], (self, values), strict=True)
        ):
            raise TypeError("the new token does not fit the cache")
        self.is_used = values.is_used = True
        if self._swap:
            mask = self._swap.whole if bias is None else torch.where(self._swap.whole, bias, float("-inf"))
        return self._whole, values._whole, mask, self._token

    def _is_bias(self, mask: Tensor | None) -> bool:
        """Whether a layer that has no mask adds a score for each position of the whole cache, as T5's do."""
        is_unmasked = self._swap is not None and self._swap.given is None
        fits = mask is not None and mask.is_floating_point() and mask.shape[2:] == (1, self._whole.shape[2])
        return is_unmasked and fits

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
    if mask.shape[1] > 1:
        mask = mask.reshape(len(mask), keys.shape[1], -1, mask.shape[3])
    return F.scaled_dot_product_attention(rows, keys, values, mask, dropout_p, scale=scale).reshape(
        *query.shape[:3], -1
    )
