import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, Backend, assert_near, find

from kernelgrove.profiling.simulator import compile_for_gpus

NAME = "window_attention.window_attention"


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    return Backend(request.param)


def merged(windows, tokens, size, dtype, device="cpu"):
    return torch.randn(windows, tokens, 3, 2, size, device=device).to(dtype).permute(2, 0, 3, 1, 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("windows", "rows"), [(4, 0), (2, 16), (0, 0)])
def test_views_of_one_projection_meet_a_mask_that_repeats_for_each_image(launch, dtype, windows, rows):
    q, k, v = merged(windows, 25, 24, dtype)
    bias, mask = torch.randn(2, 25, 25).to(dtype), (-100.0 * (torch.rand(2, 1, 25, 25) < 0.3)).to(dtype)
    scores = q.double() @ k.double().mT * 0.3 + bias + mask.repeat(windows // 2, 1, 1, 1)
    assert_near(launch(NAME, q, k, v, bias, mask, 0.3, rows=rows), scores.softmax(-1) @ v.double(), dtype, slack=3)


def test_a_row_that_is_all_masked_gives_zeros_as_torch_does(launch):
    bias = torch.zeros(4, 4)
    bias[1] = -torch.inf
    q, k, v = merged(1, 4, 8, torch.float32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(launch(NAME, q, k, v, bias, None), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [NAME, "shifted_windows.shifted_windows"])
def test_cosine_scores_are_those_of_normalised_rows_even_where_one_is_zero(launch, name, dtype):
    q, k, v = merged(2, 25, 24, dtype)
    q[0, 0, 3], k[1, 1, 7] = 0, 0
    bias, factor = torch.randn(2, 25, 25).to(dtype), torch.tensor([3.0, 20.0]).to(dtype).view(2, 1, 1)
    scores = F.normalize(q.double(), dim=-1) @ F.normalize(k.double(), dim=-1).mT * factor + bias
    rest = (None,) if name == NAME else ((5, 5, 5, 5, 0, 0), None, None, 0.0)
    found = launch(name, q, k, v, bias, *rest, 1.0, factor, 1e-12)
    assert_near(found, scores.softmax(-1) @ v.double(), dtype, slack=4)


def test_cosine_scores_a_grid_and_the_norm_after_them_compile_for_ampere_and_hopper_without_spills(planned):
    heads, layout = merged(1024, 64, 32, torch.bfloat16, "meta"), (16, 16, 8, 8, 4, 4)
    bias, factor = heads.new_empty(2, 64, 64), heads.new_empty(2)
    find(NAME)(*heads, bias, None, 1.0, factor, 1e-12)
    find("shifted_windows.shifted_windows")(*heads, bias, layout, None, None, -100.0, 1.0, factor, 1e-12, True)
    find("post_norm.post_norm")(*heads[:2], row := heads.new_empty(32), None, 1e-5, 0.0, row)
    assert not [kernel for kernel in compile_for_gpus(launch for launch, _ in planned) if kernel.spilled_bytes]
