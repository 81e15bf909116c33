import importlib
import shutil
from pathlib import Path

import pytest
import torch
from kernel_backends import find
from kernel_calls import CALLS, sample_call

from kernelgrove.search.playbook import kernels


def calls_with(suffix, rows, device="cpu"):
    names = [row for row in CALLS if row.startswith(("rms_norm.", "layer_norm.", "gated.", "rope.", "soft", "group_"))]
    calls = [(find(name, suffix), sample_call(name, rows, torch.float32, device).arguments) for name in names]
    if suffix:
        x, weight = torch.randn(1, rows, 2, 8).transpose(1, 2), torch.randn(5, 8)
        calls += [(find("attention.attention", suffix), (x, x, x, None, True))]
        calls += [(find("linear.linear", suffix), (x, weight, None, "relu", x[..., :5]))]
    return calls


def run_all(calls):
    # The product makes the compiler choose a layout for the first argument.
    return [function(first * 2, *rest) for function, (first, *rest) in calls]


@pytest.mark.parametrize(("suffix", "device"), [("_cpu", "cpu"), pytest.param("", "cuda", marks=pytest.mark.gpu)])
def test_launchers_give_the_same_results_under_inductor_with_free_sizes(suffix, device):
    torch.compiler.reset()
    compiled = torch.compile(run_all, fullgraph=True)
    for rows in (6, 9):
        calls = calls_with(suffix, rows, device)
        torch.testing.assert_close(compiled(calls), run_all(calls), rtol=0, atol=0, check_stride=True)


def test_copies_share_an_operator_only_while_their_sources_are_the_same(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    copies = []
    for name in ("first_copy", "second_copy", "edited_copy"):
        shutil.copytree(Path(kernels.__file__).parent, tmp_path / name)
        if name == "edited_copy":
            file = tmp_path / name / "softmax_cpu.py"
            file.write_text(file.read_text().replace("(_kernel, x,", "(_kernel, -x,"))
        importlib.invalidate_caches()
        copies.append(importlib.import_module(f"{name}.softmax_cpu").softmax)
    x = torch.randn(2, 5)
    results = torch.compile(lambda: [copy(x) for copy in copies], fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close(results, [x.softmax(-1), x.softmax(-1), (-x).softmax(-1)])


def test_packed_weights_are_not_copied_under_torch_compile():
    linear, parts = find("linear.linear", "_cpu"), (torch.randn(8, 16), torch.randn(4, 16))
    x, expected_weight = torch.randn(3, 16), torch.cat(parts)
    find("packed.pack")(*parts)
    compiled = torch.compile(lambda x: linear(x, parts, bias=torch.ones(12)), fullgraph=True, backend="aot_eager")
    compiled(x)
    with torch.profiler.profile() as profile:
        result = compiled(x)
    assert "aten::cat" not in {event.key for event in profile.key_averages()}
    torch.testing.assert_close(result, x @ expected_weight.T + 1)
