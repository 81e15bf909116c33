import pytest
import torch
from kernel_backends import DTYPES, LAYOUTS, assert_near


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 37, 128, 16500])
def test_rows_of_any_length_match_eager(launch, dtype, width):
    x = (torch.randn(3, width) + 500).to(dtype)
    assert_near(launch("softmax.softmax", x), x.double().softmax(-1), dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_a_contiguous_result_as_in_eager(launch, layout):
    x = LAYOUTS[layout](20, torch.float32)
    result = launch("softmax.softmax", x)
    assert_near(result, x.double().softmax(-1))
    assert result.is_contiguous()


@pytest.mark.parametrize("width", [37, 16500])
def test_masked_and_broken_rows_behave_as_in_eager(launch, width):
    x = torch.randn(5, width)
    x[0, :-5], x[1], x[2], x[3, 3], x[4, 3] = -torch.inf, -torch.inf, torch.finfo().min, torch.nan, torch.inf
    result = launch("softmax.softmax", x)
    assert_near(result, x.double().softmax(-1))
    assert not result[0, :-5].any()
