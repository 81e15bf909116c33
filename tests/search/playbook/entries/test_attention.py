import math
from types import SimpleNamespace

import pytest
import torch
from playbook import Does, functions, on_triton, recorded, rewritten

from kernelgrove.search.playbook.rewrite import rewrite

INF = math.inf


def qkv(length, heads=(2, 4)):
    return tuple(torch.randn(*heads, length, 8) for _ in range(3))


def future(q):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)


CAUSAL = {
    "filled": lambda s, q, k, v: (q @ k.mT / 8**0.5).masked_fill(future(q), -INF).softmax(-1) @ v,
    "scaled last": lambda s, q, k, v: ((q @ k.transpose(-1, -2)).masked_fill(future(q), -INF) / 3).softmax(-1) @ v,
    "scaled first": lambda s, q, k, v: torch.where(~future(q), (q * 0.2) @ k.mT, -1e9).softmax(-1) @ v,
    "added": lambda s, q, k, v: (torch.full(future(q).shape, -INF).triu(1) + q @ k.mT).softmax(-1) @ v,
    "einsum": lambda s, q, k, v: torch.einsum(
        "...ij,...jd->...id", torch.einsum("...id,...jd->...ij", q, k).masked_fill(future(q), -INF).softmax(-1), v
    ),
}


@pytest.mark.parametrize("heads", [(2, 4), (3,)])
@pytest.mark.parametrize("form", CAUSAL)
def test_written_out_causal_attention_becomes_one_call_with_no_mask(form, heads, tmp_path):
    edit = rewritten(Does(CAUSAL[form]), qkv(5, heads), qkv(7, heads), at=[qkv(40, heads)], folder=tmp_path)
    assert "causal=True" in edit.candidate.source
    assert not any(word in edit.candidate.source for word in ("softmax", "triu", "def serves"))


def test_a_mask_in_a_buffer_is_proved_on_every_call(tmp_path):
    module = Does(lambda s, q, k, v: (q @ k.mT).masked_fill(s.past[:5, :5] == 0, -INF).softmax(-1) @ v)
    module.register_buffer("past", torch.ones(9, 9).tril())
    code = functions(rewritten(module, qkv(5), folder=tmp_path).candidate, tmp_path)
    module.past[4, 0] = 0
    assert not code.serves(module, *qkv(5))


def test_a_window_that_no_sample_fills_is_not_taken_for_causal(tmp_path):
    module = Does(lambda s, q, k, v: (q @ k.mT).masked_fill(future(q) | future(q).T.tril(-16), -INF).softmax(-1) @ v)
    code = functions(rewritten(module, qkv(5), qkv(7), folder=tmp_path).candidate, tmp_path)
    assert not code.serves(module, *qkv(40))


def test_a_bias_and_a_mask_combine(tmp_path):
    def forward(self, q, k, v, hidden):
        scores = (q @ k.mT + self.bias) * 0.5
        return scores.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1) @ v

    hidden = torch.rand(2, 1, 5, 5) > 0.5
    hidden[0, 0, 2] = True
    edit = rewritten(Does(forward, bias=(4, 5, 5)), (*qkv(5), hidden), folder=tmp_path)
    assert "attention" in edit.recipe


def test_a_mild_fill_turns_away_a_row_that_is_all_masked(tmp_path):
    module = Does(lambda s, q, k, v, shown: (q @ k.mT).masked_fill(shown == 0, -1e9).softmax(-1) @ v)
    shown = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])[:, None, None]
    code = functions(rewritten(module, (*qkv(5), shown), folder=tmp_path).candidate, tmp_path)
    assert not code.serves(module, *qkv(5), shown * 0)


def test_grouped_heads_are_shared_only_in_the_order_that_attention_means(tmp_path):
    def attend(copy):
        return Does(lambda s, q, k, v: (q @ copy(k).mT).softmax(-1) @ copy(v))

    args = (qkv(5)[0], *qkv(5, (2, 2))[1:])
    assert "grouped_heads" in rewritten(attend(lambda x: x.repeat_interleave(2, 1)), args, folder=tmp_path).recipe
    assert "grouped_heads" not in rewritten(attend(lambda x: x.repeat(1, 2, 1, 1)), args, folder=tmp_path).recipe


def test_a_window_behind_the_copies_of_grouped_heads_is_kept(tmp_path):
    def forward(self, q, k, v):
        k, v = (heads.repeat_interleave(2, 1)[:, :, -16:] for heads in (k, v))
        return (q @ k.mT).softmax(-1) @ v

    first, second, long = ((qkv(length)[0], *qkv(length, (2, 2))[1:]) for length in (5, 7, 40))
    rewritten(Does(forward), first, second, at=[long], folder=tmp_path)


def test_a_mask_that_is_causal_only_while_the_cache_is_empty_is_proved(tmp_path):
    def forward(self, q, k, v, cache):
        past, length = cache.k.shape[2], q.shape[2]
        k, v = torch.cat([cache.k, k], 2), torch.cat([cache.v, v], 2)
        hidden = torch.ones(length, past + length, dtype=torch.bool).triu(past + 1)
        return (q @ k.mT).masked_fill(hidden, -INF).softmax(-1) @ v

    empty, filled = (SimpleNamespace(k=qkv(past)[0], v=qkv(past)[0]) for past in (0, 5))
    code = functions(rewritten(module := Does(forward), (*qkv(5), empty), folder=tmp_path).candidate, tmp_path)
    assert not code.serves(module, *qkv(5), filled)


def test_a_bias_that_is_added_in_float32_is_not_rounded(tmp_path):
    def forward(self, q, k, v):
        return ((q @ k.mT).float() * 0.3 + torch.arange(k.shape[2]) * 0.84).softmax(-1).to(q.dtype) @ v

    first, second, long = ([t.half() for t in (qkv(3, (2, 2))[0], *qkv(n, (2, 2))[1:])] for n in (5, 7, 1500))
    assert "attention" in rewritten(Does(forward), first, second, at=[long], folder=tmp_path, tolerance=1e-2).recipe
    assert "softmax" not in on_triton(Does(forward), first, second, at=[long], folder=tmp_path)


def test_attention_whose_weights_are_returned_is_not_fused():
    module = Does(lambda s, q, k, v: ((weights := (q @ k.mT).softmax(-1)) @ v, weights))
    assert rewrite(recorded(module, qkv(5)), "cpp").recipe == ("softmax",)


def test_a_soft_cap_goes_into_the_kernel(tmp_path):
    module = Does(lambda s, q, k, v: ((q @ k.mT / 6).tanh() * 2).masked_fill(future(q), -INF).softmax(-1) @ v)
    source = rewritten(module, qkv(5), qkv(7), at=[qkv(40)], folder=tmp_path).candidate.source
    assert "cap=2" in source and "softmax" not in source


@pytest.mark.parametrize("fill", [-INF, -1e4])
def test_returned_weights_take_their_scale_bias_and_mask_in_one_pass(fill, tmp_path):
    def forward(self, q, k, v):
        weights = (self.slopes[..., : k.shape[2]] + q @ k.mT * 0.3).masked_fill(future(q), fill).softmax(-1)
        return weights @ v, weights

    edit = rewritten(Does(forward, slopes=(4, 1, 50)), qkv(5), qkv(7), at=[qkv(40)], folder=tmp_path)
    assert all(f"{option}=" in edit.candidate.source for option in ("scale", "bias", "hidden"))


def test_scores_that_are_returned_too_keep_their_own_step(tmp_path):
    module = Does(lambda s, x, bias: ((scores := x * 0.5 + bias).softmax(-1), scores))
    edit = rewritten(module, qkv(5)[:2], recipe=["softmax"], folder=tmp_path)
    assert "bias=" not in edit.candidate.source


def test_pairs_that_are_rotated_into_halves_take_the_rope_kernel(tmp_path):
    def forward(self, x, cos, sin):
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)

    call = (torch.randn(2, 5, 3, 8).transpose(1, 2), *torch.randn(2, 2, 1, 5, 4))
    assert rewritten(Does(forward), call, folder=tmp_path).recipe == ("rope",)
    assert "rope(" in on_triton(Does(forward), call, folder=tmp_path)
