import pytest
from samples import CPU, GPU, Planted, target, timed

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.types import Evaluation
from kernelgrove.search.forest import Forest
from kernelgrove.storage.store import Store


@pytest.mark.parametrize(
    ("edits", "paid", "is_open"),
    [
        ([timed(2)], set(), False),
        ([None], set(), False),
        ([timed(2)], {"claude"}, True),
        ([Evaluation("wrong", "It differs.")], set(), True),
        ([timed(2)] * 4, set(), True),
    ],
)
def test_a_part_waits_while_the_target_around_it_goes_well(edits, paid, is_open):
    planted = Planted(Store(), target("net", ("",)), target("block"))
    for number, evaluation in enumerate(edits):
        planted.add(planted.roots["net"], f"edit_{number}", evaluation)
    assert ("block" in Forest(planted.store, planted.id, planted.trace, paid).open_targets) == is_open


@pytest.mark.parametrize(("device", "is_open"), [(GPU, False), (CPU, True)])
def test_a_part_waits_on_a_gpu_until_the_losing_edit_around_it_is_tuned(device, is_open):
    planted = Planted(Store(), target("net", ("",)), target("block"), device=device)
    first = planted.add(planted.roots["net"], Candidate("TILE: Literal[1, 2] = 1"), timed(0.8))
    assert ("block" in Forest(planted.store, planted.id, planted.trace, set()).open_targets) == is_open
    planted.add(first, Candidate("TILE: Literal[1, 2] = 2"), timed(0.9), author="tuner")
    assert "block" in Forest(planted.store, planted.id, planted.trace, set()).open_targets
