import copy
from types import SimpleNamespace
from unittest.mock import Mock

import export_samples as samples
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from kernelgrove.search.playbook.library import with_kernels

MOVING = with_kernels("""\
from .kernels.packed import pack
from .kernels.taps_first import taps_first


def prepare(self):
    taps_first(*(weight for weight in self.parameters() if weight.ndim == 4))
    pack(*(weight for weight in self.parameters() if weight.ndim == 1))


def forward(self, x):
    assert not any(weight.is_contiguous() for weight in self.parameters() if weight.ndim == 4)
    return type(self).forward(self, x)
""")
X = torch.randn(1, 4, 6, 6)


def twins(plain, folder):
    target = samples.target("network", plain.eval(), [""], samples.calls_of(tuple(X.shape)))
    fast = samples.imported(folder, [(target, MOVING)])
    return plain, fast.apply(copy.deepcopy(plain)), fast


def network(layout=torch.contiguous_format):
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 8, 3, groups=2)).to(memory_format=layout)


def assert_same_files(save, models, folder):
    contents = []
    for name, model in zip("ab", models, strict=True):
        (folder / name).mkdir()
        save(model, folder / name / "saved")
        contents.append({file.name: file.read_bytes() for file in (folder / name).rglob("*") if file.is_file()})
    assert contents[0] and contents[0] == contents[1]


def torch_save(model, file):
    torch.save(model.state_dict(), file)


@pytest.mark.parametrize(
    "save",
    [
        torch_save,
        save_model,
        lambda model, file: save_file(model.state_dict(), file),
        lambda model, file: save_file(model[1].state_dict(), file),
        lambda model, file: save_file(copy.deepcopy(model).state_dict(), file),
        lambda model, file: torch.save(copy.deepcopy(model.state_dict()), file),
        lambda model, file: save_file({k: v.detach().cpu().half() for k, v in model.state_dict().items()}, file),
        torch.inference_mode()(torch_save),
    ],
)
def test_a_patched_model_saves_the_same_bytes(save, tmp_path):
    plain, patched, _ = twins(network(), tmp_path)
    assert not patched[0].weight.is_contiguous()
    assert_same_files(save, (plain, patched), tmp_path)


def test_tied_and_channels_last_filters_save_as_they_did(tmp_path):
    shared = nn.Conv2d(4, 4, 3, bias=False).to(memory_format=torch.channels_last)
    assert_same_files(torch_save, twins(nn.Sequential(shared, shared, nn.Conv2d(4, 4, 2)), tmp_path)[:2], tmp_path)


def test_save_pretrained_writes_the_same_files(tmp_path):
    from transformers import ConvNextConfig, ConvNextModel

    config = ConvNextConfig(num_channels=4, patch_size=2, num_stages=1, hidden_sizes=[8], depths=[1])
    plain, patched, _ = twins(ConvNextModel(config), tmp_path)
    assert not patched.embeddings.patch_embeddings.weight.is_contiguous()
    assert_same_files(lambda model, folder: model.save_pretrained(folder), (plain, patched), tmp_path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "update",
    [
        lambda entry: entry.mul_(2),
        lambda entry: entry.data.add_(1),
        lambda entry: entry.view(8, -1)[2].zero_(),
        lambda entry: entry.__setitem__(0, 1),
        lambda entry: torch.mul(entry, 3, out=entry),
        lambda entry: torch._foreach_lerp_([entry], [torch.ones_like(entry)], 0.5),
    ],
)
def test_a_state_dict_that_is_kept_follows_the_weights_and_writes_to_them(update, mode, tmp_path):
    plain, patched, fast = twins(network(), tmp_path)
    other, states = network().state_dict(), []
    for model in (plain, patched):
        with mode():
            states.append(model.state_dict())
            model.load_state_dict(other)
            update(states[-1]["0.weight"])
            model[1].weight.data.neg_()
    with torch.no_grad():
        torch.testing.assert_close(patched(X), plain(X))
    torch.testing.assert_close(dict(states[1]), dict(states[0]), rtol=0, atol=0, check_stride=True)
    assert fast.stats(patched)["served"] == 1


def test_another_model_that_is_assigned_the_state_dict_runs_trains_and_copies(tmp_path):
    plain, patched, _ = twins(network(), tmp_path)
    (other := network()).load_state_dict(patched.state_dict(), assign=True)
    for model in (plain, other):
        model(X).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        torch.testing.assert_close([other(X), patched(X)], [plain(X)] * 2)
    assert {type(weight) for weight in copy.deepcopy(other).parameters()} == {nn.Parameter}
    assert type(type(other[0].weight)(torch.ones(1), requires_grad=False)) is nn.Parameter


def test_a_state_dict_outlives_the_move_of_merged_weights_into_shared_memory(tmp_path):
    plain, patched, _ = twins(network(), tmp_path)
    for model in (patched, copy.deepcopy(patched)):
        state = model.state_dict()
        model.share_memory()
        _reused = [torch.full((16,), 7.0) for _ in range(200)]
        torch.testing.assert_close(dict(state), dict(plain.state_dict()), rtol=0, atol=0)


def test_a_fused_optimizer_from_before_apply_goes_on_as_it_would_have(tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model.train()(X).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain, patched, fast = twins(network(), tmp_path)
    fast.remove(patched)
    pairs = [(model, torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)) for model in (plain, patched)]
    for _ in range(2):
        for model, optimizer in pairs:
            step(model, optimizer)
        with torch.no_grad():
            torch.testing.assert_close(fast.apply(patched.eval())(X), plain(X))
    assert fast.stats(patched)["served"] == 2


def flat_buffer(model):
    flat = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(flat, model.parameters())
    return [flat]


@torch.no_grad()
@pytest.mark.parametrize("alias", [flat_buffer, lambda model: list(model.state_dict().values())])
def test_weights_stay_in_memory_that_another_tensor_shares_until_that_is_gone(alias, tmp_path):
    plain, _, fast = twins(network(), tmp_path)
    model = copy.deepcopy(plain)
    aliases = alias(model) + alias(plain)
    with pytest.warns(RuntimeWarning, match="0.weight shares its memory"):
        fast.apply(model)(X)
    torch._foreach_mul_(aliases, 2)
    torch.testing.assert_close(model(X), plain(X))
    aliases.clear()
    torch.testing.assert_close(model(X), plain(X))
    assert fast.stats(model)["served"] == 1


@torch.no_grad()
@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.filterwarnings("ignore:fast_")
def test_two_weights_over_the_same_memory_stay_tied(start, tmp_path):
    plain, patched, _ = twins(nn.Sequential(nn.Conv2d(4, 8, 3), nn.Conv2d(8, 4, 3)), tmp_path)
    for model in (plain, patched):
        model[1].bias.data = model[0].bias.data[start : start + 4]
        model(X)
        model[0].bias.add_(1)
    torch.testing.assert_close(patched(X), plain(X))


def test_weights_that_processes_share_stay_shared(tmp_path):
    plain, _, fast = twins(network(), tmp_path)
    assert all(weight.is_shared() for weight in fast.apply(plain.share_memory()).parameters())


@torch.no_grad()
@pytest.mark.parametrize(
    "event",
    [
        lambda fast, model: fast.remove(model),
        lambda fast, model: (fast.remove(model), fast.apply(model)),
        lambda fast, model: (model.train()(X), model.eval()(X)),
        lambda fast, model: model.share_memory(),
        lambda fast, model: (model.share_memory(), fast.remove(model)),
        lambda fast, model: (setattr(model[0], "bias", nn.Parameter(model[0].bias.clone())), model(X)),
    ],
)
@pytest.mark.filterwarnings("ignore:fast_")
def test_a_kept_state_dict_still_follows_after_what_would_move_the_weights(event, tmp_path):
    plain, patched, fast = twins(network(), tmp_path)
    states = [dict(model.state_dict()) for model in (plain, patched)]
    event(SimpleNamespace(remove=id, apply=id), plain)
    event(fast, patched)
    for model, state in zip((plain, patched), states, strict=True):
        torch._foreach_add_(list(model.parameters()), 1)
        torch._foreach_mul_(list(state.values()), 0.5)
    torch.testing.assert_close(states[1], states[0], rtol=0, atol=0)
    torch.testing.assert_close(patched(X), plain(X))
    assert patched[1].bias.is_shared() == plain[1].bias.is_shared()


@torch.no_grad()
@pytest.mark.parametrize("name", ["0.bias", "0.weight"])
@pytest.mark.filterwarnings("ignore:fast_.*slower", "ignore:fast_.*original code")
def test_an_alias_from_after_apply_follows_its_weight_when_another_is_replaced(name, tmp_path):
    plain, patched, fast = twins(network(), tmp_path)
    aliases = [model.get_parameter(name).detach() for model in (plain, patched)]
    for model in (plain, patched):
        model[1].bias = nn.Parameter(model[1].bias + 1)
        model(X)
    torch._foreach_mul_(aliases, 2)
    torch.testing.assert_close(patched(X), plain(X))
    aliases.clear()
    served = fast.stats(patched)["served"]
    torch.testing.assert_close(patched(X), plain(X))
    assert fast.stats(patched)["served"] == served + 1
    assert patched[1].bias.data_ptr() == patched[0].bias.data_ptr() + patched[0].bias.nbytes
    assert_same_files(torch_save, (plain, patched), tmp_path)


@torch.no_grad()
def test_remove_leaves_a_merged_weight_with_its_alias_and_warns_of_one_that_must_move(tmp_path):
    _, patched, fast = twins(network(), tmp_path)
    bias, _filters = patched[0].bias.data, patched[1].weight.data
    with pytest.warns(RuntimeWarning, match="1.weight got its old strides"):
        fast.remove(patched)
    bias.zero_()
    assert not patched[0].bias.any()
    assert patched[1].weight.is_contiguous()


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:fast_")
def test_calls_do_not_search_the_module_while_a_weight_is_shared(tmp_path, monkeypatch):
    plain, _, fast = twins(network(), tmp_path)
    _state = plain.state_dict()
    fast.apply(plain)(X)
    monkeypatch.setattr(nn.Module, "named_buffers", searched := Mock(return_value=[]))
    plain(X)
    searched.assert_not_called()
