"""One call of a model as a CUDA graph, with inputs of its own and the proofs that each replay must pass."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ._capture import Capture
from ._facts import is_ordinary
from ._rehearsal import ONLY_MOVED, Rehearsal
from ._signatures import signature, untouched
from ._tally import Tally
from ._values import copied
from ._watch import has_changed

CHANGES_STATE = "the call changes its arguments or the model"
_STALE = "the model has changed"
UNPROVEN = "the mask or other data is not like that of the captured call"

# CUDA allows one capture at a time, so all packages in a process share the lock.
_capturing = vars(torch.cuda.graphs).setdefault("_one_capture_at_a_time", threading.RLock())


@dataclass(frozen=True)
class Bare:
    """A graph for a caller that fills its inputs, and has used its result before the next replay."""

    kwargs: dict[str, Any]
    replay: Callable[[], Any]
    is_stale: Callable[[], bool]


class Graph:
    def __init__(
        self,
        step: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        held: list[torch.Tensor],
        tally: Tally,
    ) -> None:
        # A replay starts before the model is checked, so the memory that it reads must outlive the weights.
        self._held = [tensor.untyped_storage() for tensor in held if is_ordinary(tensor)]
        inputs: dict[int, torch.Tensor] = {}
        with torch.inference_mode(False), torch.no_grad():  # Only ordinary tensors count their changes.
            args, kwargs = copied((args, kwargs))
            signature((args, kwargs), inputs)
            self._inputs, self._kwargs = list(inputs.values()), kwargs
            (device,) = gpus(self._inputs)
            self._twins = [(host, host.to(device)) for host in on_host(self._inputs)]
        is_untouched = untouched(self._inputs)
        rehearsal = self._rehearsal = Rehearsal(device, self._twins)

        def warm_up() -> None:
            rehearsal.is_capturing = False
            step(*args, **kwargs)
            if rehearsal.unmoved:  # As in a compiled model, where nothing sees what becomes of it.
                raise RuntimeError(ONLY_MOVED)

        def captured() -> tuple[Any, list[torch.Tensor]]:
            rehearsal.is_capturing = True
            result, answers = step(*args, **kwargs), rehearsal.answers
            return result, [torch.stack(answers).all()] if len(answers) > 1 else answers

        self._capture = Capture(device)
        with _capturing:
            tally.rehearsal = rehearsal
            try:
                self._result, self._flags = self._capture.record(warm_up, captured)
            finally:
                tally.rehearsal = None
        if not is_untouched():
            raise RuntimeError(CHANGES_STATE)
        copied(self._result)  # A result that cannot be copied is refused now, not in a later call.
        self._masks = [(mask, mask.clone()) for mask in rehearsal.masks.values()]

    def replay(
        self, inputs: list[torch.Tensor], watcher: Callable[[], bool | None], tally: Tally
    ) -> tuple[Any, str | None]:
        """The result, or the reason that it cannot be used. The checks run while the GPU works."""
        self._capture.take_turn()
        for own, given in zip(self._inputs, inputs, strict=True):
            own.copy_(given)
        for host, twin in self._twins:
            twin.copy_(host)
        self._capture.replay()
        result = copied(self._result)
        flags = [*self._flags, *((mask == rehearsed).all() for mask, rehearsed in self._masks)]
        if has_changed(watcher):
            return None, _STALE
        if not all(flags):
            return None, UNPROVEN
        self._count(tally)
        return result, None

    def bare(self, watcher: Callable[[], bool | None], tally: Tally) -> Bare | None:
        def replay() -> Any:
            self._capture.replay()
            self._count(tally)
            return self._result

        return None if self._flags or self._masks else Bare(self._kwargs, replay, lambda: has_changed(watcher))

    def _count(self, tally: Tally) -> None:
        tally.whole_calls["replayed"] += 1
        tally.served.update(self._rehearsal.served)
        for reason, calls in self._rehearsal.reasons.items():
            tally.fall_back(reason, calls)


def gpus(tensors: list[torch.Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.device.type == Capture.DEVICE}


def on_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.device.type != Capture.DEVICE]
