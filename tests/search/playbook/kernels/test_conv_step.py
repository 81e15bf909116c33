import pytest
import torch
import torch.nn.functional as F
from kernel_backends import Backend, assert_near


@pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("batch", "kept", "taps"), [(2, 4, 4), (1, 3, 4), (2, 5, 2), (0, 3, 3)])
def test_it_convolves_the_newest_token_and_moves_the_state(run, batch, kept, taps):
    state, x = torch.randn(batch, 130, kept), torch.randn(batch, 1, 200)[..., :130].mT
    weight, bias, joined = torch.randn(130, 1, taps), torch.randn(130), torch.cat([state, x], -1)
    out, moved = run("conv_step.conv_step", state, x, weight, bias, "silu")
    assert_near(out, F.silu(F.conv1d(joined.double(), weight.double(), bias.double(), groups=130)[..., -1:]), slack=5)
    assert torch.equal(moved, joined[..., 1:])
