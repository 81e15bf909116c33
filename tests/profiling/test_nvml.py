from types import SimpleNamespace

import pynvml
import pytest
import torch

from kernelgrove.profiling import nvml


@pytest.fixture
def card(monkeypatch):
    """Stands in for the driver. `loads` are its successive readings; the last one stays."""
    card = SimpleNamespace(loads=[0], throttles=0, busy=[])

    def by_uuid(uuid):
        if uuid != "GPU-1":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return card

    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": lambda _: card,
        "DeviceGetHandleByUUID": by_uuid,
        "DeviceGetName": lambda _: "A card",
        "DeviceGetUUID": lambda _: "GPU-1",
        "DeviceGetMemoryInfo": unsupported,
        "DeviceGetUtilizationRates": lambda _: SimpleNamespace(
            gpu=card.loads.pop(0) if card.loads[1:] else card.loads[0]
        ),
        "DeviceGetProcessUtilization": lambda *_: [SimpleNamespace(pid=pid, smUtil=30) for pid in card.busy],
        "DeviceGetCurrentClocksThrottleReasons": lambda _: card.throttles,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.setattr(nvml, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(nvml, "_SETTLE_SECONDS", 0.02)
    monkeypatch.setattr(nvml, "_found_idle", {})
    return card


def watched(uuid="GPU-1"):
    with nvml.watch(uuid, ours=2) as spoilers:
        return spoilers


def test_a_card_is_listed_with_what_it_tells(card):
    card.loads = [40]
    assert nvml.cards() == [nvml.Card("A card", "GPU-1", None, None, 0.4)]


def test_our_own_fading_load_and_the_power_cap_spoil_nothing(card):
    card.loads, card.throttles = [100, 100, 30, 0], pynvml.nvmlClocksThrottleReasonSwPowerCap
    assert watched() == set()


def test_a_card_that_stays_busy_is_someone_elses(card):
    card.loads = [80]
    assert watched() == {"another process was using the card"}
    assert watched("GPU-2") == set()


def test_a_card_that_was_just_idle_is_looked_at_again_only_when_a_third_process_works(card):
    assert watched() == set()
    card.loads, card.busy = [80], [1, 2]
    assert watched() == set()
    card.busy = [1, 2, 3]
    assert watched() == {"another process was using the card"}


def test_throttling_is_noticed(card):
    card.throttles = pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
    assert watched("1") == {"the card was throttled by heat"}


@pytest.mark.gpu
def test_the_real_card_is_found_by_its_uuid():
    assert f"GPU-{torch.cuda.get_device_properties(0).uuid}" in [card.uuid for card in nvml.cards()]
