"""What users do to a patched model. Each scenario does it to an unpatched twin too, and compares the two."""

import copy
import importlib
import io
import os
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import export_models as models
import torch
from safetensors.torch import save_model
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

ANY_MODEL, TRANSFORMERS = [], []


def scenario(group):
    return lambda function: group.append(function.__name__) or function


def play(name, package, kind):
    assert sys.modules["kernelgrove"] is None
    with mock.patch.object(sys, "path", [str(Path(package).parent), *sys.path]):
        fast = importlib.import_module(Path(package).name)
    with warnings.catch_warnings(action="ignore"):
        globals()[name](Twins(fast, kind))


class Twins:
    def __init__(self, fast, kind):
        self.fast, self.is_llama = fast, kind == "llama"
        self.build = getattr(models, kind)
        self.patched, self.plain = fast.apply(self.build()), self.build()
        self.layer = "model.layers.0" if self.is_llama else "blocks.0"
        self.linear = f"{self.layer}.mlp.up_proj" if self.is_llama else f"{self.layer}.up"

    def __iter__(self):
        return iter((self.patched, self.plain))

    def inputs(self, batch=2, length=5):
        return torch.randn(batch, length, 32 if self.is_llama else 16)

    def output(self, model, x, **options):
        if not self.is_llama:
            return model(x)
        positions = torch.arange(x.shape[1]).repeat(len(x), 1)  # A row for each sequence, as `generate` gives.
        return model(inputs_embeds=x, position_ids=positions, **options).logits

    def counting(self, work):
        before = self.fast.stats(self.patched)
        work()
        after = self.fast.stats(self.patched)
        reasons = [reason for reason, calls in after["reasons"].items() if calls > before["reasons"].get(reason, 0)]
        return after["served"] - before["served"], reasons

    def agree(self, x=None, because=None, **options):
        """Kernels must serve every patched call, or some call must fall back with this in its reason."""
        x = self.inputs() if x is None else x

        @torch.no_grad()
        def compare():
            close(*(self.output(model, x, **options) for model in self))

        served, reasons = self.counting(compare)
        if because is None:
            assert served and not reasons, reasons
        else:
            assert any(because in reason for reason in reasons), reasons

    def generate_alike(self, prompt, **options):
        def compare():
            texts = [(torch.manual_seed(1), model.generate(prompt, max_new_tokens=5, **options))[1] for model in self]
            assert torch.equal(*texts)

        return self.counting(compare)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def storages(model):
    return len({weight.untyped_storage().data_ptr() for weight in model.parameters()})


@scenario(ANY_MODEL)
def free_sizes_are_served(twins):
    for batch, length in ((2, 5), (1, 13), (5, 3), (7, 33)):
        twins.agree(twins.inputs(batch, length))


@scenario(ANY_MODEL)
def a_mode_sees_every_operator_and_a_default_device_is_none(twins):
    class Halving(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result / 2 if function is torch.nn.functional.linear else result

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return operator(*args, **kwargs or {})

    with Halving():
        twins.agree(because="Halving")
    with Watching():
        twins.agree(because="Watching")
    with torch.device("cpu"):
        twins.agree()


@scenario(ANY_MODEL)
def another_dtype_falls_back_and_the_way_back_is_served(twins):
    for model in twins:
        model.to(torch.float64)
    twins.agree(twins.inputs().double(), because="float64")
    for model in twins:
        model.to(torch.float32)
    twins.agree()
    assert storages(twins.patched) < storages(twins.plain), "the weights were not merged again"


@scenario(ANY_MODEL)
def another_device_falls_back(twins):
    layer = twins.patched.get_submodule(twins.layer)
    seen = []
    hook = layer.register_forward_pre_hook(lambda _, *call: seen.append(call), with_kwargs=True)
    twins.agree()
    hook.remove()
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), seen[0])
    kwargs = {name: None if "Cache" in type(value).__name__ else value for name, value in kwargs.items()}
    with torch.no_grad():
        served, reasons = twins.counting(lambda: layer.to("meta")(*args, **kwargs))
    assert not served and "on meta" in reasons[0], reasons


@scenario(ANY_MODEL)
def an_input_that_is_not_contiguous_falls_back(twins):
    twins.agree(twins.inputs(5, 2).transpose(0, 1), because="not contiguous")
    twins.agree(twins.inputs(2, 10)[:, ::2], because="not contiguous")


@scenario(ANY_MODEL)
def loaded_weights_are_used(twins):
    for seed, assign in enumerate((False, True), 1):
        for model in twins:
            model.load_state_dict(twins.build(seed).state_dict(), assign=assign)
        twins.agree()


@scenario(ANY_MODEL)
def weights_updated_in_place_are_used(twins):
    updates = (
        torch.no_grad()(lambda weight: weight.mul_(2)),
        lambda weight: weight.data.add_(0.1),
        lambda weight: setattr(weight, "data", weight.data.flip(0)),
    )
    for update in updates:
        for model in twins:
            update(model.get_submodule(twins.linear).weight)
        twins.agree()


@scenario(ANY_MODEL)
def a_state_dict_saves_as_before_and_is_still_the_live_weights(twins):
    for duplicate in (lambda model: model, copy.deepcopy):
        twins.patched = duplicate(twins.patched)
        twins.agree()
        with tempfile.TemporaryDirectory() as folder:
            for name, model in zip("ab", twins, strict=True):
                save_model(model, f"{folder}/{name}")
                model.state_dict()[f"{twins.linear}.weight"].mul_(2)
            assert Path(folder, "a").read_bytes() == Path(folder, "b").read_bytes()
        twins.agree()


@scenario(ANY_MODEL)
def a_replaced_submodule_is_used(twins):
    old = twins.plain.get_submodule(twins.linear)
    for bias, because in ((False, None), (True, "bias")):
        new = nn.Linear(old.in_features, old.out_features, bias=bias).eval()
        for model in twins:
            model.set_submodule(twins.linear, copy.deepcopy(new))
        twins.agree(because=because)


@scenario(ANY_MODEL)
def a_changed_attribute_falls_back(twins):
    norm, name = ("input_layernorm", "variance_epsilon") if twins.is_llama else ("norm", "eps")
    for model in twins:
        setattr(model.get_submodule(f"{twins.layer}.{norm}"), name, 0.5)
    twins.agree(because=name)


@scenario(ANY_MODEL)
def training_gives_the_same_gradients_and_its_result_is_served(twins):
    x = twins.inputs()

    def train():
        for model in twins:
            torch.manual_seed(0)
            twins.output(model.train(), x).square().mean().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

    served, reasons = twins.counting(train)
    assert not served and "model.eval()" in reasons[0], reasons
    close(*([weight.grad for weight in model.parameters()] for model in twins))
    for model in twins:
        model.eval()
    twins.agree()


@scenario(ANY_MODEL)
def a_gradient_in_eval_mode_is_right_and_the_reason_says_what_to_do(twins):
    gradients = []
    for model in twins:
        x = torch.ones_like(twins.inputs()).cumsum(-1).requires_grad_()
        twins.output(model.requires_grad_(False), x).square().sum().backward()
        gradients.append(x.grad)
    close(*gradients)
    assert all("torch.no_grad()" in reason for reason in twins.fast.stats(twins.patched)["reasons"])
    assert twins.counting(lambda: twins.output(twins.patched, twins.inputs()))[0], "nothing needs a gradient here"


@scenario(ANY_MODEL)
def merging_under_inference_mode_leaves_the_weights_trainable(twins):
    twins.patched = copy.deepcopy(twins.patched)
    with torch.inference_mode():
        twins.agree()
    twins.output(twins.patched, twins.inputs()).sum().backward()
    assert twins.patched.get_submodule(twins.linear).weight.grad.any()


@scenario(ANY_MODEL)
def autocast_falls_back(twins):
    with torch.autocast("cpu", torch.bfloat16):
        twins.agree(because="autocast")


@scenario(ANY_MODEL)
def hooks_run(twins):
    twins.agree()
    hooks = [model.get_submodule(twins.linear).register_forward_hook(lambda *call: 2 * call[2]) for model in twins]
    twins.agree(because="hook")
    for hook in hooks:
        hook.remove()
    for model in twins:
        model.get_submodule(twins.layer).register_forward_hook(lambda *call: -call[2])
    twins.agree()
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: -out if type(m) is nn.Linear else out):
        twins.agree(because="hook")


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        torch.manual_seed(3)
        self.base = base
        self.change = nn.Parameter(torch.randn(base.out_features, 2) @ torch.randn(2, base.in_features))

    def forward(self, x):
        return self.base(x) + x @ self.change.T


@scenario(ANY_MODEL)
def a_lora_adapter_is_used(twins):
    for model in twins:
        model.set_submodule(twins.linear, LowRank(model.get_submodule(twins.linear)).eval())
    twins.agree(because="class")


@scenario(ANY_MODEL)
def an_adapter_on_the_instance_or_as_a_parametrization_is_used(twins):
    for model in twins:
        linear = model.get_submodule(twins.linear)
        linear.forward = lambda x, linear=linear: 2 * nn.Linear.forward(linear, x)
    twins.agree(because="forward was replaced")
    for model in twins:
        del model.get_submodule(twins.linear).forward
        parametrize.register_parametrization(model.get_submodule(twins.linear), "weight", nn.Tanh())
    twins.agree(because="class")


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@scenario(ANY_MODEL)
def a_copy_computes_with_its_own_weights(twins):
    twins.agree()
    for duplicate in (copy.deepcopy, pickled):
        first, twins.patched = twins.patched, duplicate(twins.patched)
        for weight in first.parameters():
            weight.data.zero_()
        twins.agree()


@scenario(ANY_MODEL)
def two_threads_get_their_own_results(twins):
    twins.patched = copy.deepcopy(twins.patched)  # Both threads then meet a model whose weights are yet to be merged.
    inputs = [twins.inputs(2, 3 + at % 5) for at in range(40)]
    with ThreadPoolExecutor(2) as pool:
        found = [list(pool.map(torch.no_grad()(lambda x, m=model: twins.output(m, x)), inputs)) for model in twins]
    close(*found)
    stats = twins.fast.stats(twins.patched)
    assert (stats["served"], stats["fallen_back"]) == (len(inputs) * stats["patched"], 0), stats


@scenario(ANY_MODEL)
def changed_source_falls_back(twins):
    twins.agree()
    layer = twins.plain.get_submodule(twins.layer)
    inner = type(layer.mlp if twins.is_llama else layer.norm)
    with mock.patch.object(inner, "forward", lambda self, x: x.tanh()):
        twins.agree(because="source")
    with mock.patch.object(sys.modules[inner.__module__], "rotate_half" if twins.is_llama else "gated") as function:
        function.side_effect = lambda x, *_: x
        twins.agree(because="source")
    twins.agree()


@scenario(ANY_MODEL)
def the_patched_model_compiles_as_one_graph(twins):
    torch.compiler.reset()
    compiled, x = torch.compile(twins.patched, fullgraph=True, backend="aot_eager"), twins.inputs()
    norm, name = ("input_layernorm", "variance_epsilon") if twins.is_llama else ("norm", "eps")
    compare = torch.no_grad()(lambda: close(twins.output(compiled, x), twins.output(twins.plain, x)))
    served, reasons = twins.counting(compare)
    assert served or all("attention_mask" in reason for reason in reasons), reasons
    for model in twins:
        setattr(model.get_submodule(f"{twins.layer}.{norm}"), name, 0.5)
    assert any(name in reason for reason in twins.counting(compare)[1])


@scenario(ANY_MODEL)
def remove_restores_the_model_exactly(twins):
    twins.agree()
    assert storages(twins.patched) < storages(twins.plain)
    weights = list(twins.patched.parameters())
    twins.fast.remove(twins.patched)
    assert all(now is before for now, before in zip(twins.patched.parameters(), weights, strict=True))
    for ours, theirs in zip(*(model.modules() for model in twins), strict=True):
        assert vars(ours).keys() == vars(theirs).keys()
        assert ours._state_dict_hooks == theirs._state_dict_hooks
    for ours, theirs in zip(*(model.parameters() for model in twins), strict=True):
        assert torch.equal(ours, theirs) and ours.stride() == theirs.stride()
        assert ours.untyped_storage().nbytes() == theirs.untyped_storage().nbytes()
    x = twins.inputs()
    assert torch.equal(*(twins.output(model, x) for model in twins))


@scenario(ANY_MODEL)
def applying_twice_is_harmless_and_other_models_are_untouched(twins):
    twins.agree()
    before = twins.fast.stats(twins.patched)
    assert twins.fast.stats(twins.fast.apply(twins.patched)) == before
    twins.agree()
    twins.fast.remove(twins.patched)
    assert not any("forward" in vars(module) for model in twins for module in model.modules())


@scenario(ANY_MODEL)
def a_model_that_always_falls_back_says_so_once(twins):
    with warnings.catch_warnings(record=True, action="always") as said:
        twins.agree()
        assert not said
        for _ in range(4):
            twins.output(twins.patched, twins.inputs())
    assert len(said) == 1 and "torch.no_grad()" in str(said[0].message), said


@scenario(ANY_MODEL)
def one_variable_switches_it_off(twins):
    with mock.patch.dict(os.environ, KERNELGROVE_DISABLE="1"):
        assert twins.fast.stats(twins.fast.apply(twins.plain))["patched"] == 0


@scenario(TRANSFORMERS)
def other_masks_fall_back(twins):
    twins.agree(attention_mask=torch.ones(2, 5, dtype=torch.long))
    twins.agree(attention_mask=torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]), because="attention_mask")
    twins.agree(attention_mask=torch.ones(2, 1, 5, 5, dtype=torch.bool), because="attention_mask")


@scenario(TRANSFORMERS)
def attentions_are_given_when_asked_for(twins):
    x = twins.inputs()
    for model in twins:
        model.set_attn_implementation("eager")
    twins.agree(x, because="")
    with torch.no_grad():
        found = [model(inputs_embeds=x, output_attentions=True).attentions for model in twins]
    assert len(found[0]) == 2
    close(*found)


@scenario(TRANSFORMERS)
def hidden_states_are_collected_around_the_kernels(twins):
    x = twins.inputs()
    with torch.no_grad():
        found = [model(inputs_embeds=x, output_hidden_states=True).hidden_states for model in twins]
    assert len(found[0]) == 3
    close(*found)
    twins.agree(x)
    for attention in (model.get_submodule(f"{twins.layer}.self_attn") for model in twins):
        attention._forward_hooks.clear()  # As many hooks as before, but this one is the user's.
        attention.register_forward_hook(lambda _, args, result: (-result[0], result[1]))
    twins.agree(x, because="hook")


@scenario(TRANSFORMERS)
def settings_that_the_layers_never_read_do_not_matter(twins):
    twins.patched.config.update({"_name_or_path": "elsewhere", "use_cache": True, "dtype": torch.float32, "note": 1})
    twins.patched.generation_config.temperature = 0.5
    twins.agree()


@scenario(TRANSFORMERS)
def generate_uses_the_kernels(twins):
    prompt = torch.randint(3, 64, (1, 6))
    longer = torch.randint(3, 64, (2, 17))
    for tokens, options in ((prompt, {}), (longer, {}), (prompt, {"do_sample": True}), (prompt, {"num_beams": 3})):
        served, reasons = twins.generate_alike(tokens, min_new_tokens=5, **options)
        assert served >= 2 * 5 and not reasons, (options, reasons)


@scenario(TRANSFORMERS)
def generate_is_right_for_a_left_padded_batch(twins):
    prompt = torch.tensor([[0, 0, 5, 9, 7], [3, 8, 4, 6, 9]])
    assert any(twins.generate_alike(prompt, attention_mask=(prompt != 0).long()))


@scenario(TRANSFORMERS)
def save_pretrained_writes_the_same_files(twins):
    twins.agree()
    saved = []
    for model in twins:
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            saved.append({file.name: file.read_bytes() for file in Path(folder).iterdir()})
    assert "model.safetensors" in saved[0] and saved[0] == saved[1]
