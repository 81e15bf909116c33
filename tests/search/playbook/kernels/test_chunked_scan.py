import pytest
import torch
from kernel_backends import DTYPES, Backend

from kernelgrove.search.playbook.entries.chunked_scan import reference

BACKENDS = pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])


@BACKENDS
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("length", "is_full"), [(1, True), (70, True), (33, False)])
def test_it_matches_the_scan_token_by_token(run, dtype, length, is_full):
    x, b, c = torch.randn(2, length, 8, 20).to(dtype).split([4, 2, 2], 2)
    step, a = torch.rand(2, length, 4).to(dtype), -torch.rand(4)
    extras = (torch.randn(4), torch.randn(4), torch.randn(2, 4, 20, 5)) if is_full else (None,) * 3
    tensors, settings = (x, step, a, b[..., :5], c[..., :5], *extras), (True, 0.3, 1.2) if is_full else ()
    results = run("chunked_scan.chunked_scan", *tensors, *settings, chunk=32)
    exact = reference(*(t if t is None else t.double() for t in tensors), *settings)
    for result, wanted in zip(results, exact, strict=True):
        assert (result - wanted).norm() < max(1e-5, torch.finfo(dtype).eps) * wanted.norm()
