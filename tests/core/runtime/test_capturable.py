"""The meta device stands in for a GPU, since it shows the same copies from the host."""

import itertools
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgrove.core.runtime._capturable import capturable
from kernelgrove.core.runtime._rehearsal import Rehearsal
from kernelgrove.core.runtime._tally import Tally
from kernelgrove.core.runtime._values import tensors_in

TABLE = torch.arange(4.0)
ARRAY = TABLE.numpy()
SIZES = {
    "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16,
    "num_hidden_layers": 1,
}  # fmt: skip


class Copies(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        read = [t for t in tensors_in(args) if t.is_cpu and t.numel() and (t.ndim or "copy" in operator.__name__)]
        self.count += bool(read) and any(tensor.is_meta for tensor in tensors_in(result))
        return result


def copies_under_capture(call):
    tally = Tally()
    tally.rehearsal = Rehearsal(torch.device("meta"))
    with capturable(tally):
        call()
    tally.rehearsal.is_capturing = True
    with Copies() as copies, capturable(tally):
        call()
    return copies.count


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("deberta-v2", {"relative_attention": True, "position_buckets": 4})],
)
def test_a_model_that_copies_from_the_host_copies_nothing_under_capture(family, options, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(Rehearsal, "is_uniform", lambda *_: False)  # A meta tensor has no values.
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES, **options))
    model, tokens = model.eval().to("meta"), torch.ones(1, 6, dtype=torch.long, device="meta")
    with torch.no_grad():
        with Copies() as copies:
            model(tokens)
        assert copies.count
        assert copies_under_capture(lambda: model(tokens)) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: TABLE * 2,
        lambda: torch.zeros(4).copy_(TABLE),
        lambda: torch.as_tensor(ARRAY),
        lambda: torch.empty(4, device="meta").new_zeros(4, device="cpu"),
        lambda: torch.rand(4) > 2,
        lambda: torch.rand(4, generator=torch.Generator()) > 2,
    ],
    ids=["from outside", "filled from outside", "from numpy", "from the GPU", "random", "random by a generator"],
)
def test_what_the_host_may_compute_otherwise_next_time_is_not_kept(make):
    assert copies_under_capture(lambda: make().to("meta")) == 1


@pytest.mark.parametrize("places", [lambda: TABLE.long().tolist(), lambda: torch.randperm(4).tolist()])
def test_a_list_that_was_read_from_such_a_tensor_is_not_kept(places):
    with mock.patch.object(Rehearsal, "resident", side_effect=torch.Tensor.to) as resident:
        copies_under_capture(lambda: torch.tensor(places(), device="meta") + torch.empty(4, device="meta")[places()])
    assert not resident.called


def test_numbers_that_differ_from_the_eager_calls_end_the_capture():
    numbers = itertools.count()
    with pytest.raises(RuntimeError, match="other values"):
        copies_under_capture(lambda: torch.tensor([next(numbers)], device="meta"))


def test_a_table_of_positions_that_the_host_makes_is_kept():
    x = torch.empty(3, 3, device="meta")
    assert copies_under_capture(lambda: x[torch.arange(3) // 2] + (torch.arange(3) - 1).abs().to(x.device)) == 0


def test_a_kept_tensor_is_found_by_its_values_and_survives_a_write_to_its_copy():
    rehearsal, cpu = Rehearsal(torch.device("cpu")), torch.device("cpu")
    for values in ([1, 2], [3, 4], [1, 2], [1.0, 2.0]):
        torch.testing.assert_close(copy := rehearsal.resident(torch.tensor(values), cpu), torch.tensor(values))
        copy.zero_()


def test_memory_that_a_cache_drops_after_the_capture_stays_with_the_graph():
    tally, cache, passing = Tally(), {}, []
    tally.rehearsal = Rehearsal(torch.device("meta"))

    def call():
        if not cache:
            cache["positions"] = torch.arange(4, device="meta")
        passing.append(weakref.ref((doubled := cache["positions"][1:] * 2).untyped_storage()))
        return doubled + 1

    for _ in range(2):
        with capturable(tally):
            call()
        tally.rehearsal.is_capturing = True
    kept = weakref.ref(cache.pop("positions").untyped_storage())
    assert kept() is not None
    assert [storage() for storage in passing] == [None, None]


def test_a_number_beyond_its_dtype_becomes_infinite_as_in_an_eager_call():
    with capturable(Tally()):
        assert torch.tensor(-1e39).isneginf()
