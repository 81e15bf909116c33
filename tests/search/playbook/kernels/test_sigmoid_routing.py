import pytest
import torch
from kernel_backends import Backend, assert_near, find

from kernelgrove.search.playbook.entries.sigmoid_routing import reference

NAME = "sigmoid_routing.sigmoid_routing"
BOTH = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])


@BOTH
@pytest.mark.parametrize(
    "settings",
    [(3,), (4, 3, 2, True, 1e-20, 2.5), (4, 6, 1, False, 0.5), (1, 2, 1)],
    ids=["plain", "groups", "a fill of zero", "one of one"],
)
def test_the_best_experts_of_the_best_groups_are_chosen(run, settings):
    logits, bias = torch.randn(2, 3, 60).bfloat16()[..., ::2], torch.randn(30) - 1
    shares, indices = run(NAME, logits, bias, *settings)
    expected = reference(logits.double(), bias.double(), *settings)
    assert torch.equal(indices, expected[1])
    assert_near(shares, expected[0])


@BOTH
def test_nan_and_ties_still_give_distinct_valid_indices(run):
    logits = torch.tensor([[torch.nan] * 6, [0.0] * 6, [-torch.inf] * 6])
    assert run(NAME, logits, None, 3, 3, 1)[1].tolist() == [[0, 1, 2]] * 3
    assert run(NAME, logits[:0], None, 3)[0].shape == (0, 3)


def test_groups_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Cannot choose 2 of 6 experts from 1 of 4 groups"):
        find(NAME)(torch.randn(1, 6), None, 2, 4, 1)
