"""Small models for the export tests. Processes that cannot import Kernelgrove import this file too."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


def gated(gate, up):
    return F.silu(gate) * up


class Norm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)
        self.eps = 1e-6

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * self.weight


class Block(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index = index
        self.norm = Norm()
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        h = self.norm(x)
        return x + self.drop(self.down(gated(self.gate(h), self.up(h)))) / (1 + self.index)


class Stack(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block(index) for index in range(depth))
        self.norm = Norm()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def stack(seed=0, depth=2):
    torch.manual_seed(seed)
    return Stack(depth).eval()


def llama(seed=0, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, pad_token_id=0, initializer_range=0.3, **sizes, **options)
    return LlamaForCausalLM(config).eval()
