import pytest
import torch
import torch.nn.functional as F
from kernel_backends import LAYOUTS, Backend, assert_near, find

NAME = "post_norm.post_norm"


@pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_gives_the_sum_after_a_norm_and_the_norm_of_that_sum(run, layout):
    x, weight, next_weight = LAYOUTS[layout](20, torch.float16), torch.randn(20), torch.randn(20)
    residual = torch.randn(x.shape).half()
    summed, normed = run(NAME, x, residual, weight, next_weight, 0.1, 1.0, rows=4)
    assert_near(summed, residual + F.rms_norm(x.double(), (20,), weight.double() + 1, 0.1), torch.float16)
    assert_near(normed, F.rms_norm(summed.double(), (20,), next_weight.double() + 1, 0.1), torch.float16)
    alone, nothing = run(NAME, x, residual, weight, None, 0.1, 1.0)
    assert torch.equal(alone, summed) and nothing is None


def test_a_row_that_would_not_fit_in_registers_is_refused():
    with pytest.raises(ValueError, match="at most 16384"):
        find(NAME)(x := torch.empty(16385), x, x, None, 1e-6)
