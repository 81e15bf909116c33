import pytest
import torch
import torch.nn.functional as F
from exact_linear import exact, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_backends import ACTIVATIONS, DTYPES, Backend, assert_near, find

from kernelgrove.profiling.simulator import interpreting

linear = find("linear.linear")
BACKENDS = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])
METHODS = pytest.mark.parametrize("method", [1, 2, 3])


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@BACKENDS
@METHODS
@settings(max_examples=12)
@given(
    sizes=st.tuples(st.integers(0, 3) | st.integers(17, 70), st.integers(0, 70), st.integers(0, 70)),
    transposed=st.booleans(),
    extras=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    activation=st.sampled_from(["identity", *ACTIVATIONS]),
    shape=st.integers(0, 5),
)
def test_any_shape_and_epilogue_matches_eager(run, method, sizes, transposed, extras, activation, shape):
    count, outputs, depth = sizes
    shapes = (outputs, (count, outputs), outputs)
    bias, residual, factor = (torch.randn(s) if wanted else None for s, wanted in zip(shapes, extras, strict=True))
    x = torch.randn(count, 2 * depth)[:, depth:]
    arguments = (x, weights(outputs, depth, transposed), bias, activation, residual, factor)
    assert_near(run("linear.linear", *arguments, method=method, shape=shape), exact(*arguments), slack=5)


@BACKENDS
@METHODS
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_before_and_a_gate_after_match_eager_in_every_dtype(run, method, dtype):
    x, norm, bias = (300 * torch.randn(1, 2, 600)).to(dtype), torch.randn(600).to(dtype), torch.randn(14).to(dtype)
    weight, residual = weights(14, 600, False, dtype), torch.randn(1, 2, 7).to(dtype)
    gate, up = exact(F.rms_norm(x.double(), (600,), norm.double() + 1, 1e-6), weight, bias).chunk(2, -1)
    arguments = (x, weight, bias, "silu", residual, None, True, norm, 1e-6, 1.0)
    assert_near(run("linear.linear", *arguments, method=method, shape=2), F.silu(gate) * up + residual, dtype, slack=5)


@BACKENDS
@pytest.mark.parametrize("shape", range(7))
@pytest.mark.parametrize("form", ["plain", "turned", "gated", "scaled", "factored"])
def test_bulk_copies_pad_and_clip_every_operand(run, form, shape):
    def halves(*size):
        return torch.randn(size).half()

    width = 80 if form == "gated" else 40
    x, weight, bias = halves(70, 144)[:, 72:], weights(width, 72, form == "turned", torch.float16), halves(width)
    residual, factor = halves(70, 40), {"scaled": halves(40), "factored": halves(70, 40)}.get(form)
    result = run("linear.linear", x, weight, bias, "gelu", residual, factor, form == "gated", method=4, shape=shape)
    sums = exact(x, weight, bias)
    other = sums[:, 40:] if form == "gated" else 1 if factor is None else factor
    assert_near(result, F.gelu(sums[:, :40]) * other + residual, torch.float16, slack=3)


@BACKENDS
@pytest.mark.parametrize("method", [1, 2, 3, 4, 5])
def test_the_last_half_can_be_the_gate(run, method):
    x, weight, bias = torch.randn(5, 128).half(), weights(48, 128, False, torch.float16), torch.randn(48).half()
    up, gate = exact(x, weight, bias).chunk(2, -1)
    result = run("linear.linear", x, weight, bias, "gelu", None, None, True, None, 0.0, 0.0, True, method=method)
    assert_near(result, up * F.gelu(gate), torch.float16, slack=4)


@BACKENDS
@pytest.mark.parametrize("transposed", [False, True])
def test_a_split_depth_is_summed_before_the_epilogue(run, transposed):
    arguments = (torch.randn(70, 192), weights(40, 192, transposed), torch.randn(40), "relu", torch.randn(70, 40))
    assert_near(run("linear.linear", *arguments, method=5), exact(*arguments), slack=5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize(("method", "shape"), [(3, 0), (4, 3), (4, 6)])
def test_many_tiles_take_their_activation(dtype, activation, method, shape):
    arguments = (
        torch.randn(9000, 64).to(dtype),
        weights(520, 64, False, dtype),
        torch.randn(520).to(dtype),
        activation,
    )
    result = Backend("gpu")("linear.linear", *arguments, method=method, shape=shape)
    assert_near(result, exact(*arguments), dtype, slack=5)


@BACKENDS
def test_a_transposed_input_matches_eager(run):
    arguments = (torch.randn(1, 48, 40).mT, weights(24, 48, False), torch.randn(24), "silu", torch.randn(1, 40, 24))
    assert_near(run("linear.linear", *arguments, method=2), exact(*arguments), slack=5)


@pytest.mark.parametrize(("depth", "kernel"), [(64, "bulk_kernel"), (68, "after_kernel")])
def test_rows_that_the_accelerator_cannot_move_go_another_way(planned, depth, kernel):
    linear(meta(512, depth), meta(64, depth), None, "relu", method=4)
    assert [launch.kernel.__name__ for launch, _ in planned] == [kernel]


@BACKENDS
def test_tiles_beyond_one_band_are_all_computed(run):
    arguments = (torch.randn(600, 16).half(), weights(40, 16, False, torch.float16))
    assert_near(run("linear.linear", *arguments, method=2, shape=1), exact(*arguments), torch.float16, slack=2)


@BACKENDS
@METHODS
def test_autocast_changes_nothing_and_a_wider_residual_widens_the_result(run, method):
    arguments = (torch.randn(2, 16).half(), weights(8, 16, False, torch.float16), None, "identity", torch.randn(2, 8))
    with torch.autocast("cuda" if run.name == "gpu" else "cpu", torch.bfloat16):
        result = run("linear.linear", *arguments, method=method)
    assert result.dtype is torch.float32
    assert_near(result.half(), exact(*arguments), torch.float16, slack=3)


@pytest.mark.parametrize(("method", "far"), [(1, "x"), (1, "weight"), (2, "x"), (2, "weight"), (2, "depth")])
def test_values_beyond_two_billion_elements_are_reached(method, far):
    near, other = torch.randn(3, 16).half(), torch.randn(3, 3 if far == "depth" else 16).half()
    apart = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 16), (2**30 + 16, 1)).copy_(near)

    def product(rows):
        operands = {"x": (rows, other), "weight": (other, rows), "depth": (other, rows.T)}[far]
        return linear(*operands, method=method)

    with interpreting(check_memory=False):
        assert torch.equal(product(apart), product(near))


@pytest.mark.parametrize(
    ("count", "depth", "dtype", "activation", "kernels"),
    [
        (1, 2048, torch.bfloat16, "identity", ["row_kernel"]),
        (8, 8192, torch.bfloat16, "silu", ["after_kernel"]),
        (512, 768, torch.float16, "gelu", ["tile_kernel"]),
        (2**24, 768, torch.float16, "gelu", ["tile_kernel"]),
        (2**24, 8192, torch.float16, "gelu", ["after_kernel"]),
        (512, 768, torch.float32, "gelu", ["after_kernel"]),
        (512, 768, torch.bfloat16, "identity", []),
    ],
)
def test_the_shape_chooses_the_method_and_grids_have_one_dimension(planned, count, depth, dtype, activation, kernels):
    linear(meta(count, depth, dtype=dtype), meta(3072, depth, dtype=dtype), None, activation)
    assert [launch.kernel.__name__ for launch, _ in planned] == kernels
    assert all(len(grid) == 1 and grid[0] < 2**31 for _, grid in planned)
