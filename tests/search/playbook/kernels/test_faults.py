"""Faults that well-known kernel libraries have shipped, for every row of `CALLS`."""

import functools
import importlib
import inspect
import re
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from typing import get_args

import pytest
import torch
import triton
import triton.language as tl
from imagined_cards import checking_integers, compiled_on
from kernel_backends import Backend, find, same_order
from kernel_calls import CALLS, sample_call
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgrove.profiling.simulator import interpreting
from kernelgrove.search.playbook import kernels
from kernelgrove.search.playbook.kernels._launch import SHAPES_ONLY

FOLDER = Path(kernels.__file__).parent
MADE_FOR_HOPPER = {"box_kernel", "bulk_kernel", "mlp_kernel", "prompt_kernel"}


def has_cpp(row):
    call = sample_call(row, device="meta")
    module, function = call.name.split(".")
    if call.knobs.get("method", 0) > 2 or module == "linear" or not (FOLDER / f"{module}_cpu.py").exists():
        return False
    return hasattr(importlib.import_module(f"{kernels.__name__}.{module}_cpu"), function)


IN_CPP = [row for row in CALLS if has_cpp(row)]
ON_HOST = [*((row, "interpreter") for row in CALLS), *((row, "cpp") for row in IN_CPP)]
EACH = pytest.mark.parametrize("row", CALLS)
EVERYWHERE = pytest.mark.parametrize(
    ("row", "backend"), [*ON_HOST, *(pytest.param(row, "gpu", marks=pytest.mark.gpu) for row in CALLS)]
)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def changed(call, change):
    return call._replace(arguments=tree_map_only(Tensor, change, call.arguments))


def run(backend, call):
    return Backend(backend)(call.name, *call.arguments, **call.knobs)


@functools.cache
def usual(row, backend):
    return run(backend, sample_call(row))


def assert_alike(results, expected, tolerance=2e-3):
    """A value that was never written is NaN, and fails."""
    for result, wanted in zip(tensors(results), tensors(expected), strict=True):
        assert result.shape == wanted.shape
        result, wanted = result.cpu().double(), wanted.cpu().double()
        assert (result - wanted).norm() <= tolerance * wanted.norm()


def large_call(row, batch, device="meta"):
    return sample_call(row, batch, torch.bfloat16, device, is_large=True)


def test_every_launcher_has_a_row_and_every_kernel_is_reached(planned):
    sources = {f.stem: f.read_text() for f in FOLDER.glob("*.py") if not re.search("_cpu|_training", f.name)}
    launchers = {f"{m}.{name}" for m, text in sources.items() for name in re.findall(r"@launcher\ndef (\w+)", text)}
    assert launchers == {row.partition(" ")[0] for row in CALLS}
    for row in CALLS:
        large_call(row, 2)()
    launched = {name for text in sources.values() for name in re.findall(r"(\w+)\[\(.*\)\]\(", text)}
    assert launched - {launch.kernel.__name__ for launch, _ in planned} == {"fold_kernel"}  # It needs cuDNN.


@EACH
@pytest.mark.parametrize("capability", [80, 90])
def test_what_ampere_and_hopper_would_launch_compiles_and_hardly_spills(row, capability):
    spills = {kernel.name: kernel.spilled_bytes for kernel in compiled_on(capability, large_call(row, 2))}
    assert spills.pop("chunked_scan_kernel", 0) <= 160
    if capability == 90 or not spills.keys() & MADE_FOR_HOPPER:
        assert max(spills.values()) <= 8, spills


@EACH
def test_no_offset_overflows_and_no_grid_outgrows_its_limit_beyond_four_billion_elements(row):
    call = large_call(row, 2**32 // tensors(large_call(row, 1).arguments)[0].numel() + 2)
    with checking_integers():
        call()


def test_a_row_just_short_of_two_billion_elements_is_cut_into_blocks():
    x = torch.empty(2**31 - 5, device="meta")
    with checking_integers():
        find("gated.gated")(x, x, "silu")
        find("modulation.scale_add")(x, x, x)
        find("pointwise.pointwise")("a + b", x, x)


def test_an_offset_in_32_bits_is_noticed(monkeypatch):
    monkeypatch.setattr(importlib.import_module(f"{kernels.__name__}._norm"), "row_numbers", narrow_row_numbers)
    with checking_integers(), pytest.raises(OverflowError, match="multiply"):
        large_call("rms_norm.rms_norm", 1024)()


@triton.jit
def narrow_row_numbers(program, count, ROWS: tl.constexpr):
    row = program * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < count


@pytest.mark.parametrize(("row", "backend"), ON_HOST)
def test_strides_reach_beyond_two_billion_elements(row, backend):
    def spread(tensor):
        """The stride fits 32 bits and the last offset does not. Only a few pages of this are ever touched."""
        if tensor.dim() < 2 or len(tensor) < 3 or not tensor.is_floating_point():
            return tensor
        strides = 2**31 // (len(tensor) - 1) + 16 & -16, *tensor.stride()[1:]
        return tensor.new_empty(2**31 + 2**16).as_strided(tensor.shape, strides).copy_(tensor)

    expected = usual(row, backend)
    with interpreting(check_memory=False):
        assert_alike(changed(sample_call(row), spread)("_cpu" * (backend == "cpp")), expected)


@EVERYWHERE
def test_views_cut_from_a_merged_projection_and_autocast_change_nothing(row, backend):
    def cut(tensor):
        if not tensor.is_floating_point():
            return tensor
        dense = tensor.stride().index(1)
        around = torch.full_like(tensor := tensor.movedim(dense, -1), torch.nan)
        return torch.cat([around, tensor, around], -1).contiguous().chunk(3, -1)[1].movedim(-1, dense)

    call, expected = changed(sample_call(row), cut), usual(row, backend)
    with torch.autocast("cuda" if backend == "gpu" else "cpu", torch.bfloat16):
        results = run(backend, call)
    assert_alike(results, expected)
    assert [result.dtype for result in tensors(results)] == [result.dtype for result in tensors(expected)]


@EVERYWHERE
def test_an_empty_batch_gives_empty_results(row, backend):
    results = tensors(run(backend, sample_call(row, 0)))
    assert all(len(result) == 0 if result.dim() else result == 0 for result in results)


@EVERYWHERE
def test_float16_overflows_no_sooner_than_its_results(row, backend):
    """The squares and the exponentials of these values are beyond it, and bfloat16 has the range of float32."""
    calls = [sample_call(row, 1, dtype) for dtype in (torch.float16, torch.bfloat16)]
    for call in calls:
        tensors(call.arguments)[0].mul_(8 if row.startswith("experts") else 512)  # Their results grow as a square.
    assert_alike(*(run(backend, call) for call in calls), tolerance=0.03)


@EACH
@pytest.mark.parametrize("backend", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_least_and_the_greatest_knobs_give_the_same_result(row, backend):
    call = sample_call(row)
    knobs = [p for p in inspect.signature(find(call.name)).parameters.values() if p.kind is p.KEYWORD_ONLY]
    for pick in (min, max) if knobs else ():
        chosen = {knob.name: pick(filter(None, get_args(knob.annotation))) for knob in knobs}
        assert_alike(run(backend, call._replace(knobs=chosen | call.knobs)), usual(row, backend))


@pytest.mark.parametrize("row", IN_CPP)
def test_both_languages_give_the_same_result(row):
    assert_alike(usual(row, "interpreter"), usual(row, "cpp"))


def eager_and_compiled(calls, suffix="", backend="aot_eager"):
    bound = [(find(call.name, suffix), call.arguments, call.knobs) for call in calls]

    def run_all():
        return [function(*arguments, **knobs) for function, arguments, knobs in bound]

    torch.compiler.reset()
    return run_all(), torch.compile(run_all, fullgraph=True, backend=backend)()


def test_one_graph_of_torch_compile_makes_the_same_launches(planned):
    eager_and_compiled([sample_call(row) for row in CALLS])
    launches = [(launch.kernel, launch.specialization, launch.options, grid) for launch, grid in planned]
    assert launches[: len(launches) // 2] == launches[len(launches) // 2 :]


@pytest.mark.parametrize(
    ("rows", "suffix", "device", "backend"),
    [(IN_CPP, "_cpu", "cpu", "aot_eager"), pytest.param(CALLS, "", "cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_one_graph_of_torch_compile_gives_the_same_results(rows, suffix, device, backend):
    assert_alike(*eager_and_compiled([sample_call(row, device=device) for row in rows], suffix, backend), tolerance=0)


@pytest.mark.parametrize(("row", "backend"), ON_HOST)
def test_torch_compile_is_promised_the_real_layouts(row, backend):
    context = copy_context()
    context.run(SHAPES_ONLY.set, True)
    promised = context.run(sample_call(row), "_cpu" * (backend == "cpp"))
    for result, real in zip(tensors(promised), tensors(usual(row, backend)), strict=True):
        assert (result.shape, result.dtype) == (real.shape, real.dtype) and same_order(result, real)


@EACH
def test_every_launch_first_goes_to_the_device_of_its_tensors(row, planned, monkeypatch):
    inside = set()

    @contextmanager
    def device(_):
        before = len(planned)
        yield
        inside.update(range(before, len(planned)))

    call = large_call(row, 2)
    monkeypatch.setattr(torch.cuda, "device", device)
    call()
    assert len(inside) == len(planned)


@pytest.mark.gpu
@EACH
def test_more_than_two_billion_elements_are_all_computed(row):
    one, two = (tensors(large_call(row, batch).arguments) for batch in (1, 2))
    batch = 2**31 // max(b.numel() - a.numel() for a, b in zip(one, two, strict=True)) + 2
    if 4 * sum(tensor.nbytes for tensor in tensors(large_call(row, batch).arguments)) > torch.cuda.mem_get_info()[0]:
        pytest.skip("needs more memory on the card")

    def last(tensor):
        return tensor[-(len(tensor) // batch) :] if tensor.dim() and not len(tensor) % batch else tensor

    call = large_call(row, batch, "cuda")
    if (results := tensors(call()))[0].dim():
        assert_alike([*map(last, results)], changed(call, last)(), tolerance=0.02)


@pytest.mark.gpu
@EACH
def test_a_tensor_on_the_second_gpu_is_computed_there(row):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_alike(changed(sample_call(row), lambda tensor: tensor.to("cuda:1"))(), usual(row, "gpu"))


@pytest.mark.gpu
@EACH
def test_a_graph_captured_on_another_stream_replays_with_new_values(row):
    call = large_call(row, 2, "cuda")
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        results = call()
    tensors(call.arguments)[0].normal_()
    graph.replay()
    assert_alike(results, call(), tolerance=0)
