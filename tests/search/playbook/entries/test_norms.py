import pytest
import torch
import torch.nn.functional as F
from playbook import Does, recorded, rewritten
from torch import nn

from kernelgrove.search.playbook.rewrite import rewrite

X = torch.randn(2, 5, 16)
RMS = {
    "llama": lambda s, x: s.w * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype),
    "offset": lambda s, x: (x.float() * (x.float().square().mean(-1, True) + 1e-5).rsqrt() * (1 + s.w.float())).type_as(
        x
    ),
    "divided": lambda s, x: x * s.w / torch.sqrt(1e-6 + (x * x).sum(-1, keepdim=True) / x.shape[-1]),
    "unweighted": lambda s, x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "torch": lambda s, x: F.rms_norm(x * 0.001, (16,), s.w),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", RMS)
def test_rms_norm_is_found_however_it_is_written(form, dtype, tmp_path):
    module, tolerance = Does(RMS[form], w=(16,)).to(dtype), 1e-5 if dtype == torch.float32 else 0.03
    edit = rewritten(module, (X.to(dtype),), folder=tmp_path, tolerance=tolerance)
    assert edit.recipe == ("rms_norm",)
    assert "sqrt" not in edit.candidate.source


def test_a_trailing_clamp_is_not_swallowed(tmp_path):
    module = Does(lambda s, x: RMS["llama"](s, x).clamp(-100, 100), w=(16,))
    assert "clamp" in rewritten(module, (X,), folder=tmp_path).candidate.source


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + 1e-6),
        lambda s, x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
        lambda s, x: (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5),
        lambda s, x: F.layer_norm(x, (5, 16)),
    ],
)
def test_near_relatives_are_left_alone(forward):
    assert rewrite(recorded(Does(forward), (X,)), "cpp") is None


def test_a_written_out_layer_norm_is_found_with_its_weights_in_their_roles(tmp_path):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.a + self.b * centred / torch.sqrt(x.var(-1, keepdim=True, unbiased=False) + 1e-5)

    source = rewritten(Does(forward, a=(16,), b=(16,)), (X,), folder=tmp_path).candidate.source
    assert "layer_norm(x, self.b, self.a, eps=1e-05)" in source


def test_the_residual_joins_the_norm_and_is_written_only_if_needed(tmp_path):
    before = Does(lambda s, x, y: (s.norm(z := x + y), z), norm=nn.LayerNorm(16))
    after = Does(lambda s, x, y: s.norm(x + y), norm=nn.LayerNorm(16))
    sources = [rewritten(module, (X, X.flip(0)), folder=tmp_path).candidate.source for module in (before, after)]
    assert ["add_layer_norm(" in source for source in sources] == [True, True]
    assert ["keep_sum=False" in source for source in sources] == [False, True]


@pytest.mark.parametrize(
    ("activation", "name"), [(F.silu, "silu"), (lambda x: x * x.sigmoid(), "silu"), (torch.tanh, "identity")]
)
def test_group_norm_takes_in_an_activation_that_it_knows(activation, name, tmp_path):
    module = Does(lambda s, x: activation(s.norm(x)), norm=nn.GroupNorm(2, 8))
    assert f'"{name}"' in rewritten(module, (torch.randn(2, 8, 5, 3),), folder=tmp_path).candidate.source


def test_a_bound_on_the_norm_is_not_taken_for_an_epsilon_under_the_root(tmp_path):
    module, x = Does(lambda s, x: F.normalize(x, dim=-1) * 8**0.5), torch.randn(2, 5, 8)
    assert rewritten(module, (x,), at=[(x * 1e-6,), (x * 0,)], folder=tmp_path).recipe == ("rms_norm",)
