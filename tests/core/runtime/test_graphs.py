"""On a GPU these run real CUDA graphs. On a CPU, a recording of the operators stands in for the capture."""

import copy
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import export_models as models
import export_samples as samples
import pytest
import torch
import torch.nn.functional as F
import transformers
from other_device import RecordedElsewhere, other_device
from torch import nn

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.recording import Call
from kernelgrove.core.types import Finish

pytestmark = pytest.mark.filterwarnings("ignore:fast_")


def twins(on):
    fast = on.package([(samples.block_target(on.device), samples.BLOCK)])
    return fast, fast.apply(models.stack().to(on.device)), models.stack().to(on.device)


def agree(model, plain, make_input, calls=3):
    inputs = [make_input() for _ in range(calls)]
    torch.testing.assert_close([model(x) for x in inputs], [plain(x) for x in inputs], rtol=1e-4, atol=1e-4)


def test_from_the_third_call_the_graph_replays_and_no_result_is_overwritten(on):
    fast, model, plain = twins(on)
    agree(model, plain, on.randn, calls=5)
    stats = fast.stats(model)
    assert stats["whole_calls"] == {"not captured yet": 1, "captured": 1, "replayed": 3}
    assert (stats["served"], stats["fallen_back"]) == (10, 0)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.blocks[0].up.weight.data.mul_(2),
        lambda model: setattr(model.norm.weight, "data", model.norm.weight.data * 2),
        lambda model: setattr(model.norm, "eps", 0.5),
        lambda model: model.blocks.pop(0),
        lambda model: model.blocks[1].register_forward_hook(lambda *call: -call[2]),
        lambda model: setattr(model.norm, "forward", torch.tanh),
    ],
)
def test_a_change_to_the_model_shows_in_the_very_next_call(on, change):
    _, model, plain = twins(on)
    agree(model, plain, on.randn)
    change(model)
    change(plain)
    agree(model, plain, on.randn, calls=4)


def test_a_copy_makes_graphs_of_its_own(on):
    fast, model, plain = twins(on)
    agree(model, plain, on.randn)
    duplicate = copy.deepcopy(model)
    model.norm.weight.zero_()
    agree(duplicate, plain, on.randn)
    assert fast.stats(duplicate)["whole_calls"]["replayed"] == 1


def test_graphs_are_kept_for_each_shape_up_to_a_bound(on):
    fast, model, plain = twins(on)
    most = sys.modules[f"{fast.__name__}._graphs"].MOST_GRAPHS
    for length in range(1, most + 2):
        agree(model, plain, lambda length=length: on.randn(1, length, 16), calls=2)
    for length, replayed in ((2, 1), (most + 1, 2), (1, 2)):
        agree(model, plain, lambda length=length: on.randn(1, length, 16), calls=1)
        assert fast.stats(model)["whole_calls"]["replayed"] == replayed


def test_threads_share_a_graph_safely(on):
    fast, model, plain = twins(on)
    inputs = [on.randn() for _ in range(30)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(torch.no_grad()(model), inputs))
    torch.testing.assert_close(found, [plain(x) for x in inputs], rtol=1e-4, atol=1e-4)
    assert fast.stats(model)["whole_calls"]["replayed"] == 28


def test_a_call_that_needs_a_gradient_is_not_replayed(on):
    _, model, plain = twins(on)
    agree(model, plain, on.randn)
    with torch.enable_grad():
        assert model(on.randn()).requires_grad


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.calls = step, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, *others):
        self.step(self, x, *others)
        return x + self.total + self.calls


@pytest.mark.parametrize(
    ("step", "others", "reason"),
    [
        (lambda self, x: x.clamp_(-9, 9), (), "changes"),
        (lambda self, x: self.total.data.add_(1), (), "changes"),
        (lambda self, x: setattr(self, "calls", self.calls + 1), (), "changes"),
        (lambda self, x, cache: cache.seen.append(x), (SimpleNamespace(seen=[]),), "cache"),
        (lambda self, x, seen: seen.append(1), ([],), "changes"),
        (lambda self, x: x.sum().item(), (), "capture raised"),
    ],
)
def test_a_call_that_changes_state_or_cannot_be_captured_stays_eager(on, step, others, reason):
    fast = on.package()
    model, plain = fast.apply(Stateful(step).to(on.device).eval()), Stateful(step).to(on.device)
    agree(lambda x: model(x, *copy.deepcopy(others)), lambda x: plain(x, *copy.deepcopy(others)), on.randn, calls=5)
    calls = fast.stats(model)["whole_calls"]
    assert "replayed" not in calls
    assert any(reason in text for text in calls)


class Attention(nn.Module):
    def forward(self, x, mask=None):
        return F.scaled_dot_product_attention(x, x, x, mask, is_causal=mask is None)


class Masking(nn.Module):
    """Like Transformers, it drops a mask that hides no more than the future, unless it is being captured."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Attention(), Attention()])

    def forward(self, x, padding):
        is_captured = (x.is_cuda or isinstance(torch.cuda.is_current_stream_capturing, mock.Mock)) and capturing()
        mask = None
        if is_captured or not padding.all():
            mask = torch.ones(5, 5, dtype=torch.bool, device=x.device).tril() & padding[:, None]
        for layer in self.layers:
            x = layer(x, mask=mask).contiguous()  # Each of a GPU's kernels has its own layout.
        return x


def capturing():
    return torch.cuda.is_current_stream_capturing()


CAUSAL = Candidate(
    "import torch.nn.functional as F\n\ndef forward(self, x, mask=None):\n"
    "    return F.scaled_dot_product_attention(x, x, x, is_causal=True)\n"
)


def test_a_mask_that_eager_dropped_keeps_its_kernel_under_the_graph_until_it_differs(on):
    plain = Masking().eval()
    target = samples.target("attention", plain, ["layers.0", "layers.1"], [Call((on.randn(),), {"mask": None})])
    fast = on.package([(target, CAUSAL)])
    model, full = fast.apply(Masking().eval()), torch.ones(2, 5, dtype=torch.bool, device=on.device)
    padded = full.clone()
    padded[0, 2] = False
    for padding, calls, replayed, served in ((full, 4, 2, 8), (padded, 1, 2, 8), (full, 1, 3, 10)):
        agree(lambda x, p=padding: model(x, p), lambda x, p=padding: plain(x, p), on.randn, calls)
        assert (fast.stats(model)["whole_calls"]["replayed"], fast.stats(model)["served"]) == (replayed, served)


def test_a_guard_on_data_is_proved_after_each_replay(on):
    only_positive = Candidate("def serves(self, x):\n    return (x > 0).all()\n\ndef forward(self, x):\n    return x\n")
    plain = nn.Sequential(nn.ReLU()).eval()
    fast = on.package([(samples.target("relu", plain, ["0"], [Call((on.randn(),))]), only_positive)])
    model = fast.apply(copy.deepcopy(plain))
    agree(model, plain, lambda: on.randn().abs())
    agree(model, plain, on.randn, calls=1)
    stats = fast.stats(model)
    assert (stats["whole_calls"]["replayed"], stats["served"], stats["fallen_back"]) == (1, 3, 1)


def test_a_llama_keeps_its_layers_candidate_under_the_graph_and_is_right_when_padded(on):
    plain, seen = models.llama().to(on.device), []
    full = torch.ones(2, 5, dtype=torch.long, device=on.device)
    padded = full.cumsum(1).gt(2).long()

    def tokens():
        return torch.randint(3, 64, (2, 5), device=on.device)

    def logits(model, mask):
        return lambda ids: model(ids, attention_mask=mask, use_cache=False).logits[:, 2:]

    with plain.model.layers[0].register_forward_pre_hook(lambda _, *call: seen.append(Call(*call)), with_kwargs=True):
        logits(plain, full)(tokens())
    source = "def forward(self, *args, **kwargs):\n    return type(self).forward(self, *args, **kwargs)\n"
    fast = on.package([(samples.target("layer", plain, ["model.layers.0", "model.layers.1"], seen), Candidate(source))])
    model = fast.apply(models.llama().to(on.device))
    for mask, replayed in ((full, 2), (padded, 3)):
        agree(logits(model, mask), logits(plain, mask), tokens, calls=4)
        assert (fast.stats(model)["whole_calls"].get("replayed"), fast.stats(model)["served"]) == (replayed, 8)


def test_a_cache_in_a_replayed_result_is_the_callers_own(on):
    fast, plain = on.package(), models.llama().to(on.device)
    model, prompts = fast.apply(copy.deepcopy(plain)), torch.randint(3, 64, (4, 1, 5), device=on.device)

    def continued(model):
        results = [model(prompt) for prompt in prompts]
        caches = [{key: value for key, value in result.items() if key != "logits"} for result in results]
        return [model(prompts[0, :, :1], **cache).logits for cache in caches]

    torch.testing.assert_close(continued(model), continued(plain), rtol=1e-4, atol=1e-4)
    assert fast.stats(model)["whole_calls"]["replayed"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    "finish", [Finish("targets", graph=True), Finish("model", graph=True), Finish("model", "reduce-overhead")]
)
def test_compiled_code_under_a_graph_is_right_and_counted(tmp_path, finish):
    fast = samples.imported(tmp_path, [(samples.block_target("cuda"), samples.BLOCK)], finish)
    model = fast.apply(models.stack().cuda())
    with torch.no_grad():
        agree(model, models.stack().cuda(), lambda: torch.randn(2, 5, 16, device="cuda"), calls=5)
    assert fast.stats(model)["served"] == 10
    assert fast.stats(model)["whole_calls"].get("replayed", 0) == 3 * finish.graph


def test_a_model_whose_host_makes_numbers_and_indices_replays(on):
    class Hosted(nn.Module):
        def forward(self, x):
            return torch.tensor(2.0, device=x.device) * x[..., [-1]] + torch.arange(16).to(x.device)

    fast = on.package()
    agree(model := fast.apply(Hosted().eval()), Hosted(), on.randn, calls=4)
    assert fast.stats(model)["whole_calls"]["replayed"] == 2


@pytest.mark.parametrize("family", ["bert", "mistral"])
def test_no_mask_is_made_for_texts_without_padding_and_a_padded_one_is_still_right(on, family):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, vocab_size=16, num_hidden_layers=1)
    plain = transformers.AutoModel.from_config(config).eval().to(on.device)
    fast = on.package()
    model, tokens = fast.apply(copy.deepcopy(plain)), torch.randint(16, (2, 6), device=on.device)
    whole, padded = torch.ones_like(tokens), torch.ones_like(tokens).triu()

    def check(*masks):
        for mask in masks:
            torch.testing.assert_close(model(tokens, mask)[0], plain(tokens, mask)[0], rtol=1e-4, atol=1e-4)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attend:
        check(None, None, None, whole, whole, whole)
        assert all(call.kwargs["attn_mask"] is None for call in attend.call_args_list)
        check(padded, whole)
    assert fast.stats(model)["whole_calls"]["replayed"] == 3
    fast.remove(model)
    fast.apply(model)
    check(padded, padded, whole, padded.flip(0))
    assert fast.stats(model)["whole_calls"]["replayed"] == 2


def test_padded_texts_get_a_graph_of_their_own_after_one_without_padding(on):
    fast, plain = on.package(), models.llama().to(on.device)
    model, tokens = fast.apply(copy.deepcopy(plain)), torch.randint(3, 64, (2, 5), device=on.device)
    whole, padded = torch.ones_like(tokens), torch.ones_like(tokens).tril(3)
    for mask in (whole, whole, padded, padded, padded, whole, padded.flip(0), whole.tril(2)):
        found, expected = (each(tokens, mask, use_cache=False).logits for each in (model, plain))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert fast.stats(model)["whole_calls"]["replayed"] == 3


def test_a_target_that_makes_its_own_mask_keeps_its_candidate_under_the_graph(on):
    plain, seen = models.llama().to(on.device), []
    tokens = torch.randint(3, 64, (2, 5), device=on.device)
    with plain.model.register_forward_pre_hook(lambda _, *call: seen.append(Call(*call)), with_kwargs=True):
        plain(tokens, use_cache=False)
    source = "def forward(self, *args, **kwargs):\n    return type(self).forward(self, *args, **kwargs)\n"
    fast = on.package([(samples.target("stack", plain, ["model"], seen), Candidate(source))])
    model = fast.apply(copy.deepcopy(plain))
    agree(lambda x: model(x, use_cache=False).logits, lambda x: plain(x, use_cache=False).logits, tokens.clone, calls=4)
    stats = fast.stats(model)
    assert (stats["whole_calls"]["replayed"], stats["served"], stats["fallen_back"]) == (2, 4, 0)


def test_torchs_attention_takes_its_fused_path_under_the_graph_too(on):
    plain = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)).eval().to(on.device)
    model = on.package().apply(copy.deepcopy(plain))
    with mock.patch("torch.nn.functional.multi_head_attention_forward", wraps=F.multi_head_attention_forward) as slow:
        agree(model, plain, on.randn)
    assert not slow.called


class Timed(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.scale = step, torch.tensor(2.0)

    def forward(self, x, time):
        return self.step(x, time) * self.scale


@pytest.fixture
def away(on):
    """For what tells the host from the device."""
    fast = on.package()
    if on.device == "cuda":
        yield fast, "cuda"
    else:
        sys.modules[f"{fast.__name__}._graph"].Capture = RecordedElsewhere
        with other_device() as device:
            yield fast, device


@pytest.mark.parametrize(
    ("step", "replayed"),
    [
        (lambda x, time: x * time[None].to(x.device) + time.expand(len(x)).type_as(x) + time.dim(), 3),
        (lambda x, time: x * time, None),
        (lambda x, time: x * time.to(x.device) + int(time), None),
        (lambda x, time: x * time.to(x.device) + (time + 1).to(x.device), None),
        (lambda x, time: x * time.to(x.device) + torch.rand(()), None),
    ],
    ids=["copied", "by value", "read", "computed with", "random"],
)
def test_a_timestep_on_the_host_replays_if_it_is_only_copied(away, step, replayed):
    fast, device = away
    x = torch.randn(3).to(device)

    def steps(model):
        torch.manual_seed(0)
        return [model(x, time).cpu() for time in torch.arange(5)]

    torch.testing.assert_close(steps(model := fast.apply(Timed(step).eval())), steps(Timed(step)))
    assert fast.stats(model)["whole_calls"].get("replayed") == replayed


def test_a_number_written_at_a_tensor_of_places_replays(away):
    def step(x, places):
        (x := x.clone())[torch.arange(2, device=x.device), places] = 1.5
        return x

    (fast, device), plain = away, Timed(step)
    model, x = fast.apply(Timed(step).eval()), torch.randn(2, 4)
    for places in torch.randint(4, (4, 2)):
        assert torch.equal(model(x.to(device), places.to(device)).cpu(), plain(x, places))
    assert fast.stats(model)["whole_calls"]["replayed"] == 2


def test_a_write_to_a_number_that_the_model_holds_on_the_host_shows_in_the_next_call(away):
    fast, device = away
    model, x = fast.apply(Timed(torch.add).eval()), torch.ones(3).to(device)
    for scale in (2, 3):
        model.scale.fill_(scale)
        assert [model(x, x).cpu().tolist() for _ in range(4)] == [[2 * scale] * 3] * 4
    assert fast.stats(model)["whole_calls"]["replayed"] == 3


def test_packages_take_turns_to_capture(on):
    first, second = (sys.modules[f"{on.package().__name__}._graph"] for _ in range(2))
    assert first is not second
    assert first._capturing is second._capturing


def test_each_part_of_a_model_without_a_forward_gets_graphs(on):
    fast = on.package()
    plain = nn.ModuleDict({"encoder": nn.Linear(16, 16), "others": nn.ModuleList([nn.Tanh()])}).to(on.device).eval()
    model = fast.apply(fast.apply(copy.deepcopy(plain)))
    agree(lambda x: model.others[0](model.encoder(x)), lambda x: plain.others[0](plain.encoder(x)), on.randn)
    assert fast.stats(model)["whole_calls"] == {"not captured yet": 2, "captured": 2, "replayed": 2}


class Reading(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.head = inner, nn.Linear(16, 16)

    def forward(self, x, reads=True):
        return self.head(self.inner(x)) * (x.sum().item() if reads else 1)


def test_the_parts_of_a_call_that_cannot_be_captured_replay_with_their_kernels(on):
    fast, _, stack = twins(on)
    plain = Reading(Reading(stack)).to(on.device).eval()
    model = fast.apply(copy.deepcopy(plain))
    agree(model, plain, on.randn, calls=8)
    assert (fast.stats(model)["whole_calls"]["replayed"], fast.stats(model)["served"]) == (2, 16)
    for each in (model, plain):
        each.inner.inner.blocks[0].register_forward_hook(lambda *call: -call[2])
    agree(model, plain, on.randn, calls=1)
    fast.remove(model)
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_call_that_can_be_captured_is_one_graph_though_another_could_not(on):
    fast, plain = on.package(), Reading(models.stack()).to(on.device).eval()
    agree(model := fast.apply(copy.deepcopy(plain)), plain, on.randn, calls=5)
    agree(lambda x: model(x, False), lambda x: plain(x, False), on.randn, calls=2)
    before = Counter(fast.stats(model)["whole_calls"])
    agree(lambda x: model(x, False), lambda x: plain(x, False), on.randn, calls=2)
    assert Counter(fast.stats(model)["whole_calls"]) - before == {"replayed": 2}


def test_after_a_merged_layer_is_replaced_the_kernels_replay_again(on):
    fast, model, plain = twins(on)
    agree(model, plain, on.randn)
    model.blocks[0].up = copy.deepcopy(plain.blocks[0].up)
    agree(model, plain, on.randn, calls=4)
    assert (fast.stats(model)["whole_calls"]["replayed"], fast.stats(model)["reasons"]) == (2, {})
