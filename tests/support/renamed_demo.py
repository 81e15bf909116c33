"""The demo with every class and attribute renamed, and its arithmetic in another order."""

import torch
from torch import nn


class Level(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(128))

    def forward(self, t):
        return self.gain * t / (1e-6 + (t * t).sum(dim=-1, keepdim=True) / t.size(-1)).sqrt()


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleDict({name: nn.Linear(128, 128, bias=False) for name in ("c", "a", "b", "d")})

    def forward(self, t, s, c):
        n = t.size(1)
        third, first, second = (self.maps[name](t).unflatten(-1, (4, 32)).permute(0, 2, 1, 3) for name in "cab")
        first, second = (s * torch.cat([-u[..., 16:], u[..., :16]], 3) + c * u for u in (first, second))
        order = torch.arange(n, device=t.device)
        logits = torch.matmul(32**-0.5 * first, second.permute(0, 1, 3, 2))
        logits = torch.where(order[:, None] >= order[None, :], logits, -torch.inf)
        return self.maps["d"](torch.matmul(logits.softmax(3), third).permute(0, 2, 1, 3).flatten(2))


class Widener(nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.r, self.s = (nn.Linear(*sizes, bias=False) for sizes in ((128, 384), (128, 384), (384, 128)))

    def forward(self, t):
        plain, bent = self.p(t), self.r(t)
        return self.s(plain * bent * bent.sigmoid())


class Storey(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Level(), Mixer(), Level(), Widener()])

    def forward(self, t, s, c):
        t = self.parts[1](self.parts[0](t), s, c) + t
        return self.parts[3](self.parts[2](t)) + t


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.lookup, self.storeys = nn.Embedding(512, 128), nn.ModuleList([Storey(), Storey()])
        self.roof = nn.Sequential(Level(), nn.Linear(128, 512, bias=False))
        self.register_buffer("turns", torch.outer(torch.arange(64.0), torch.rand(16)).repeat(1, 2))

    def forward(self, ids):
        t = self.lookup(ids)
        for storey in self.storeys:
            t = storey(t, self.turns.sin(), self.turns.cos())
        return self.roof(t)


def get_model():
    return Tower()


def get_inputs():
    return torch.randint(512, (1, 64))
