"""The machine's GPUs as NVML sees them, without starting CUDA."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True)
class Card:
    """What the card will not tell, as one with unified memory or in MIG mode will not, is None."""

    name: str
    uuid: str
    used_bytes: int | None
    total_bytes: int | None
    load: float | None


def cards() -> list[Card]:
    """Empty where there is no driver. NVML's order is not CUDA's."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        handles = (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(pynvml.nvmlDeviceGetCount()))
        return [_card(handle) for handle in handles if handle is not None]
    finally:
        pynvml.nvmlShutdown()


def _card(handle: Any) -> Card:
    memory, rates = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle), _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Card(
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        memory and memory.used,
        memory and memory.total,
        rates and rates.gpu / 100,
    )


def _ask(question: Callable[[Any], Any], about: Any) -> Any:
    try:
        return question(about)
    except pynvml.NVMLError:
        return None
