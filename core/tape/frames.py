"""What the frames of the model's running code tell: the names of its values, and where it loops."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch.fx import Node

from kernelgrove.core.tape.graph import Untapeable, notes

MOST_REPEATS = 32
FEW_REPEATS = 16
"""A loop that runs longer is kept whole if it can be, as is any loop over a size."""
_PLUMBING = ("kernelgrove.core.", "torch._", "torch.overrides", "torch.nn.modules.module")


def is_of_the_model(frame: FrameType) -> bool:
    return not frame.f_globals.get("__name__", "").startswith(_PLUMBING)


def model_frames() -> list[FrameType]:
    """Those of the model's own code, from the innermost."""
    frames, frame = [], sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") != "kernelgrove.core.tape.record":
        if is_of_the_model(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames


def name_steps(frames: Sequence[FrameType], step_of: Callable[[Any], Node | None]) -> None:
    """A step keeps the first variable that held its value. A parameter is only a hint."""
    for frame in reversed(frames):
        parameters = frame.f_code.co_varnames[: frame.f_code.co_argcount]
        for name, local in frame.f_locals.items():
            if (node := step_of(local)) and name[0] != "_" and name != "input":
                kind = "hint" if name in parameters else "name"
                setattr(notes(node), kind, getattr(notes(node), kind) or name)


class Repeats:
    """Counts how often each module's code comes by each instruction."""

    def __init__(self) -> None:
        self._counts: Counter[object] = Counter()
        self._earlier: dict[object, Sequence[FrameType]] = {}

    def looping(self, path: str, frames: Sequence[FrameType]) -> list[FrameType] | None:
        """At the turn that makes a loop long, the frames that have lasted: it is in one of them, not in its helpers."""
        place = (path, *((frame.f_code, frame.f_lasti) for frame in frames))
        self._counts[place] += bool(frames)
        if (count := self._counts[place]) > MOST_REPEATS:
            raise Untapeable("it has a long loop")
        if count == FEW_REPEATS:
            self._earlier[place] = frames
        return [frame for frame in frames if frame in self._earlier[place]] if count == FEW_REPEATS + 1 else None
