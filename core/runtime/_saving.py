"""Shows moved weights in a state dict as they lay before, so that it saves to the same bytes and is still live."""

import copy
import weakref
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_mirrors: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()
"""Tied weights must share their memory in a state dict too."""

_owners: WeakValueDictionary[int, torch.UntypedStorage] = WeakValueDictionary()
"""By address, the storages that own the memory of pinned weights."""

_slices: WeakValueDictionary[tuple[Any, ...], torch.UntypedStorage] = WeakValueDictionary()
"""The storages that state dicts have over the memory of merged weights."""

_entries: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
"""The tensors of state dicts that lie in such slices."""


class Mirror(Tensor):
    """A copy of a weight with other strides, or a view of one. It is renewed for each use, and passes writes on."""

    _whole: Any
    """The whole copy. Its attribute `weight` is what it copies."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """A parameter made of one keeps this class, which Accelerate then calls to make the next parameter."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mirrors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Mirror)]
        with torch._C.DisableTorchFunctionSubclass():
            for mirror in mirrors if function.__name__ != "__get__" else ():
                _copy(mirror._whole, mirror._whole.weight)
            versions = [mirror._version for mirror in mirrors]
            result = function(*args, **(kwargs or {}))
            for mirror, version in zip(mirrors, versions, strict=True):
                if mirror._version != version:
                    _copy(mirror._whole.weight, mirror._whole)
            return tree_map_only(Tensor, lambda tensor: _followed(tensor, mirrors), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> Tensor:
        _copy(self._whole, self._whole.weight)
        with torch._C.DisableTorchFunctionSubclass():
            return nn.Parameter(self.detach(), self.requires_grad) if isinstance(self, nn.Parameter) else self.detach()


def _copy(target: Tensor, source: Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def _followed(tensor: Tensor, mirrors: list[Mirror]) -> Tensor:
    for mirror in mirrors if type(tensor) is Tensor and tensor.layout is torch.strided else ():
        if tensor.untyped_storage() is mirror.untyped_storage():
            return _as_mirror(tensor, mirror._whole)
    return tensor


def _as_mirror(tensor: Tensor, whole: Tensor) -> Mirror:
    mirror = tensor.as_subclass(Mirror)
    mirror._whole = whole
    return mirror


def _mirror_key(weight: Tensor, strides: tuple[int, ...]) -> tuple[Any, ...]:
    place = weight.untyped_storage()._cdata, weight.storage_offset()
    return *place, weight.dtype, weight.shape, weight.stride(), strides


def _mirror(weight: Tensor, strides: tuple[int, ...]) -> Tensor:
    key = _mirror_key(weight, strides)
    with torch.inference_mode(False):  # Only an ordinary tensor counts its writes.
        if (whole := _mirrors.get(key)) is None:
            whole = torch.empty_strided(weight.shape, strides, dtype=weight.dtype, device=weight.device)
            _mirrors[key], vars(whole)["weight"] = whole, weight
        _copy(whole, weight)
        return _as_mirror(whole.data, whole)


def _slice(owner: torch.UntypedStorage, start: int, size: int) -> torch.UntypedStorage:
    return _slices.setdefault((owner.device, owner.data_ptr() + start, size), owner[start : start + size])


def held_slice(own: torch.UntypedStorage, address: int, size: int) -> torch.UntypedStorage | None:
    """The storage through which a state dict still sees a merged weight, which lies at this address in `own`."""
    found = _slices.get((own.device, address, size))
    return None if found is own else found


def hand_over(weight: Tensor, strides: tuple[int, ...]) -> bool:
    """Makes the weight's entry in a state dict its memory, as if it had never moved. False if none is held."""
    storage = held_slice(weight.untyped_storage(), weight.data_ptr(), weight.nbytes)
    if (whole := _mirrors.get(_mirror_key(weight, strides))) is not None:
        _copy(whole, weight)
        storage, vars(whole)["weight"] = whole.untyped_storage(), whole.data
    elif storage is None or weight.stride() != strides:
        return False
    weight.data = weight.new_empty(0).set_(storage, 0, weight.shape, strides)
    return True


def pin(weights: list[Tensor]) -> None:
    """Has weights borrow their memory, so that it stays for as long as a state dict holds a slice of it.

    `share_memory_` frees what a storage on the CPU owns, even while it has slices.
    """
    borrowed: dict[int, torch.UntypedStorage] = {}
    for weight in {id(weight): weight for weight in weights if weight.is_cpu and weight.numel()}.values():
        owner = weight.untyped_storage()
        if _owners.setdefault(address := owner.data_ptr(), owner) is not owner:
            continue
        if address not in borrowed:
            borrowed[address] = owner[:]
            for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
                setattr(borrowed[address], name, partial(_share, weakref.ref(borrowed[address]), name))
        offset = int(weight.storage_offset())
        weight.data = weight.new_empty(0).set_(borrowed[address], offset, weight.shape, weight.stride())


def _share(borrower: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    """Torch moves a storage into the memory that processes share. The entries of state dicts move with it."""
    storage = borrower()
    old = storage.data_ptr()
    handle = getattr(torch.UntypedStorage, method)(storage, *args, **kwargs)
    for entry in list(_entries.values()):
        if entry.is_cpu and 0 <= (start := entry.data_ptr() - old) < storage.nbytes():
            with torch.inference_mode(entry.is_inference()):
                moved = _slice(storage, start, entry.nbytes)
                entry.data = entry.new_empty(0).set_(moved, 0, entry.shape, entry.stride())
    return handle


def as_before(
    name: str, own: tuple[int, ...], given: tuple[int, ...], _: nn.Module, state: Any, prefix: str, metadata: Any
) -> None:
    """A hook for one weight, whose `own` strides `prepare` changed to those `given`, or which it merged with others."""
    tensor = state.get(prefix + name)
    if type(tensor) is not Tensor or tensor.is_meta or tensor.stride() != given:
        return
    storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
    is_merged = tensor.is_contiguous() and 0 < tensor.nbytes < storage.nbytes()
    owner = storage if not tensor.is_cpu or storage.is_shared() else _owners.get(storage.data_ptr())
    if own != given or (is_merged and owner is None):
        state[prefix + name] = _mirror(tensor, own)
    elif is_merged and owner is not None:
        entry = tensor.new_empty(0).set_(_slice(owner, start, tensor.nbytes), 0, tensor.shape, given)
        state[prefix + name] = _entries[id(entry)] = entry
