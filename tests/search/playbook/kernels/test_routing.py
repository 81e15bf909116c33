import pytest
import torch
from kernel_backends import DTYPES, assert_near

NAME = "routing.routing"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normalize", [False, True])
def test_the_largest_come_first_and_the_first_of_equal_ones(launch, normalize, dtype):
    logits = (torch.randn(2, 3, 60) * 2).round().to(dtype)[..., ::3] - 120
    shares, indices = (part[..., :3] for part in logits.double().softmax(-1).sort(descending=True, stable=True))
    result = launch(NAME, logits, 3, normalize, normalize)
    assert torch.equal(result[1], indices)
    assert_near(
        result[0], shares / shares.sum(-1, keepdim=True) if normalize else shares, torch.float32 if normalize else dtype
    )


def test_nan_and_masked_logits_still_give_distinct_valid_indices(launch):
    logits = torch.tensor([[torch.nan] * 3, [-torch.inf, 1, -torch.inf], [1, 2, torch.nan]])
    shares, indices = launch(NAME, logits, 3, True)
    assert indices.sort().values.tolist() == [[0, 1, 2]] * 3
    assert shares[[0, 2]].isnan().all() and shares[1].tolist() == [1, 0, 0]


def test_more_choices_than_experts_are_refused(launch):
    with pytest.raises(ValueError, match="Cannot choose 4 of 3"):
        launch(NAME, torch.randn(2, 3), 4)
