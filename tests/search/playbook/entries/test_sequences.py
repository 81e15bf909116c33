"""Hand-written forms of the scans, the causal convolution, the experts and the loss, and near misses of each."""

import pytest
import torch
import torch.nn.functional as F
from playbook import Does, recorded, rewritten
from sequence_models import InlineMixer, Mixer, ZippedMixer
from torch import nn

from kernelgrove.core.tape.graph import Untapeable
from kernelgrove.search.playbook.rewrite import rewrite


def matches(entry, module, *arguments):
    try:
        return rewrite(recorded(module, arguments), "cpp", [entry]) is not None
    except Untapeable:
        return False


@pytest.mark.parametrize(("mixer", "length"), [(Mixer, 6), (InlineMixer, 40), (ZippedMixer, 1000)])
def test_a_hand_written_scan_serves_any_length(mixer, length, tmp_path):
    calls = [(torch.randn(batch, tokens, 6),) for batch, tokens in ((2, length), (3, 35), (1, 9))]
    edit = rewritten(mixer(), *calls[:2], at=calls[2:], folder=tmp_path, recipe=["selective_scan"])
    assert edit.candidate.source.count("\n") < 30


def test_a_scan_with_a_clamp_that_no_probe_reaches_is_left_alone():
    x = torch.randn(1, 5, 6)
    assert matches("selective_scan", Mixer(), x) and not matches("selective_scan", Mixer(limit=1e4), x)


def delta_rule(q, k, v, g, beta, erase=True, period=None):
    q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    state, outputs = q.new_zeros(*v.shape[:2], v.shape[3], k.shape[3]), []
    for t in range(q.shape[2]):
        state = state * g[:, :, t].reshape(*q.shape[:2], 1, -1).exp() * (0 if period and not t % period else 1)
        error = v[:, :, t] - (state @ k[:, :, t, :, None])[..., 0] if erase else v[:, :, t]
        state = state + (beta[:, :, t, None] * error)[..., None] * k[:, :, t, None]
        outputs.append((state @ q[:, :, t, :, None])[..., 0])
    return torch.stack(outputs, 2), state


def test_a_delta_rule_with_heads_first_matches_and_plain_linear_attention_does_not(tmp_path):
    inputs = (*torch.randn(2, 2, 3, 9, 8), torch.randn(2, 3, 9, 4), -torch.rand(2, 3, 9), torch.rand(2, 3, 9))
    rewritten(Does(lambda self, *x: delta_rule(*x)), inputs, folder=tmp_path, recipe=["gated_delta_rule"])
    assert not matches("gated_delta_rule", Does(lambda self, *x: delta_rule(*x, erase=False)), *inputs)
    assert not matches("gated_delta_rule", Does(lambda self, *x: delta_rule(*x, period=100)), *inputs)


def test_a_delta_rule_may_decay_each_channel_of_the_keys_at_its_own_rate(tmp_path):
    inputs = (*torch.randn(3, 2, 3, 9, 8), -torch.rand(2, 3, 9, 8), torch.rand(2, 3, 9))
    rewritten(Does(lambda self, *x: delta_rule(*x)), inputs, folder=tmp_path, recipe=["gated_delta_rule"])


CONVOLUTIONS = {
    "cut": (3, lambda self, x: F.silu(self.conv(x)[..., : x.shape[2]])),
    "activated first": (3, lambda self, x: F.silu(self.conv(x))[:, :, :-3]),
    "padded in front": (0, lambda self, x: F.silu(self.conv(F.pad(x, (3, 0))).transpose(1, 2))),
}


@pytest.mark.parametrize("form", CONVOLUTIONS)
def test_a_causal_convolution_takes_its_activation_in(form, tmp_path):
    padding, forward = CONVOLUTIONS[form]
    module = Does(forward, conv=nn.Conv1d(5, 5, 4, groups=5, padding=padding))
    calls = [(torch.randn(2, 5, length),) for length in (9, 12, 2)]
    edit = rewritten(module, *calls[:2], at=calls[2:], folder=tmp_path, recipe=["causal_conv"])
    assert '"silu"' in edit.candidate.source and "F.silu" not in edit.candidate.source


@pytest.mark.parametrize(
    ("options", "forward"),
    [
        ({"padding": 3}, lambda self, x: self.conv(x)[..., 3:]),
        ({"padding": 3}, lambda self, x: self.conv(x)[..., :10]),
        ({"padding": 3, "padding_mode": "circular"}, lambda self, x: self.conv(x)[..., :9]),
        ({}, lambda self, x: self.conv(F.pad(x, (3, 0), value=1.0))),
        ({}, lambda self, x: self.conv(F.pad(x, (2, 1)))),
    ],
)
def test_other_depthwise_convolutions_are_left_alone(options, forward):
    assert not matches("causal_conv", Does(forward, conv=nn.Conv1d(5, 5, 4, groups=5, **options)), torch.randn(2, 5, 9))


def test_a_convolution_that_is_cut_to_a_window_keeps_its_cut():
    module = Does(lambda s, x: s.conv(x)[..., : x[..., :16].shape[2]], conv=nn.Conv1d(5, 5, 4, groups=5, padding=3))
    assert not rewrite(recorded(module, *[(torch.randn(2, 5, n),) for n in (5, 7)]), "cpp", ["causal_conv"])


def loop_over_experts(self, shares, x, chosen):
    out = torch.zeros_like(x)
    for expert in range(4):
        token, rank = (places[: self.capacity] for places in torch.where(chosen == expert))
        hidden = F.gelu(x[token] @ self.second[expert], approximate="tanh") * (x[token] @ self.first[expert])
        hidden = hidden if self.limit is None else hidden.clamp(max=self.limit)
        out.index_add_(0, token, hidden @ self.third[expert] * shares[token, rank, None])
    return out


def mixture(limit=None, capacity=None):
    def forward(self, x):
        largest, chosen = self.router(x).topk(2)
        return self.experts(largest.softmax(-1), x, chosen)

    experts = Does(loop_over_experts, first=(4, 8, 8), second=(4, 8, 8), third=(4, 8, 8), limit=limit)
    experts.capacity = capacity
    return Does(forward, router=nn.Linear(8, 4), experts=experts)


def test_experts_in_three_stacks_and_a_softmax_after_the_choice_match(tmp_path):
    calls = [(torch.randn(tokens, 8) / 4,) for tokens in (8, 5, 1)]
    edit = rewritten(mixture(), *calls[:2], at=calls[2:], folder=tmp_path, recipe=["experts", "routing"])
    assert edit.recipe == ("experts", "routing") and '"gelu_tanh"' in edit.candidate.source


@pytest.mark.parametrize("options", [{"limit": 1e6}, {"capacity": 64}, {"capacity": 300}, {"capacity": 10_000}])
def test_experts_with_a_clamp_or_a_capacity_are_left_alone(options):
    assert not matches("experts", mixture(**options), torch.randn(8, 8))


@pytest.mark.parametrize("options", [{"largest": False}, {"dim": 0}])
def test_another_choice_is_not_routing(options):
    assert not matches("routing", Does(lambda self, x: x.softmax(-1).topk(2, **options)[:]), torch.randn(4, 4))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, y: F.cross_entropy(x.float().view(-1, 7), y.view(-1), ignore_index=3),
        lambda self, x, y: F.nll_loss(x[0].float().log_softmax(-1), y[0], reduction="none"),
    ],
)
def test_cross_entropy_reads_the_narrow_logits(forward, tmp_path):
    call = (torch.randn(2, 6, 7).bfloat16(), torch.arange(12).view(2, 6) % 7)
    assert "float()" not in rewritten(Does(forward), call, folder=tmp_path, recipe=["cross_entropy"]).candidate.source


@pytest.mark.parametrize("options", [{"label_smoothing": 0.1}, {"weight": None, "reduce": False}])
@pytest.mark.filterwarnings("ignore:size_average")
def test_other_losses_are_left_alone(options):
    module = Does(lambda self, x, y: F.cross_entropy(x, y, **options))
    assert not matches("cross_entropy", module, torch.randn(3, 4), torch.arange(3))
