import pytest
import torch
from kernel_backends import DTYPES, LAYOUTS, assert_near, find, same_order


def exact(x, scale=1.0, eps=1e-6):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * scale


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 37, 128, 16500])
def test_rows_of_any_width_are_normalised(launch, dtype, width):
    x, weight = torch.randn(3, width).to(dtype), torch.randn(width).to(dtype)
    assert_near(launch("rms_norm.rms_norm", x, weight, 1e-6), exact(x, weight.double()), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_have_the_layout_that_eager_gives(launch, layout):
    x, residual = LAYOUTS[layout](20, torch.float32), LAYOUTS[layout](20, torch.float32)
    normed, summed = launch("rms_norm.add_rms_norm", x, residual, None, 1e-6)
    assert torch.equal(summed, x + residual)
    assert_near(normed, exact(x + residual))
    assert same_order(normed, x + residual) and same_order(summed, x + residual)


def test_the_offset_is_added_to_a_weight_of_another_dtype(launch):
    x, weight = torch.randn(4, 24).half(), torch.randn(48)[::2]
    assert_near(launch("rms_norm.rms_norm", x, weight, 0.5, 1.0), exact(x, weight.double() + 1, 0.5), torch.float16)


def test_the_sum_is_rounded_before_the_norm(launch):
    x, residual, weight = torch.randn(4, 64).half(), torch.randn(4, 64).half(), torch.randn(64).half()
    normed, summed = launch("rms_norm.add_rms_norm", x, residual, weight, 1e-6)
    assert torch.equal(summed, x + residual)
    assert torch.equal(normed, launch("rms_norm.rms_norm", summed, weight, 1e-6))


def test_a_residual_broadcasts_and_promotes(launch):
    x, residual = torch.randn(3, 16).half(), torch.randn(2, 3, 16)
    normed, summed = launch("rms_norm.add_rms_norm", x, residual, None, 1e-6)
    assert torch.equal(summed, x + residual)
    assert_near(normed, exact(x + residual))


def test_squares_beyond_float16_do_not_overflow(launch):
    x = (torch.randn(2, 64) * 10000).half()
    assert_near(launch("rms_norm.rms_norm", x, None, 1e-6), exact(x), torch.float16)


@pytest.mark.parametrize("weight", [torch.ones(7), torch.ones(8, dtype=torch.float64), torch.ones(8, device="meta")])
def test_a_weight_that_does_not_fit_is_refused(weight):
    with pytest.raises(ValueError, match="Expected"):
        find("rms_norm.rms_norm", "_cpu")(torch.ones(2, 8), weight, 1e-6)
