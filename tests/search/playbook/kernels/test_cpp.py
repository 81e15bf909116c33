import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from kernel_backends import find, threads

from kernelgrove.search.playbook import kernels
from kernelgrove.search.playbook.kernels import _cpp, attention_cpu, linear_cpu

SOURCE = """
#include "_tensor.h"
#include "_value.h"
struct Arguments { Int threads; Tensor out; Int floats; };
extern "C" bool run(const Arguments* a) {
    return parallel(a->threads, SMALL_JOB, a->floats, [&](Worker w) { ((float*)a->out.data)[w.number] = VALUE; });
}
"""


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for header in ("_tensor.h", "_simd.h"):
        shutil.copy(Path(kernels.__file__).with_name(header), tmp_path)
    (tmp_path / "_value.h").write_text("#define VALUE 1")
    (tmp_path / "fill_cpu.cpp").write_text(SOURCE)
    return tmp_path / "fill_cpu.py"


def filled(kernel):
    out = torch.zeros(4)
    with threads(3):
        kernel(out, 0)
    return out.tolist()


def cached(launcher):
    return list((launcher.parent / "cache" / "kernelgrove-kernels").iterdir())


def test_a_kernel_runs_on_as_many_threads_as_torch_has(launcher):
    assert filled(_cpp.build(launcher)) == [1, 1, 1, 0]


def test_a_build_is_reused_until_a_header_changes(launcher, monkeypatch):
    _cpp.build(launcher)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert filled(_cpp.build(launcher))[0] == 1
    launcher.with_name("_value.h").write_text("#define VALUE 2")
    assert filled(_cpp.build(launcher))[0] == 2


def test_builds_at_the_same_time_leave_one_whole_library(launcher):
    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(_cpp.build, [launcher] * 3))
    assert [filled(kernel)[0] for kernel in built] == [1, 1, 1]
    assert len(cached(launcher)) == 1


def test_a_missing_compiler_is_an_import_error(launcher, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -O1")
    with pytest.raises(ImportError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        _cpp.build(launcher)


def test_a_failed_build_shows_the_compilers_message_and_leaves_nothing(launcher):
    launcher.with_name("_value.h").write_text("#define VALUE unheard_of")
    with pytest.raises(ImportError, match="unheard_of"):
        _cpp.build(launcher)
    assert not cached(launcher)


def test_a_cache_that_others_can_write_is_refused(launcher):
    _cpp.build(launcher)
    cached(launcher)[0].parent.chmod(0o777)
    with pytest.raises(ImportError, match="Other users can write"):
        _cpp.build(launcher)


def test_a_lack_of_memory_raises(launcher):
    with pytest.raises(MemoryError):
        _cpp.build(launcher)(torch.zeros(os.cpu_count()), 2**48)


def test_tensors_on_another_device_are_refused():
    with pytest.raises(ValueError, match="on the CPU"):
        find("softmax.softmax", "_cpu")(torch.ones(3, device="meta"))


@pytest.mark.parametrize("lanes", [4, 16])
def test_products_are_right_at_the_vector_widths_of_other_cpus(monkeypatch, lanes):
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX', 'c++')} -O0 -DLANES={lanes}")
    for module in (attention_cpu, linear_cpu):
        monkeypatch.setattr(module, "_kernel", _cpp.build(module.__file__))
    x, weight, mask = torch.randn(1, 2, 70, 21), torch.randn(53, 21), torch.rand(70, 70) > 0.5
    for method in (1, 2, 3):
        result = linear_cpu.linear(x[0, 0, :60], weight, method=method)
        torch.testing.assert_close(result, x[0, 0, :60] @ weight.T)
    for length in (2, 70):
        arguments = (x[:, :, :length], x, x, mask[:length])
        expected = torch.nn.functional.scaled_dot_product_attention(*arguments)
        torch.testing.assert_close(attention_cpu.attention(*arguments), expected)
