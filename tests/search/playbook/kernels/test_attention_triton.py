import pytest
import torch
from exact_attention import MASKS, exact, heads
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_backends import DTYPES, Backend, assert_near, find

from kernelgrove.profiling.simulator import interpreting

attention = find("attention.attention")
BACKENDS = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@BACKENDS
@pytest.mark.parametrize("mask", MASKS)
@settings(max_examples=5)
@given(
    groups=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    lengths=st.tuples(st.integers(1, 14), st.integers(1, 80)),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    causal=st.booleans(),
    splits=st.sampled_from([0, 2]),
)
def test_any_shape_and_mask_matches_sdpa(run, mask, groups, lengths, sizes, causal, splits):
    (kv_heads, group), (length, keys), (size, value_size) = groups, lengths, sizes
    q, k, v = heads(kv_heads * group, length, size), heads(kv_heads, keys, size), heads(kv_heads, keys, value_size)
    arguments = (q, k, v, MASKS[mask](kv_heads * group, length, keys), causal)
    result = run("attention.attention", *arguments, key_block=32, splits=splits)
    assert_near(result, exact(*arguments), slack=5)
    assert result.transpose(1, 2).is_contiguous()


@BACKENDS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0.3, 300])
def test_a_soft_cap_comes_before_the_mask_and_never_overflows(run, dtype, scale):
    q, k, v, mask = heads(2, 3, 20, dtype), heads(1, 40, 20, dtype, batch=1), heads(1, 40, 8, dtype), torch.randn(3, 40)
    scores = 5 * torch.tanh(q.double() @ k.double().mT * scale / 5) + mask
    result = run("attention.attention", q, k, v, mask, False, scale, 5.0)
    assert_near(result, scores.softmax(-1) @ v.double(), dtype, slack=5)


@BACKENDS
@pytest.mark.parametrize("additive", [False, True])
def test_keys_outside_a_window_are_never_read(run, additive):
    q, k, v = heads(2, 2, 16), heads(1, 4200, 16), heads(1, 4200, 16)
    shown = (torch.arange(4200) - torch.tensor([1100, 1300]).view(2, 1, 1, 1)).abs() < 70
    expected = exact(q, k, v, shown)
    v[:, :, :1000] = v[:, :, 1500:] = torch.nan
    mask = torch.where(shown, 0, torch.finfo().min) if additive else shown
    assert_near(run("attention.attention", q, k, v, mask, splits=4), expected, slack=5)


@BACKENDS
def test_a_row_that_the_lowest_float_hides_whole_is_an_average_and_an_empty_batch_is_empty(run):
    q, k, v = heads(1, 16, 8, batch=1), heads(1, 300, 8, batch=1), heads(1, 300, 8, batch=1)
    mask = torch.zeros(16, 300)
    mask[:, 100:] = mask[1] = torch.finfo().min
    assert_near(run("attention.attention", q, k, v, mask), exact(q, k, v, mask), slack=5)
    assert run("attention.attention", q[:0], k[:0], v[:0]).shape == (0, 1, 16, 8)


@pytest.mark.parametrize("shape", [(3, 1, 1, 16), (1, 3, 1, 16), (1, 1, 3, 16)])
def test_values_beyond_two_billion_elements_are_reached(shape):
    near = torch.randn(shape).half()
    far = torch.empty(2**31 + 64, dtype=torch.float16).as_strided(shape, (*[2**30 + 16] * 3, 1)).copy_(near)
    with interpreting(check_memory=False):
        assert torch.equal(attention(far, far, far, far[..., :1]), attention(near, near, near, near[..., :1]))


@pytest.mark.parametrize(("length", "cap", "is_ours"), [(128, None, True), (2048, None, False), (2048, 50.0, True)])
def test_only_a_long_plain_prompt_is_left_to_torch(planned, length, cap, is_ours):
    result = attention(meta(1, 8, length, 64), *[meta(1, 4, length, 64)] * 2, None, True, None, cap)
    assert bool(planned) == is_ours
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.gpu
def test_the_last_gpu_replays_a_captured_step_with_a_new_mask():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    q, k, v = (torch.randn(1, count, length, 64, device=device) for count, length in ((8, 1), (2, 8192), (2, 8192)))
    mask = torch.arange(8192, device=device) < 100
    assert_near(attention(q, k, v, mask), exact(q, k, v, mask), slack=10)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        result = attention(q, k, v, mask)
    mask[:5000] = True
    graph.replay()
    assert_near(result, exact(q, k, v, mask), slack=10)


@BACKENDS
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("rows", "key_block"), [(64, 32), (128, 64), (64, 128)])
@pytest.mark.parametrize(("length", "keys", "size"), [(150, 150, 40), (130, 70, 16), (3, 128, 128)])
def test_the_prompt_kernel_matches_eager(run, causal, rows, key_block, length, keys, size):
    q = torch.randn(2, length, 2, size).half().transpose(1, 2)
    k, v = torch.randn(2, keys, 1, 2 * size).half().transpose(1, 2).chunk(2, -1)
    result = run("attention.attention", q, k, v, None, causal, method=3, rows=rows, key_block=key_block)
    assert_near(result, exact(q, k, v, None, causal), torch.float16, slack=6)
