import pytest
import torch
from kernel_backends import DTYPES, find
from sequence_models import exactly

from kernelgrove.profiling.simulator import interpreting
from kernelgrove.search.playbook.entries.gated_delta_rule import reference

NAME = "gated_delta_rule.gated_delta_rule"
ERRORS = {torch.float32: 3e-6, torch.bfloat16: 6e-3, torch.float16: 4e-4}


def operands(batch, length, dtype=torch.float32, centre=0):
    merged = (torch.randn(batch, length, 2 * 20 + 2 * 19) + centre).to(dtype)
    query, key, value = merged.split([20, 20, 38], -1)
    decay, beta = -torch.rand(batch, 2, length).mT / 8, torch.rand(batch, length, 2).to(dtype)
    heads = (query[:, :, None], key[:, :, None], value.unflatten(-1, (2, 19)))
    return *heads, decay, beta, torch.randn(batch, 2, 20, 19)


def assert_follows_the_recurrence(results, expected, error):
    for result, exact in zip(results, expected, strict=True):
        assert (result - exact).norm() < error * exact.norm()


@pytest.mark.parametrize(("length", "dtype"), [*((3, dtype) for dtype in DTYPES), (70, torch.bfloat16)])
def test_shared_key_heads_and_an_earlier_state_follow_the_recurrence(launch, length, dtype):
    arguments = operands(2, length, dtype)
    results = launch(NAME, *arguments, 20**-0.5, 1e-6)
    assert [result.dtype for result in results] == [dtype, torch.float32]
    assert_follows_the_recurrence(results, exactly(reference, *arguments, True, 1e-6), ERRORS[dtype])


@pytest.mark.parametrize(("dtype", "steepness"), [(torch.float32, 0.2), (torch.bfloat16, 0.2), (torch.float32, 500)])
def test_each_row_of_the_state_may_have_its_own_decay(launch, dtype, steepness):
    *heads, _, beta, state = operands(1, 19, dtype)
    arguments = (*heads, -steepness * torch.rand(1, 20, 19, 2).movedim(1, 3), beta, state)
    results = launch(NAME, *arguments, 1.0, 1e-6)
    assert_follows_the_recurrence(results, exactly(reference, *arguments, False, 1e-6), ERRORS[dtype])


def test_keys_that_are_nearly_the_same_do_not_cancel(launch):
    *heads, decay, beta, _ = operands(1, 64, torch.bfloat16, centre=30)
    arguments = (*heads, decay * 0, beta * 0 + 0.99, None)
    results = launch(NAME, *arguments, 1.0, 1e-6)
    assert_follows_the_recurrence(results, exactly(reference, *arguments, False, 1e-6), 0.01)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_steep_decay_does_not_overflow_and_norms_are_optional(launch, dtype):
    query, key, value, decay, beta, _ = operands(1, 20, dtype)
    arguments = (query, key / 5, value, decay * 4000, beta)
    assert_follows_the_recurrence(launch(NAME, *arguments), exactly(reference, *arguments), ERRORS[dtype])


def test_heads_that_cannot_share_keys_are_refused(launch):
    query, key, *rest = operands(1, 2)
    with pytest.raises(ValueError, match="2 value heads cannot share 3 key heads"):
        launch(NAME, query.expand(1, 2, 3, 20), key.expand(1, 2, 3, 20), *rest)


def aligned_operands(length):
    heads = [torch.randn(1, length, 1, 32).bfloat16() for _ in range(3)]
    return *heads, -torch.rand(1, length, 1) / 8, torch.rand(1, length, 1).bfloat16(), None


@pytest.mark.parametrize("centre", [0, 30])
def test_aligned_heads_follow_the_recurrence_in_whole_chunks(launch, centre):
    query, key, *others = aligned_operands(70)
    arguments = (query + centre, key + centre, *others)
    results = launch(NAME, *arguments, 32**-0.5, 1e-6)
    assert_follows_the_recurrence(results, exactly(reference, *arguments, True, 1e-6), 0.01)


def test_only_aligned_heads_get_the_four_warps_that_wgmma_needs():
    with interpreting() as launches:
        find(NAME)(*operands(1, 9, torch.bfloat16))
        find(NAME)(*aligned_operands(9))
    assert [walk.options["num_warps"] for walk in launches[1::2]] == [2, 4]
