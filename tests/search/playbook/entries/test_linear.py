import pytest
import torch
import torch.nn.functional as F
from playbook import Does, rewritten
from torch import nn

X = torch.randn(2, 5, 8)


def as_gpt2(self, x):
    return F.gelu(torch.addmm(self.shift, x.view(-1, 8), self.matrix).view(*x.shape[:-1], 8))


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda s, x: s.a(x), "return linear(x, self.a.weight, self.a.bias"),
        (lambda s, x: x + s.shift * s.a(x).relu(), 'activation="relu", factor=self.shift, residual=x'),
        (lambda s, x: F.silu(s.a(x)) * s.b(x), 'activation="silu", factor='),
        (lambda s, x: x @ s.matrix + s.shift, "self.matrix.T, residual=self.shift"),
        (as_gpt2, 'x, self.matrix.T, self.shift, activation="gelu"'),
    ],
)
def test_a_product_takes_in_what_follows_it(forward, words, tmp_path):
    module = Does(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8), matrix=(8, 8), shift=(8,))
    source = rewritten(
        module, (X,), (X[:1, :3].clone(),), at=[(torch.randn(3, 70, 8),)], folder=tmp_path
    ).candidate.source
    assert words in " ".join(source.split())
