import pytest
import torch
import torch.nn.functional as F
from kernel_backends import ACTIVATIONS, DTYPES, assert_near, same_order


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


FORMATS = pytest.mark.parametrize("arrange", [torch.Tensor.contiguous, channels_last])


@FORMATS
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 12), 2),
        ((2, 6, 50), 1),
        ((2, 70, 5, 7), 10),
        ((1, 4, 131, 130), 2),
        ((2, 4, 3, 4, 5), 2),
        ((0, 4, 3, 3), 2),
    ],
)
def test_any_rank_and_format_matches_eager_in_values_and_layout(launch, arrange, shape, groups):
    x, (weight, bias) = arrange(torch.randn(shape)), torch.randn(2, shape[1])
    result = launch("group_norm.group_norm", x, groups, weight, bias, 1e-5)
    assert_near(result, F.group_norm(x.double(), groups, weight.double(), bias.double()))
    assert not x.numel() or same_order(result, F.group_norm(x, groups))


@FORMATS
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_activation_follows_the_norm_of_a_sliced_input(launch, arrange, dtype):
    x = arrange((torch.randn(2, 16, 6, 6) * 1000).to(dtype))[:, 4:12, 1:]
    result = launch("group_norm.group_norm", x, 4, None, None, 1e-5, "silu")
    assert_near(result, ACTIVATIONS["silu"](F.group_norm(x.double(), 4)), dtype)


@FORMATS
def test_inputs_far_from_zero_keep_their_variance(launch, arrange):
    x = arrange(torch.randn(1, 8, 70, 70) + 3000)
    result = launch("group_norm.group_norm", x, 2, None, None, 1e-5)
    assert (result - F.group_norm(x.double(), 2)).abs().max() < 5e-4


def test_a_group_of_many_chunks_is_merged(launch):
    x = torch.randn(1, 1100, 2) + torch.arange(1100)[:, None]
    assert_near(launch("group_norm.group_norm", x, 1, None, None, 1e-5), F.group_norm(x.double(), 1))


def test_groups_that_do_not_divide_the_channels_are_refused(launch):
    with pytest.raises(ValueError, match="into 4 groups"):
        launch("group_norm.group_norm", torch.ones(1, 6, 2), 4, None, None, 1e-5)
