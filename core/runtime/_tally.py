"""Counts what became of a model's calls, and speaks up once if the kernels go unused."""

import warnings
from collections import Counter
from typing import Any


class Tally:
    def __init__(self) -> None:
        self.patches = 0
        self.served: Counter[str] = Counter()
        """By target."""
        self.reasons: Counter[str] = Counter()
        self.whole_calls: Counter[str] = Counter()
        """How a model with a finishing mode ran: `replayed`, `compiled`, or the reason for neither."""
        self.rehearsal: Any = None
        """Set while a graph is made, when it takes over each patch's decision."""
        self.step: Any = None
        """Set while a decoding step runs on a cache of fixed size, when it sees each patch's arguments first."""
        self._served_before = 0
        self._streak = 0
        self._has_warned = False

    def fall_back(self, reason: str, calls: int = 1, is_lasting: bool = False) -> None:
        """Unless `is_lasting`, other calls may be served: tokens but not prompts, or all but the first."""
        self.reasons[reason] += calls
        if self._has_warned:
            return
        if (served := self.served.total()) != self._served_before:
            self._served_before, self._streak = served, 0
        self._streak += calls
        if self._streak >= self.patches * (1 if is_lasting else 2) and (is_lasting or not served):
            self.warn(f"calls are running the original code, because {reason}")

    def warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{__package__}: {message}. See {__package__}.stats(model).", RuntimeWarning, stacklevel=2)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model counts from zero."""
        return Tally, (), {"patches": self.patches}
