import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, LAYOUTS, assert_near

NAME = "gated_rms_norm.gated_rms_norm"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gate_is_read_where_it_lies(launch, layout):
    gate, weight = LAYOUTS[layout](20, torch.float32), torch.randn(20)
    x = torch.randn(gate.shape)
    expected = F.rms_norm(x.double(), (20,), weight.double() + 1, 1e-6) * F.silu(gate.double())
    assert_near(launch(NAME, x, gate, weight, "silu", 1e-6, 1.0), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_squares_do_not_overflow_in_half_precision(launch, dtype):
    x, gate = (torch.randn(3, 72) * 1000).to(dtype), torch.randn(3, 72).to(dtype)
    expected = F.rms_norm(x.double(), (72,), None, 1e-5) * gate.double().sigmoid()
    assert_near(launch(NAME, x, gate, None, "sigmoid", 1e-5), expected, dtype)
