"""Small language models whose time is in something other than attention, and calls of their operators."""

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

_SHARED = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 96, "initializer_range": 0.1}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "intermediate_size": 48}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DELTA = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
}
CONFIGS = {
    "mamba": {"state_size": 4},
    "falcon_mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32, "intermediate_size": 48},
    "jamba": _ATTENTION
    | _EXPERTS
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_offset": 0, "use_mamba_kernels": False},
    "qwen3_5_text": _ATTENTION | _DELTA,
    "qwen3_next": _ATTENTION | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 40},
    "qwen3_moe": _ATTENTION | _EXPERTS | {"norm_topk_prob": True},
    "mixtral": _ATTENTION | {"num_local_experts": 4},
    "olmoe": _ATTENTION | _EXPERTS | {"eos_token_id": None},
}


def small_model(kind, dtype=torch.float32, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval().requires_grad_(False)


class Mixer(nn.Module):
    """Every size is 6, so that shapes say nothing of the roles."""

    def __init__(self, limit=None):
        super().__init__()
        self.project, self.out, self.limit = nn.Linear(6, 24), nn.Linear(6, 6), limit
        self.rates, self.through = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))

    def recurrence(self, reads, writes, pace, signal):
        memory, found = 0, torch.zeros_like(signal)
        pace = F.softplus(pace) if self.limit is None else F.softplus(pace).clamp(max=self.limit)
        for i in range(signal.shape[1]):
            kept = torch.exp(-self.rates.exp() * pace[:, i, :, None])
            memory = memory * kept + torch.einsum("bd,bn->bdn", signal[:, i] * pace[:, i], writes[:, i])
            found[:, i] = torch.einsum("bdn,bn->bd", memory, reads[:, i])
        return found + self.through * signal

    def forward(self, x):
        return self.out(self.recurrence(*self.project(x).chunk(4, -1)))


class InlineMixer(Mixer):
    def forward(self, x):
        u, delta, b, c = self.project(x).chunk(4, -1)
        delta = F.softplus(delta)
        a = -self.rates.exp()
        decay = torch.exp(delta[..., None] * a)
        gain = delta[..., None] * b[:, :, None]
        added = gain * u[..., None]
        h = x.new_zeros(x.shape[0], 6, 6)
        ys = []
        for t in range(x.shape[1]):
            h = decay[:, t] * h + added[:, t]
            y = (h * c[:, t, None]).sum(-1)
            ys.append(y)
        y = torch.stack(ys, dim=1) + u * self.through
        return self.out(y), h


class ZippedMixer(Mixer):
    def forward(self, x):
        u, delta, b, c = self.project(x).chunk(4, -1)
        a, delta = -self.rates.exp(), F.softplus(delta)
        h, ys = x.new_zeros(x.shape[0], 6, 6), []
        for u_t, d_t, b_t, c_t in zip(u.unbind(1), delta.unbind(1), b.unbind(1), c.unbind(1), strict=True):
            h = (d_t[..., None] * a).exp() * h + (d_t * u_t)[..., None] * b_t[:, None]
            ys.append(torch.bmm(h, c_t[..., None])[..., 0])
        return self.out(torch.stack(ys, 1))


def exactly(reference, *arguments):
    return reference(*tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, arguments))
