import pytest
import torch
from exact_linear import exact, weights
from hypothesis import given
from hypothesis import strategies as st
from kernel_backends import ACTIVATIONS, DTYPES, Backend, assert_near, threads

cpp = Backend("cpp")
METHODS = [0, 1, 2, 3, 4]


@pytest.mark.parametrize("method", METHODS)
@given(
    sizes=st.tuples(st.integers(0, 70), st.integers(0, 220), st.integers(0, 300)),
    transposed=st.booleans(),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    activation=st.sampled_from(list(ACTIVATIONS)),
    team=st.sampled_from([1, 3]),
)
def test_any_shape_and_epilogue_matches_eager(method, sizes, transposed, extras, activation, team):
    count, outputs, depth = sizes
    shapes = (outputs, (count, outputs), (count, outputs))
    bias, residual, factor = (
        torch.randn(shape) if wanted else None for shape, wanted in zip(shapes, extras, strict=True)
    )
    arguments = (torch.randn(count, depth), weights(outputs, depth, transposed), bias, activation, residual, factor)
    with threads(team):
        assert_near(cpp("linear.linear", *arguments, method=method), exact(*arguments), slack=5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(1100, 210, 150), (210, 1100, 150), (3, 4200, 33), (30, 50, 4000)])
def test_products_that_span_several_blocks_match_eager(method, transposed, sizes):
    count, outputs, depth = sizes
    arguments = (torch.randn(count, depth), weights(outputs, depth, transposed), torch.randn(outputs))
    assert_near(cpp("linear.linear", *arguments, method=method, block_kb=96), exact(*arguments), slack=3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_strided_inputs_and_broadcast_epilogues_work_in_every_dtype(method, transposed, dtype):
    x, bias = torch.randn(13, 2, 120).to(dtype)[..., 40:80].transpose(0, 1), torch.randn(45).to(dtype)
    residual, scale = torch.randn(45, 13).to(dtype).T, torch.rand(45).to(dtype)
    arguments = (x, weights(45, 40, transposed, dtype), bias, "gelu", residual, scale)
    result = cpp("linear.linear", *arguments, method=method)
    # Torch rounds its product before the epilogue, as eager code does.
    assert_near(result, exact(*arguments), dtype, slack=4 if method == 4 else 2)
    assert result.is_contiguous()


@pytest.mark.parametrize("method", METHODS)
def test_a_float32_residual_promotes_the_result(method):
    x, weight, residual = torch.randint(9, (20, 8)).half(), torch.randint(9, (5, 16)).half()[:, ::2], torch.randn(20, 5)
    result = cpp("linear.linear", x, weight, None, "identity", residual, method=method)
    assert_near(result, exact(x, weight, residual=residual))


@pytest.mark.parametrize("method", METHODS)
def test_nan_stays_in_its_row(method):
    x = torch.randn(11, 20)
    x[10, 19] = torch.nan
    result = cpp("linear.linear", x, torch.randn(7, 20), None, "relu", method=method)
    assert result[10].isnan().all() and result[:10].isfinite().all()


def test_a_weight_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        cpp("linear.linear", torch.ones(2, 8), torch.ones(8, 4))
