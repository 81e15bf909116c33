import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, assert_near

NAME = "causal_conv.causal_conv"
LAYOUTS = {
    "tokens last": lambda channels, length: torch.randn(2, channels, length),
    "cut from a merged projection": lambda channels, length: torch.randn(2, length, 2 * channels)[..., :channels].mT,
    "dense along neither": lambda channels, length: torch.randn(2, channels, 2 * length)[..., ::2],
}


def convolved(x, weight, bias):
    x, weight, bias = (None if tensor is None else tensor.double() for tensor in (x, weight, bias))
    return F.conv1d(F.pad(x, (weight.shape[-1] - 1, 0)), weight, bias, groups=len(weight))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_layout_asked_for(launch, layout, channels_last):
    x, weight, bias = LAYOUTS[layout](261, 37), torch.randn(261, 1, 4), torch.randn(261)
    result = launch(NAME, x, weight, bias, "silu", channels_last)
    assert_near(result, F.silu(convolved(x, weight, bias)))
    assert (result.mT if channels_last else result).is_contiguous()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "length", "taps"), [(3, 1, 4), (1, 5, 1), (9, 2, 7)])
def test_sequences_may_be_shorter_than_the_filter(launch, channels, length, taps, dtype):
    x, weight = torch.randn(2, channels, length).to(dtype), torch.randn(channels, 1, taps).to(dtype)
    for channels_last in (False, True):
        assert_near(launch(NAME, x, weight, None, "identity", channels_last), convolved(x, weight, None), dtype)
