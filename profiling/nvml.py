"""NVIDIA cards as the driver sees them, without torch and without starting CUDA."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import pynvml

T = TypeVar("T")
_POLL_SECONDS = 0.02
_SETTLE_SECONDS = 2.2
# Not the software power cap: a busy card sits at it all the time, and it slows both sides of a comparison alike.
_THROTTLES = {
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "its power supply",
}
_IDLE_PERCENT = 5
_TRUST_SECONDS = 20
_found_idle: dict[str, float] = {}


@dataclass(frozen=True)
class Card:
    """What the card will not tell, as one with unified memory or in MIG mode will not, is None."""

    name: str
    uuid: str
    used_bytes: int | None
    total_bytes: int | None
    load: float | None
    """The share of the last moment in which a kernel ran, from 0 to 1."""


def cards() -> list[Card]:
    """Empty where there is no driver. NVML's order ignores CUDA_VISIBLE_DEVICES: match a torch device by `uuid`."""
    with _session() as started:
        count = _asked(pynvml.nvmlDeviceGetCount) if started else 0
        return [card for index in range(count or 0) if (card := _asked(_card, index))]


@contextmanager
def watch(uuid: str, ours: int) -> Iterator[set[str]]:
    """Watches a card while `ours` processes are timed. Afterwards the set holds what spoiled that, in words."""
    spoilers: set[str] = set()
    with _session() as started:
        name = uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"  # torch leaves the prefix off.
        if not (started and uuid and (handle := _asked(pynvml.nvmlDeviceGetHandleByUUID, name))):
            yield spoilers
            return
        done, start = threading.Event(), time.time()
        poller = threading.Thread(target=_poll, args=(handle, done, spoilers))
        poller.start()
        try:
            yield spoilers
        finally:
            done.set()
            poller.join()
        samples = _asked(pynvml.nvmlDeviceGetProcessUtilization, handle, int(start * 1e6)) or ()
        # A container may hide other processes, so the slow look is also taken every so often without a cause.
        if (
            len({each.pid for each in samples if each.smUtil}) > ours
            or start > _found_idle.get(name, 0) + _TRUST_SECONDS
        ):
            _found_idle[name] = 0 if _stays_busy(handle) else start
            if not _found_idle[name]:
                spoilers.add("another process was using the card")


def _poll(handle: Any, done: threading.Event, spoilers: set[str]) -> None:
    while True:
        reasons = _asked(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
        spoilers.update(f"the card was throttled by {cause}" for bit, cause in _THROTTLES.items() if reasons & bit)
        if done.wait(_POLL_SECONDS):
            return


def _stays_busy(handle: Any) -> bool:
    """Our workers are idle now, so a load that lasts is someone else's. Process ids would not tell in a container.

    NVML averages the load over periods of up to a second, so our own work may take two to leave the figure.
    """
    for _ in range(round(_SETTLE_SECONDS / _POLL_SECONDS)):
        rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, handle)
        if rates is None or rates.gpu <= _IDLE_PERCENT:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def _card(index: int) -> Card:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _asked(pynvml.nvmlDeviceGetUtilizationRates, handle)
    name, uuid = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlDeviceGetUUID(handle)
    return Card(name, uuid, memory and memory.used, memory and memory.total, rates and rates.gpu / 100)


def _asked(question: Callable[..., T], *args: Any) -> T | None:
    """Cards differ in what they support, and containers in what they allow."""
    try:
        return question(*args)
    except pynvml.NVMLError:
        return None


@contextmanager
def _session() -> Iterator[bool]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        pynvml.nvmlShutdown()
