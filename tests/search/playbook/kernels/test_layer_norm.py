import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, LAYOUTS, assert_near


def exact(x, weight=None, bias=None):
    return F.layer_norm(x.double(), x.shape[-1:], *(None if t is None else t.double() for t in (weight, bias)), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 37, 128, 16500])
def test_rows_of_any_width_are_normalised(launch, dtype, width):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in ((3, width), width, width))
    assert_near(launch("layer_norm.layer_norm", x, weight, bias, 1e-5), exact(x, weight, bias), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_a_contiguous_result_as_in_eager(launch, layout):
    x, residual, bias = LAYOUTS[layout](20, torch.float32), LAYOUTS[layout](20, torch.float32), torch.randn(20)
    normed, summed = launch("layer_norm.add_layer_norm", x, residual, None, bias, 1e-5)
    assert torch.equal(summed, x + residual)
    assert_near(normed, exact(x + residual, None, bias))
    assert normed.is_contiguous()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [40, 16500])
def test_the_sum_can_be_left_out(launch, dtype, width):
    x, residual = torch.randn(2, 3, width).to(dtype)
    normed, summed = launch("layer_norm.add_layer_norm", x, residual, None, None, 1e-5, False)
    assert summed is None
    assert_near(normed, exact(x + residual), dtype)


@pytest.mark.parametrize("width", [100, 16500])
def test_rows_far_from_zero_keep_their_variance(launch, width):
    x = torch.randn(2, width) + 3000
    assert (launch("layer_norm.layer_norm", x, None, None, 1e-5) - exact(x)).abs().max() < 1e-3
