"""Knobs that are chosen for each kernel call by timing it."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from playbook import Does, functions, recorded
from samples import CPU, GPU, edit, target
from torch import nn

from kernelgrove.core import recording
from kernelgrove.core.candidate import Candidate
from kernelgrove.profiling.roofline import measure_device
from kernelgrove.profiling.timer import Sample
from kernelgrove.profiling.workers import WorkerFailed
from kernelgrove.search.playbook import fitting
from kernelgrove.search.playbook.fitter import Fitter, as_fit
from kernelgrove.search.playbook.kernels import linear_cpu
from kernelgrove.search.playbook.kernels.packed import packed
from kernelgrove.search.playbook.proposer import Playbook
from kernelgrove.search.playbook.rewrite import rewrite_file, rewritten
from kernelgrove.search.playbook.sites import sites
from kernelgrove.search.proposers.base import Brief


def saved(folder, dtype=torch.float32, device="cpu"):
    """The first and the last product are alike."""
    parts = {"a": nn.Linear(64, 128), "b": nn.Linear(128, 64), "c": nn.Linear(64, 128)}
    module = Does(lambda self, x: F.gelu(self.c(F.relu(self.b(F.gelu(self.a(x)))))), **parts).to(device, dtype)
    recording.save(made := recorded(module, [torch.randn(48, 64).to(device, dtype)]), folder / "target.pt")
    return str(folder / "target.pt"), made


@pytest.fixture
def best_method_depends_on_depth(monkeypatch):
    """A clock under which method 3 is fastest for a deep product, and nothing beats the default for a shallow one."""
    real, seen = linear_cpu.linear, []

    def noting(x, *args, **kwargs):
        seen.append(1 - 0.5 * (x.shape[-1] == 128 and kwargs.get("method") == 3))
        return real(x, *args, **kwargs)

    monkeypatch.setattr(linear_cpu, "linear", noting)
    monkeypatch.setattr(fitting, "clock", lambda step, device: Sample(seen[-1]))


def test_only_the_call_that_gains_gets_its_own_setting(tmp_path, best_method_depends_on_depth):
    file, made = saved(tmp_path)
    recipe = rewrite_file(file, "cpp", None).recipe
    shards = [fitting.fit(file, CPU, recipe, [], shard, 2, 60) for shard in range(2)]
    assert [list(shard.values()) for shard in shards] == [[{}], [{"method": 3}]]
    candidate = rewrite_file(file, "cpp", recipe, shards[0] | shards[1]).candidate
    (line,) = [line for line in candidate.source.splitlines() if "method=3" in line]
    assert "self.b.weight" in line
    call = made.calls[0]
    torch.testing.assert_close(call.into(functions(candidate, tmp_path).forward, made.module), call.into(made.module))


@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_neighbour_of_fitted_code_keeps_its_settings(tmp_path, is_fitted):
    module = Does(lambda self, x: F.gelu(self.a(x)).softmax(-1), a=nn.Linear(64, 64))
    recording.save(made := recorded(module, [torch.randn(48, 64)]), file := str(tmp_path / "target.pt"))
    workers = SimpleNamespace(run=lambda job, result, *arguments, timeout: rewrite_file(*arguments))
    fitter, first = Fitter(workers), rewrite_file(file, "cpp", None)
    fitter.fitted |= {site: {"method": 3} for site in sites(rewritten(made, "cpp", first.recipe)[0])}
    path = (SimpleNamespace(parent=0, edit=as_fit(first.candidate, first.recipe) if is_fitted else first),)
    tried = (*path, SimpleNamespace(edit=rewrite_file(file, "cpp", ("softmax",))))
    neighbour = Playbook(workers, fitter).propose(Brief(replace(target("a"), recording=file), CPU, path, tried))
    assert neighbour.title == "Drop softmax" and ("method=3" in neighbour.candidate.source) == is_fitted


def test_recalled_code_of_the_same_recipe_does_not_stand_in_for_the_first_edit():
    first, root = edit("for these sizes", recipe=("linear",)), SimpleNamespace(parent=None, edit=edit("own"))
    recalled = SimpleNamespace(parent=1, edit=edit("for other sizes", recipe=("linear",)), evaluation=None)
    root.id, playbook = 1, Playbook(SimpleNamespace(run=lambda *_, timeout: first))
    assert playbook.propose(Brief(target(), GPU, (root,), (root, recalled))) == first


def test_a_setting_that_is_fast_and_wrong_is_not_kept(tmp_path, best_method_depends_on_depth, monkeypatch):
    timed = linear_cpu.linear
    monkeypatch.setattr(linear_cpu, "linear", lambda *args, **kw: timed(*args, **kw) * (1 + (kw.get("method") == 3)))
    assert list(fitting.fit(saved(tmp_path)[0], CPU, None, [], 0, 1, 60).values()) == [{}, {}]


def test_a_site_that_is_known_is_not_timed_again(tmp_path, best_method_depends_on_depth):
    file, _ = saved(tmp_path)
    first, second = fitting.fit(file, CPU, None, [], 0, 1, 60)
    assert list(fitting.fit(file, CPU, None, [first], 0, 1, 60)) == [second]


def test_waiting_for_the_device_uses_up_no_time(tmp_path, best_method_depends_on_depth, monkeypatch):
    now = [0]

    @contextmanager
    def after_a_profile(device):
        now[0] += 30
        yield

    monkeypatch.setattr(fitting, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(fitting, "device_lock", after_a_profile)
    assert {"method": 3} in fitting.fit(saved(tmp_path)[0], CPU, None, [], 0, 1, 30).values()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """The weights that Triton's `linear` is called with."""
    from kernelgrove.search.playbook.kernels import linear

    weights = []
    monkeypatch.setattr(linear, "linear", lambda x, weight, *_, **__: (weights.append(weight), x)[1])
    monkeypatch.setattr(fitting, "Replay", lambda step: step)
    monkeypatch.setattr(fitting, "clock", lambda step, device: Sample(1))
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 80 << 30))
    return weights


def test_merged_weights_are_timed_as_they_will_lie(tmp_path, as_on_a_gpu):
    module = Does(lambda self, x: F.silu(self.a(x)) * self.b(x), a=nn.Linear(64, 64), b=nn.Linear(64, 64)).bfloat16()
    recording.save(recorded(module, [torch.randn(48, 64).bfloat16()]), tmp_path / "target.pt")
    assert fitting.fit(str(tmp_path / "target.pt"), GPU, None, [], 0, 1, 60)
    assert as_on_a_gpu and all(packed(*parts).data_ptr() == parts[0].data_ptr() for parts in as_on_a_gpu)


def test_fewer_workers_share_the_sites_if_their_tapes_would_fill_the_card(tmp_path, as_on_a_gpu, monkeypatch):
    module = Does(lambda self, x: F.relu(self.b(F.gelu(self.a(x)).flip(0))), a=nn.Linear(64, 64), b=nn.Linear(64, 64))
    recording.save(recorded(module.bfloat16(), [torch.randn(4096, 64).bfloat16()]), file := tmp_path / "target.pt")

    def shares():
        return [len(fitting.fit(str(file), GPU, None, [], shard, 2, 60)) for shard in range(2)]

    assert shares() == [1, 1]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 12 << 20))
    assert shares() == [2, 0]


def test_fitting_that_gains_nothing_because_it_failed_says_why():
    def run(job, *_, timeout):
        if job.endswith(":fit"):
            raise WorkerFailed("error", "An illegal access.")

    parent = SimpleNamespace(edit=edit(Candidate(""), "playbook"))
    with pytest.raises(WorkerFailed, match="Fitting failed: An illegal access"):
        Fitter(SimpleNamespace(run=run))(SimpleNamespace(parent=parent, target=target("a"), siblings=(), device=GPU))


@pytest.mark.gpu
def test_fitted_kernels_are_right_on_a_gpu(tmp_path):
    file, made = saved(tmp_path, torch.bfloat16, "cuda")
    fitted = fitting.fit(file, measure_device("cuda:0", torch.bfloat16), None, [], 0, 1, 30)
    assert fitted
    forward, call = functions(rewrite_file(file, "triton", None, fitted).candidate, tmp_path).forward, made.calls[0]
    torch.testing.assert_close(call.into(forward, made.module), call.into(made.module), rtol=0.05, atol=0.05)
