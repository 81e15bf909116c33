import pytest
import torch
from kernel_backends import DTYPES, assert_near
from sequence_models import exactly

from kernelgrove.search.playbook.entries.selective_scan import reference

NAME = "selective_scan.selective_scan"


def operands(batch, length, channels, size, dtype=torch.float32):
    """As a model has them: cut from merged projections, with the steps dense along the tokens."""
    x, gate = torch.randn(batch, length, 2 * channels).to(dtype).chunk(2, -1)
    b, c = torch.randn(batch, length, 2 * size).to(dtype).chunk(2, -1)
    step = torch.randn(batch, channels, length).to(dtype).mT
    skip, bias, state = torch.randn(channels), torch.randn(channels) - 3, torch.randn(batch, channels, size)
    return x, step, -torch.rand(channels, size) * 4, b, c, skip, gate, bias, state, True


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_state_is_carried_from_chunk_to_chunk(launch, dtype):
    arguments = operands(2, 70, 75, 5, dtype) if launch.name == "cpp" else operands(2, 19, 3, 3, dtype)
    result, last = launch(NAME, *arguments, **({} if launch.name == "cpp" else {"chunk": 16, "channels": 2}))
    expected, expected_last = exactly(reference, *arguments)
    assert_near(result, expected, dtype, slack=2)
    assert_near(last, expected_last, slack=2)


def test_the_optional_operands_may_be_left_out_and_the_result_may_be_wide(launch):
    x, step, a, b, c, *_ = operands(1, 5, 2, 2, torch.bfloat16)
    x, step = x.mT.contiguous().mT, step.abs().repeat_interleave(2, 1).contiguous()[:, ::2, ::1]
    result, _ = launch(NAME, x, step, a, b, c, None, None, None, None, False, True)
    assert_near(result, exactly(reference, x, step, a, b, c)[0])


def test_softplus_keeps_the_digits_of_small_steps_and_does_not_overflow(launch):
    step = torch.tensor([-30, -12, -7, -2.8, -2.7, -1, 0, 3, 25, 200, 6e4])[None, None]
    ones = torch.ones(1, 1, 1)
    result, _ = launch(NAME, torch.ones_like(step), step, -torch.ones(11, 1), ones, ones, None, None, None, None, True)
    torch.testing.assert_close(result, torch.nn.functional.softplus(step.double()).float(), rtol=3e-6, atol=0)


def test_no_tokens_leave_the_state_as_it_was(launch):
    arguments = operands(2, 0, 3, 2)
    assert torch.equal(launch(NAME, *arguments)[1], arguments[8])


def test_operands_that_do_not_fit_are_refused(launch):
    x, step, a, b, c, *_ = operands(1, 4, 3, 2)
    with pytest.raises(ValueError, match=r"`c` of shape \(1, 4, 2\)"):
        launch(NAME, x, step, a, b, c[:, :3])
