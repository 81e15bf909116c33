import pytest
import torch
import torch.nn.functional as F
from kernel_backends import DTYPES, assert_near, same_order

from kernelgrove.search.playbook.kernels._operators import rotate


def eager(x, cos, sin, interleaved=False, repeat=False):
    if repeat:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat((t, t), -1) for t in (cos, sin))
    x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1)
    rotated = x * cos + turned * sin
    return torch.cat((rotated, rest), -1) if rest.shape[-1] else rotated


def queries(size, dtype=torch.float32, batch=2):
    """Three heads over five tokens, cut from a merged QKV."""
    return torch.randn(batch, 5, 9, size).to(dtype)[:, :, 3:6].transpose(1, 2)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("repeat", [False, True])
@pytest.mark.parametrize(("size", "rotated"), [(2, 2), (64, 64), (22, 22), (80, 20), (7, 6)])
def test_every_variant_matches_eager_in_values_and_layout(launch, size, rotated, repeat, interleaved):
    x, (cos, sin) = queries(size), torch.randn(2, 5, rotated // 2 if repeat else rotated)
    result = launch("rope.rope", x, cos, sin, interleaved, repeat)
    assert_near(result, eager(x.double(), cos, sin, interleaved, repeat))
    assert same_order(result, eager(x, cos, sin, interleaved, repeat))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("table", [(16,), (2, 1, 5, 16), (2, 3, 5, 16)])
def test_float32_tables_broadcast_and_the_result_keeps_its_dtype(launch, dtype, table):
    x, cos, sin = queries(16, dtype), torch.randn(table), torch.randn(table)
    assert_near(launch("rope.rope", x, cos, sin), eager(x.double(), cos, sin), dtype)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotated", [24, 12])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_norm_covers_the_whole_head(launch, rotated, interleaved, weighted):
    x, weight, (cos, sin) = queries(24), torch.randn(24) if weighted else None, torch.randn(2, 5, rotated)
    normed = F.rms_norm(x.double(), (24,), weight.double() + 1 if weighted else None, 0.1)
    result = launch("rope.rms_norm_rope", x, weight, 0.1, 1.0, cos, sin, interleaved)
    assert_near(result, eager(normed, cos, sin, interleaved))


def test_tables_cut_from_complex_numbers_serve(launch):
    x, turns = queries(16), torch.randn(5, 8, dtype=torch.complex64)
    cos, sin = torch.view_as_real(turns).clone().unbind(-1)
    expected = torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (8, 2))) * turns).flatten(-2)
    assert_near(launch("rope.rope", x, cos, sin, True, True), expected)


def test_an_empty_batch_gives_an_empty_result(launch):
    assert launch("rope.rope", queries(8, batch=0), torch.ones(5, 8), torch.ones(5, 8)).shape == (0, 3, 5, 8)


def test_tables_wider_than_the_head_are_refused(launch):
    with pytest.raises(ValueError, match="do not fit heads of size 8"):
        launch("rope.rope", queries(8), torch.ones(5, 8), torch.ones(5, 8), False, True)


def test_the_parts_of_a_complex_table_cause_no_copy_of_the_heads():
    x, table, given = queries(16), torch.randn(5, 8, dtype=torch.complex64), []
    rotate(lambda *arguments: given.extend(arguments), x, table.real, table.imag, True, True)
    assert given[4] is x and given[8].untyped_storage().nbytes() == table.real.nbytes
