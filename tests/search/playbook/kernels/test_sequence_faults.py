"""The faults of test_faults.py, for the operators of scans, experts and losses."""

import inspect
from functools import partial
from typing import get_args

import pytest
import torch
from kernel_backends import Backend, find
from sequence_models import OPERATORS, sample_call
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgrove.profiling.simulator import compile_for_gpus, interpreting

same = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
EACH = pytest.mark.parametrize("name", OPERATORS)


@EACH
@pytest.mark.parametrize("suffix", ["", "_cpu"])
def test_elements_beyond_two_billion_are_reached(name, suffix):
    arguments = list(sample_call(name, 3, 3, dtype=torch.float16))
    at = 3 if name.startswith("experts") else 0
    near = arguments[at]
    # The stride fits 32 bits and the last offset does not. Only three pages of this are ever touched.
    far = torch.empty(2**31 + 4096, dtype=torch.float16).as_strided(near.shape, (2**30 + 16, *near.stride()[1:]))
    with interpreting(check_memory=False):
        expected, arguments[at] = find(name, suffix)(*arguments), far.copy_(near)
        same(find(name, suffix)(*arguments), expected)


@EACH
def test_an_empty_batch_gives_empty_results(launch, name):
    assert not any(result.numel() for result in tree_leaves(launch(name, *sample_call(name, 0, 3))))


@EACH
def test_autocast_changes_nothing(launch, name):
    arguments = sample_call(name, 1, 2)
    with torch.autocast("cuda" if launch.name == "gpu" else "cpu", torch.bfloat16):
        result = launch(name, *arguments)
    same(result, launch(name, *arguments))


@EACH
@pytest.mark.parametrize("backend", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_least_and_the_greatest_knobs_give_the_same_result(name, backend):
    arguments = sample_call(name, 1, 5 if name.startswith("selective") else 19)
    expected = Backend("cpp")(name, *arguments)
    knobs = {key: p for key, p in inspect.signature(find(name)).parameters.items() if p.kind is p.KEYWORD_ONLY}
    for pick in (min, max):
        chosen = {key: pick(filter(None, get_args(knob.annotation))) for key, knob in knobs.items()}
        torch.testing.assert_close(Backend(backend)(name, *arguments, **chosen), expected, rtol=1e-5, atol=1e-5)


@EACH
def test_grids_have_one_dimension_so_that_none_outgrows_its_limit(planned, name):
    find(name)(*sample_call(name, 2**17, 64, large=True, device="meta"))
    assert planned and all(len(grid) == 1 and grid[0] < 2**31 for _, grid in planned)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, torch.bfloat16) for name in OPERATORS), ("gated_delta_rule.gated_delta_rule", torch.float32)],
)
def test_kernels_compile_for_ampere_and_hopper_without_spills(planned, name, dtype):
    find(name)(*sample_call(name, 1, 1024, large=True, dtype=dtype, device="meta"))
    compiled = compile_for_gpus(launch for launch, _ in planned)
    assert {kernel.capability for kernel in compiled} == {"sm_80", "sm_90"}
    assert not [kernel for kernel in compiled if kernel.spilled_bytes]


@pytest.mark.parametrize(
    ("suffix", "device", "backend"),
    [("_cpu", "cpu", "aot_eager"), pytest.param("", "cuda", "inductor", marks=pytest.mark.gpu)],
)
def test_launchers_trace_into_one_graph(suffix, device, backend):
    calls = [(find(name, suffix), sample_call(name, 2, 5, device=device)) for name in OPERATORS]

    def run_all():
        return [function(*arguments) for function, arguments in calls]

    torch.compiler.reset()
    compiled = torch.compile(run_all, fullgraph=True, backend=backend)
    torch.testing.assert_close(compiled(), run_all(), rtol=0, atol=0, check_stride=True)


@pytest.mark.gpu
@EACH
def test_a_tensor_on_the_second_gpu_is_computed_there(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = sample_call(name, 2, 19, device="cuda:1")
    same(find(name)(*arguments), find(name)(*tree_map_only(torch.Tensor, lambda t: t.to("cuda:0"), arguments)))


@pytest.mark.gpu
@EACH
def test_a_graph_captured_on_another_stream_replays_with_new_values(name):
    arguments = sample_call(name, 2, 130, large=True, dtype=torch.bfloat16, device="cuda")
    find(name)(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = find(name)(*arguments)
    arguments[0].normal_()
    graph.replay()
    same(result, find(name)(*arguments))
