import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, assert_near

NAME = "cross_entropy.cross_entropy"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_ignored_targets_count_for_nothing_and_masked_logits_are_passed_over(launch, reduction, dtype):
    logits, targets = (torch.randn(4, 9001) * 4 - 120).to(dtype)[:, 1:], torch.tensor([8999, 7, 8500, 0])
    logits[0, :8192] = -torch.inf
    expected = F.cross_entropy(logits.double(), targets, ignore_index=7, reduction=reduction)
    assert_near(launch(NAME, logits, targets, 7, reduction), expected, dtype)
    assert_near(launch(NAME, logits, targets, 7, reduction, True), expected)


def test_a_target_that_names_no_class_gives_nan_and_reads_nothing(launch):
    losses = launch(NAME, torch.randn(5, 3).T, torch.tensor([5, -1, 2]), -100, "none")
    assert losses.isnan().tolist() == [True, True, False]


def test_the_mean_of_no_targets_is_nan_as_in_torch(launch):
    assert launch(NAME, torch.randn(2, 5), torch.tensor([-100, -100])).isnan()
