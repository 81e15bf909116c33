import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_backends import Backend, assert_near, find

pointwise = find("pointwise.pointwise")
BACKENDS = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])
FORMULAS = {
    "-exp(a) * softplus(b - 3)": lambda a, b: -a.exp() * F.softplus(b - 3),
    "at_most(at_least(a, -0.5), 1) / (1 + square(b))": lambda a, b: a.clamp(-0.5, 1) / (1 + b * b),
    "tanh(100 * a) + rsqrt(abs(b) + 1) * silu(a) - sqrt(relu(b))": (
        lambda a, b: (100 * a).tanh() + (b.abs() + 1).rsqrt() * F.silu(a) - b.relu().sqrt()
    ),
    "half(a) - bfloat16(b)": lambda a, b: a.half().double() - b.bfloat16().double(),
}


@BACKENDS
@pytest.mark.parametrize("formula", FORMULAS)
@settings(max_examples=6)
@given(data=st.data(), shape=st.lists(st.sampled_from([0, 1, 2, 3, 3, 5]), min_size=1, max_size=5))
def test_operands_of_any_layout_broadcast(run, formula, data, shape):
    order = data.draw(st.permutations(range(len(shape))))
    a = torch.randn(shape).permute(order)
    b = torch.randn([size if data.draw(st.booleans()) else 1 for size in a.shape] + [2])[..., 0]
    assert_near(run("pointwise.pointwise", formula, a, b), FORMULAS[formula](a.double(), b.double()), slack=5)


@pytest.mark.parametrize("formula", ["a + c", "a.sum()", "open(a)", "exp(a, b)", "a ** b"])
def test_what_is_no_formula_of_its_operands_is_refused(formula):
    with pytest.raises(ValueError, match="cannot hold"):
        pointwise(formula, torch.ones(2), torch.ones(2))
