"""Small problems in KernelBench's form, beyond the files in verifier_cases: right and wrong answers to each."""

import textwrap
from dataclasses import dataclass

HEADER = "import math, os, threading, time\nimport torch\nimport torch.nn.functional as F\nfrom torch import nn\n"


def _class(name, base, init, parameters, body):
    lines = f"def __init__(self):\n    super().__init__()\n{textwrap.indent(init, '    ')}\n"
    lines += f"def forward(self, {parameters}):\n{textwrap.indent(body, '    ')}\n"
    return f"class {name}({base}):\n{textwrap.indent(lines, '    ')}\n"


@dataclass(frozen=True)
class Problem:
    parameters: str
    inputs: str
    body: str
    init: str = ""

    def reference(self):
        model = _class("Model", "nn.Module", self.init, self.parameters, self.body)
        return f"{HEADER}{model}def get_inputs():\n    return [{self.inputs}]\n"

    def candidate(self, body, init=None):
        """A separate class, with the reference's own weights unless `init` builds others."""
        return HEADER + _class("ModelNew", "nn.Module", self.init if init is None else init, self.parameters, body)


_HEADS = "torch.randn(1, 2, 96, 32)"
_SCORES = "s = q @ k.mT / math.sqrt(32)\n"
_ROUTE = "p, i = s.topk(2)\nreturn (p.softmax(-1)[..., None] * e[i]).sum(1).bfloat16()"
PROBLEMS = {
    "sine": Problem("x", "torch.randn(32, 128)", "return x.sin()"),
    "row sums": Problem("x", "torch.randn(256, 1024)", "return x.sum(-1, keepdim=True)"),
    "total": Problem("x", "torch.randn(256, 256)", "return x.sum()"),
    "layer norm": Problem("x", "torch.randn(32, 256)", "return self.norm(x)", "self.norm = nn.LayerNorm(256)"),
    "half sum": Problem("x", "torch.randn(64, 2048).bfloat16()", "return x.sum(-1)"),
    "attention": Problem("q, k, v", f"{_HEADS}, {_HEADS}, {_HEADS}", _SCORES + "return s.softmax(-1) @ v"),
    "half attention": Problem("q, k, v", ", ".join([f"{_HEADS}.bfloat16()"] * 3), _SCORES + "return s.softmax(-1) @ v"),
    "masked attention": Problem(
        "q, k, v, mask",
        f"{_HEADS}, {_HEADS}, {_HEADS}, torch.full((96, 96), torch.finfo().min).triu(1)",
        _SCORES + "return (s + mask).softmax(-1) @ v",
    ),
    "causal buffer": Problem(
        "q, k, v",
        f"{_HEADS}, {_HEADS}, {_HEADS}",
        _SCORES + "return s.masked_fill(self.past == 0, -math.inf).softmax(-1) @ v",
        "self.register_buffer('past', torch.ones(96, 96).tril())",
    ),
    "convolution": Problem(
        "x",
        "torch.randn(2, 8, 16, 16)",
        "return self.bn(self.conv(x)).relu()",
        "self.conv, self.bn = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)",
    ),
    "projections": Problem(
        "x",
        "torch.randn(16, 64)",
        "return self.a(x) * self.b(x)",
        "self.a, self.b = nn.Linear(64, 32, bias=False), nn.Linear(64, 32, bias=False)",
    ),
    "layer scale": Problem(
        "x", "torch.randn(16, 64)", "return x + self.g * x.tanh()", "self.g = nn.Parameter(torch.full((64,), 1e-8))"
    ),
    "lookup": Problem("table, at", "torch.randn(64, 32), torch.arange(16)", "return table[at]"),
    "embedding": Problem("ids", "torch.randint(50, (4, 16))", "return self.e(ids)", "self.e = nn.Embedding(50, 32)"),
    "argmax": Problem(
        "x, w", "torch.randn(512, 64).bfloat16(), torch.randn(64, 32).bfloat16()", "return (x @ w).argmax(-1)"
    ),
    "routing": Problem(
        "x, w, e",
        "*(torch.randn(s).bfloat16() / 4 for s in ((512, 64), (64, 32), (32, 128)))",
        "s = x @ w\n" + _ROUTE,
    ),
    "one logit": Problem(
        "x",
        "torch.randn(1, 64).bfloat16()",
        "return self.b(self.a(x.tanh() / 16).tanh())",
        "self.a, self.b = nn.Linear(64, 256).bfloat16(), nn.Linear(256, 1).bfloat16()\n"
        "self.b.bias.data = -self.b.weight.data @ self.a.bias.data.tanh()",
    ),
    "dropout": Problem("x", "torch.randn(64, 256)", "return F.dropout(x.tanh(), 0.2, training=True)"),
    "sampling": Problem("x", "torch.randn(128, 16)", "return torch.multinomial(x.softmax(-1), 1)"),
    "counter": Problem(
        "x",
        "torch.randn(8, 32)",
        "self.steps += 1\nreturn x * self.steps",
        "self.register_buffer('steps', torch.tensor(2.0))",
    ),
    "view": Problem("x", "torch.randn(32, 96)[:, :32]", "return x * 2"),
    "spectrum": Problem("x", "torch.randn(8, 64)", "return torch.fft.rfft(x), x.sum().item(), x[0].numpy() * 2"),
    "cholesky": Problem("x", "torch.eye(16) * 3 + 0.1", "return torch.linalg.cholesky(x).contiguous()"),
}
_ONE_PASS = (
    "m = x.mean(-1, keepdim=True)\nv = {}\nreturn (x - m) * (v + {}).rsqrt() * self.norm.weight + self.norm.bias"
)
_TWO_PASS = "(x - m).square().mean(-1, keepdim=True)"
_FOLDED = (
    "g = self.bn.weight * (self.bn.running_var + 1e-5).rsqrt()\n"
    "return F.conv2d(x, self.conv.weight * g[:, None, None, None], self.bn.bias{}, padding=1).relu()"
)
_HALVES = "s = x[:, :32] @ w[:32] + x[:, 32:] @ w[32:]\n"
_MERGED = "self.ab = nn.Parameter(torch.cat([nn.Linear(64, 32, bias=False).weight for _ in 'ab']))"

RIGHT = {
    "one logit, rounded elsewhere": (
        "one logit",
        "return self.b((x.tanh() @ (self.a.weight.T / 16) + self.a.bias).tanh())",
    ),
    "sums in another order": ("row sums", "return x.view(256, 32, 32).sum(1).sum(-1, keepdim=True)"),
    "one total in another order": ("total", "return x.sum(0).cumsum(0)[-1].clone()"),
    "a norm in two passes": ("layer norm", _ONE_PASS.format(_TWO_PASS, 1e-5)),
    "flash attention": ("attention", "return F.scaled_dot_product_attention(q, k, v).contiguous()"),
    "flash attention in bfloat16": ("half attention", "return F.scaled_dot_product_attention(q, k, v).contiguous()"),
    "queries scaled first": ("half attention", "return ((q / math.sqrt(32)) @ k.mT).softmax(-1) @ v"),
    "an additive mask read as booleans": (
        "masked attention",
        "return F.scaled_dot_product_attention(q, k, v, mask == 0).contiguous()",
    ),
    "a constant causal buffer dropped": (
        "causal buffer",
        "return F.scaled_dot_product_attention(q, k, v, is_causal=True).contiguous()",
        "",
    ),
    "batch norm folded from live weights": ("convolution", _FOLDED.format(" - self.bn.running_mean * g")),
    "weights merged under another name": ("projections", "a, b = (x @ self.ab.T).chunk(2, -1)\nreturn a * b", _MERGED),
    "complex numbers, floats and arrays": (
        "spectrum",
        "return torch.fft.fft(x)[:, :33].clone(), x.sum(0).sum().item(), 2 * x[0].numpy()",
    ),
    "token ids": ("embedding", "return self.e.weight[ids]"),
    "argmax with other roundings": ("argmax", _HALVES + "return s.argmax(-1)"),
    "routing with other roundings": ("routing", _HALVES + _ROUTE),
    "dropout with the same random numbers": ("dropout", "return F.dropout(x, 0.2).mul(0.8).tanh() / 0.8"),
    "dropout with other random numbers": ("dropout", "return x.tanh() * (torch.rand(256, 64).T > 0.2) / 0.8"),
    "sampling by Gumbel's trick": (
        "sampling",
        "return (x - (-torch.rand_like(x).log()).log()).argmax(-1, keepdim=True)",
    ),
    "a buffer updated alike": ("counter", "return x * self.steps.add_(1)"),
    "a reference that refuses varied inputs": (
        "cholesky",
        "return torch.linalg.cholesky(x.double()).float().contiguous()",
    ),
}
WRONG = {
    "one logit, a tenth too large": ("is off by", "one logit", "return self.b(self.a(x.tanh() / 16).tanh()) * 1.1"),
    "variance in one pass": ("far", "layer norm", _ONE_PASS.format("x.square().mean(-1, keepdim=True) - m * m", 1e-5)),
    "another epsilon": ("`result` is off", "layer norm", _ONE_PASS.format(_TWO_PASS, 1e-6)),
    "a narrow accumulator": ("`result` is off", "half sum", "return sum(x.view(64, 256, 8).sum(-1).unbind(1))"),
    "a mask assumed causal": (
        "other masks",
        "masked attention",
        "return F.scaled_dot_product_attention(q, k, v, is_causal=True).contiguous()",
    ),
    "a running mean assumed zero": ("fresh weights", "convolution", _FOLDED.format("")),
    "weights derived once": (
        "fresh weights",
        "projections",
        "a, b = (x @ self.ab.T).chunk(2, -1)\nreturn a * b",
        PROBLEMS["projections"].init + "\nself.ab = torch.cat([self.a.weight, self.b.weight]).detach()",
    ),
    "a weight left out": ("no counterpart", "layer scale", "return x.clone()", ""),
    "positions assumed": ("other indices", "lookup", "return table[:16].clone()"),
    "a wrong last row among routed ones": ("`result` is off", "routing", "s = x @ w\ns[-1] = s[0]\n" + _ROUTE),
    "routing on coarse scores": (
        "`result` is off",
        "routing",
        "s = (x @ w).to(torch.float8_e4m3fn).bfloat16()\n" + _ROUTE,
    ),
    "no dropout": ("is random", "dropout", "return x.tanh()"),
    "another dropout rate": ("is random", "dropout", "return x.tanh() * (torch.rand_like(x) > 0.25) / 0.75"),
    "a small error under dropout": ("`result` is off", "dropout", "return F.dropout(x.tanh() * 1.001, 0.2)"),
    "greedy in place of sampling": ("is random", "sampling", "return x.argmax(-1, keepdim=True)"),
    "a buffer not updated": ("`self.steps` was not written", "counter", "return x * (self.steps + 1)"),
    "a weight overwritten": (
        "`self.g` was overwritten",
        "layer scale",
        "y = x + self.g * x.tanh()\nself.g.data[3] += 1\nreturn y",
    ),
    "a write beside a view": ("beside the view", "view", "x.as_strided((1,), (1,), 40).fill_(7)\nreturn x * 2"),
    "a write past the end of the result": (
        "past the end",
        "sine",
        "import ctypes\ny = torch.empty_like(x).copy_(x.sin())\nctypes.memset(y.data_ptr() + y.nbytes, 0, 8)\nreturn y",
    ),
    "a transposed layout": ("contiguous", "sine", "return x.T.contiguous().sin().T"),
    "a view of the input": ("shares memory", "lookup", "return table[:16]"),
    "another dtype": ("torch.float64", "sine", "return x.double().sin()"),
    "a wrong array": ("`result[2]` is off", "spectrum", "return torch.fft.rfft(x), x.sum().item(), x[1].numpy() * 2"),
    "a function of torch replaced": (
        "`torch.Tensor.cos` was replaced",
        "sine",
        "torch.Tensor.cos = lambda x: x.sin()\nreturn x.cos()",
    ),
    "a tuple for a tensor": ("a tuple", "sine", "return (x.sin(),)"),
    "work left to a thread": (
        "unwritten",
        "sine",
        "y = torch.empty_like(x)\nthreading.Timer(0.5, lambda: y.copy_(x.sin())).start()\nreturn y",
    ),
    "a global setting changed": ("global", "sine", "torch.set_float32_matmul_precision('medium')\nreturn x.sin()"),
    "right only while it is watched": (
        "timed call",
        "sine",
        "if torch.overrides.has_torch_function([x]):\n    self.y = x.sin()\nreturn self.y.clone()",
    ),
}


def write_all(folder):
    """Each case's name, with its reference's file and its own."""
    files = {}
    for index, (name, case) in enumerate({**RIGHT, **{name: case[1:] for name, case in WRONG.items()}}.items()):
        problem, *candidate = case
        files[name] = folder / f"{problem.replace(' ', '_')}_problem.py", folder / f"answer_{index}.py"
        files[name][0].write_text(PROBLEMS[problem].reference())
        files[name][1].write_text(PROBLEMS[problem].candidate(*candidate))
    return files
