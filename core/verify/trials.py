"""The inputs that a candidate is tried on. A trial is a recipe and a seed, so any process can make its tensors."""

from dataclasses import dataclass, replace
from typing import Literal

Values = Literal["recorded", "shifted", "scaled", "fresh", "unit", "large", "tiny", "above", "below", "uneven"]
Weights = Literal["recorded", "fresh", "unit"]
TIMED: tuple[Values, ...] = ("shifted", "scaled", "recorded")
"""Timed calls take the first of these that the reference accepts. All are cheap, and as realistic as the recording."""

_VALUES: dict[Values, str] = {
    "recorded": "the recorded inputs",
    "shifted": "the inputs of a timed call",
    "scaled": "the inputs of a timed call",
    "fresh": "fresh inputs of both signs",
    "unit": "inputs of size about 1",
    "large": "large inputs (about 100)",
    "tiny": "tiny inputs (about 0.001)",
    "above": "inputs far above zero",
    "below": "inputs far below zero",
    "uneven": "inputs whose rows differ in size",
}
_WEIGHTS: dict[Weights, str] = {
    "recorded": "",
    "fresh": " and fresh weights, written in place after set-up",
    "unit": " and fresh weights of unit gain, written in place after set-up",
}


@dataclass(frozen=True)
class Trial:
    values: Values = "recorded"
    weights: Weights = "recorded"
    other: Literal["", "masks", "indices", "layer indices"] = ""
    """What else differs from the recording, while staying valid."""
    call: int = 0
    """Which of the recording's calls, with the unseen ones after the timed ones."""
    seed: int = 0

    def __str__(self) -> str:
        other = f", with other {self.other}" if self.other else ""
        return f"{_VALUES[self.values]}{_WEIGHTS[self.weights]}{other}"


_VARIED = (
    Trial("fresh"),
    Trial("large"),
    Trial("tiny"),
    Trial("above"),
    Trial("below"),
    Trial("uneven"),
    Trial("fresh", "fresh"),
    Trial("unit", "unit"),
    Trial("unit", "unit", "masks"),
    Trial("unit", "unit", "indices"),
    Trial("unit", "unit", "layer indices"),
)


def plan(calls: int, thorough: bool) -> list[Trial]:
    """The very first call comes first. Finalists also face values that the search never saw, at every size."""
    trials = [Trial(call=call) for call in range(calls)]
    trials += [*_VARIED, *(Trial("unit", "unit", call=call) for call in range(1, calls))]
    if thorough:
        trials += [replace(trial, call=index % calls, seed=1) for index, trial in enumerate(_VARIED, start=1)]
    return trials
