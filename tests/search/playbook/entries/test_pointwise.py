import math

import pytest
import torch
import torch.nn.functional as F
from playbook import Does, functions, recorded, rewritten
from torch import nn

from kernelgrove.search.playbook.rewrite import rewrite

X = torch.randn(2, 3, 5, 8)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda s, a, b: b * F.silu(a), "silu"),
        (lambda s, a, b: a * b * torch.sigmoid(a), "silu"),
        (lambda s, a, b: F.gelu(b) * a, "gelu"),
        (lambda s, a, b: 0.5 * a * (1 + torch.tanh(math.sqrt(2 / math.pi) * (a + 0.044715 * a**3))) * b, "gelu_tanh"),
        (lambda s, a, b: F.relu(a).square() * b, "relu2"),
    ],
)
def test_a_gated_activation_is_named_by_what_it_computes(forward, name, tmp_path):
    assert f'"{name}")' in rewritten(Does(forward), (X, X.flip(0)), folder=tmp_path).candidate.source


def halves(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)


def pairs(s, x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


def short_tables(s, x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def as_complex(s, x, cos, sin):
    turned = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2)) * torch.complex(cos, sin)
    return torch.view_as_real(turned).flatten(3).type_as(x)


@pytest.mark.parametrize(
    ("forward", "width"),
    [
        (lambda s, x, cos, sin: halves(x) * sin + cos * x, 8),
        (lambda s, x, sin, cos: x * cos + halves(x) * sin, 8),
        (lambda s, x, cos, sin: torch.cat([x[..., :4] * cos + halves(x[..., :4]) * sin, x[..., 4:]], -1), 4),
        (pairs, 4),
        (short_tables, 4),
        (as_complex, 4),
    ],
)
def test_rope_is_found_in_its_known_forms(forward, width, tmp_path):
    edit = rewritten(Does(forward), (X, torch.randn(5, width), torch.randn(5, width)), folder=tmp_path)
    assert edit.recipe == ("rope",)
    assert not any(word in edit.candidate.source for word in ("cat(", "stack(", "view_as"))


def test_a_rotation_the_other_way_is_left_alone():
    module = Does(lambda s, x, cos, sin: x * cos - halves(x) * sin)
    assert rewrite(recorded(module, (X, torch.randn(5, 8), torch.randn(5, 8))), "cpp") is None


def test_softmax_is_found_written_out_and_only_over_the_last_dimension(tmp_path):
    def forward(self, x):
        raised = (x - x.max(-1, keepdim=True).values).exp()
        return raised / raised.sum(-1, keepdim=True)

    assert "return softmax(x" in rewritten(Does(forward), (X,), folder=tmp_path).candidate.source
    assert rewrite(recorded(Does(lambda s, x: x.softmax(1)), (X,)), "cpp") is None


def test_merged_weights_follow_every_kind_of_update(tmp_path):
    module = Does(lambda s, x: (s.a(x), s.b(x)), a=nn.Linear(8, 4), b=nn.Linear(8, 6))
    code = functions(rewritten(module, (X,), folder=tmp_path, recipe=["merged_projections"]).candidate, tmp_path)
    assert module.a.weight.untyped_storage().data_ptr() == module.b.weight.untyped_storage().data_ptr()
    module.b.weight.data.mul_(2)
    torch.testing.assert_close(code.forward(module, X), module(X))
    module.a.weight.data = torch.randn(4, 8)
    torch.testing.assert_close(code.forward(module, X), module(X))
    assert all(result.is_contiguous() for result in code.forward(module, X))
