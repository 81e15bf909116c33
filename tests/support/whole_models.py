"""Tiny workloads for the whole-model check, each with one trait that could fool it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from kernelgrove.core.recording import Call
from kernelgrove.core.workload import Workload


class Layer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Dropping(Layer):
    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(x)), 0.2, training=True)) + 0.1 * torch.randn_like(x)


class Routing(nn.Module):
    def __init__(self, width=32, experts=16):
        super().__init__()
        self.router = nn.Linear(width, experts)
        self.experts = nn.Parameter(torch.randn(experts, width, width) / width**0.5 / 2)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return x + torch.einsum("...k,...kij,...j->...i", weights / weights.sum(-1, True), self.experts[chosen], x)


@dataclass
class Answer:
    scores: torch.Tensor
    parts: dict
    best: torch.Tensor
    mean: float


class Stack(nn.Module):
    def __init__(self, layer=Layer, depth=2, finish=None):
        super().__init__()
        self.embedding = nn.Embedding(64, 32)
        self.layers = nn.Sequential(*(layer() for _ in range(depth)))
        self.head = nn.Linear(32, 64)
        self.finish = finish

    def forward(self, tokens):
        scores = self.head(self.layers(self.embedding(tokens)))
        return self.finish(scores) if self.finish else scores


def nested(scores):
    return Answer(scores, {"rows": [scores[0], (scores.sum(-1),)]}, scores.argmax(-1), scores.abs().mean().item())


def sample_by_hand(model, tokens):
    for _ in range(5):
        tokens = torch.cat([tokens, model(tokens)[:, -1].softmax(-1).multinomial(1)], dim=1)
    return tokens


def stack(dtype=torch.bfloat16, run=None, seed=0, length=48, **options):
    torch.manual_seed(seed)
    model, tokens = Stack(**options).to(dtype).eval(), torch.randint(64, (2, length))
    return Workload(model, (Call((tokens,)), Call((tokens[:1, :9],))), run, (Call((tokens[:, :13],)),))


def llama(run=None, **inputs):
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 96}
    config = LlamaConfig(num_hidden_layers=2, initializer_range=0.1, pad_token_id=0, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    return Workload(model, (Call((torch.randint(3, 96, (2, 12)),), inputs),), run)


def generating(**options):
    return llama(lambda model, prompt: model.generate(prompt, max_new_tokens=5, min_new_tokens=5, **options))


def chaotic_mamba():
    from transformers import MambaConfig, MambaForCausalLM

    torch.manual_seed(0)
    config = MambaConfig(hidden_size=64, num_hidden_layers=12, vocab_size=96, initializer_range=0.5)
    inputs = {"input_ids": torch.randint(96, (1, 16)), "use_cache": False}
    return Workload(MambaForCausalLM(config).to(torch.bfloat16).eval(), (Call(kwargs=inputs),))
