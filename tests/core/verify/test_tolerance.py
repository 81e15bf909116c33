import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgrove.core.verify.conditioning import measure
from kernelgrove.core.verify.tolerance import compare, widen


@pytest.fixture
def exact():
    return torch.randn(64, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@given(
    st.lists(st.integers(0, 20), max_size=3),
    st.sampled_from([torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.int64, torch.bool]),
    st.integers(-45, 38),
)
def test_eager_always_passes_its_own_test(shape, dtype, exponent):
    exact = torch.randn(shape, dtype=torch.float64) * 10.0**exponent
    eager = exact.to(dtype)
    assert compare("y", eager, exact if dtype.is_floating_point else eager, eager).accepted


def test_the_allowance_follows_the_noisiest_stock_result(exact):
    eager, noisy, ours = (exact.float() * (1 + error) for error in (0, 1e-3, -1.5e-3))
    assert not compare("y", ours, exact, eager).accepted
    assert compare("y", ours, exact, eager, noisy).accepted


def test_one_wrong_element_is_found_and_placed(exact):
    ours = exact.bfloat16()
    ours[5, 7] += 0.4
    assert "[5, 7]" in compare("y", ours, exact, exact.bfloat16()).reason


@pytest.mark.parametrize(
    ("reference", "ours", "accepted"),
    [
        (-math.inf, -math.inf, True),
        (-math.inf, math.inf, False),
        (-math.inf, torch.finfo().min, False),
        (torch.finfo().min, torch.finfo().min, True),
        (torch.finfo().min, 0, False),
        (math.nan, 3, True),
        (3, math.nan, False),
        (3, 3e38, False),
    ],
)
def test_infinities_match_and_nan_asks_nothing(exact, reference, ours, accepted):
    actual, exact[0, 0] = exact.float(), reference
    actual[0, 0] = ours
    assert compare("y", actual, exact, exact.float()).accepted == accepted


def test_a_masked_entry_does_not_hide_the_errors_beside_it(exact):
    exact[:, 0] = torch.finfo().min
    assert not compare("y", exact.float() + 0.01, exact, exact.float()).accepted


def test_only_rows_at_a_tie_may_jump(exact):
    exact[3, 0], exact[4, 0] = 1e-7, 1

    def flip(x):
        return x * x[:, :1].sign()

    def run(jitter):
        jitter(x := exact + 1)
        return {"y": flip(x - 1)}

    conditioning, truth = measure(run, torch.float32)["y"], flip(exact)
    for row, accepted in ((3, True), (4, False)):
        ours = truth.float()
        ours[row] *= -1
        assert not compare("y", ours, truth, truth.float()).accepted
        assert compare("y", ours, truth, truth.float(), conditioning=conditioning).accepted == accepted


def test_widening_keeps_strides_and_integers():
    view, indices = widen((torch.zeros(4, 9)[:, 3:6], torch.arange(3)))
    assert (view.dtype, view.stride(), indices.dtype) == (torch.float64, (9, 1), torch.int64)
