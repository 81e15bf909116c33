"""`generate` under the graph finish, with the playbook's own candidates for the layers."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import export_models as models
import export_samples as samples
import pytest
import torch
import transformers

from kernelgrove.core.candidate import Candidate
from kernelgrove.core.recording import Call, Recording, clone
from kernelgrove.search.playbook.rewrite import rewrite

pytestmark = pytest.mark.filterwarnings("ignore:fast_")

LAYERS = ["model.layers.0", "model.layers.1"]
SIZES = {
    "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8,
    "vocab_size": 64, "num_hidden_layers": 2, "pad_token_id": 0, "initializer_range": 0.3,
}  # fmt: skip


def prompts(on, batch=2, length=5):
    return torch.randint(3, 64, (batch, length), device=on.device)


def step_winner(on, model, recipe=None):
    """The layers' decoding step, recorded with a growing cache as a trace would record it."""
    calls, layer = [], model.model.layers[0]
    with layer.register_forward_pre_hook(lambda _, *call: calls.append(clone(Call(*call))), with_kwargs=True):
        model.generate(prompts(on), max_new_tokens=4, min_new_tokens=4)
    target = samples.target("step", model, LAYERS, calls[1:])
    recipe = recipe if on.device == "cuda" else ["merged_projections"]  # The interpreter is slow.
    recording = Recording(layer, tuple(calls[1:]), (), tuple(target.guards["indices"]))
    return target, rewrite(recording, "triton", recipe).candidate


def twins(on, plain=None, winners=None):
    plain = (plain or models.llama()).to(on.device).requires_grad_(False)
    fast = on.package([step_winner(on, plain)] if winners is None else winners)
    sys.modules[f"{fast.__name__}._decoding"].SMALLEST_CAPACITY = 16
    sys.modules[f"{fast.__name__}._choosing"].LONG_ROW = 0
    return fast, fast.apply(copy.deepcopy(plain)), plain


def generated(model, prompt, tokens=6, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens} | options
    return model.generate(prompt, return_dict_in_generate=True, output_logits=True, **options)


def agree(model, plain, prompt, **options):
    found, expected = generated(model, prompt, **options), generated(plain, prompt, **options)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-3, atol=1e-3)
    return found, expected


def cache_of(result):
    return next(value for value in result.values() if isinstance(value, transformers.Cache))


def states(result):
    return [(layer.keys, layer.values, layer.get_seq_length()) for layer in cache_of(result).layers]


def replays(fast, model):
    return fast.stats(model)["whole_calls"].get("replayed", 0)


def test_the_prompt_and_every_step_replay_over_a_candidate_that_knows_only_a_growing_cache(on):
    fast, model, plain = twins(on)
    for _ in range(3):
        before = fast.stats(model)
        agree(model, plain, prompts(on))
    assert replays(fast, model) - before["whole_calls"]["replayed"] == 6
    assert fast.stats(model)["served"] - before["served"] == 5 * len(LAYERS)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 8, "repetition_penalty": 1.3},
        {"num_beams": 2},
        {"min_new_tokens": 0, "eos_token_id": list(range(3, 12)), "tokens": 9},
        {"guidance_scale": 1.5},
        {"tokens": 30},
    ],
    ids=["sampling", "beams", "stopping", "a second cache", "beyond the capacity"],
)
def test_each_way_to_generate_gives_what_it_gave(on, options):
    fast, model, plain = twins(on)
    for length in (7, 4):
        agree(model, plain, prompts(on, length=length), **options)
    assert replays(fast, model) >= 3


def test_padding_reaches_a_candidate_that_was_verified_without_a_mask(on):
    fast, model, plain = twins(on)
    for padded in (2, 0, 3):
        mask = torch.ones(2, 5, dtype=torch.long, device=on.device)
        mask[0, :padded] = 0
        agree(model, plain, prompts(on), attention_mask=mask)
    before = fast.stats(model)["served"]
    agree(model, plain, prompts(on), attention_mask=mask.flip(0))
    assert fast.stats(model)["served"] - before == 5 * len(LAYERS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": 4}),
        ("gemma2", {"sliding_window": 7, "attn_implementation": "eager"}),
        ("gpt2", {}),
        ("bloom", {}),
    ],
)
def test_windows_soft_caps_and_other_positions_replay_and_leave_a_true_cache(on, family, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    fast, model, plain = twins(on, transformers.AutoModelForCausalLM.from_config(config).eval(), winners=[])
    for length in (9, 3):
        found, expected = agree(model, plain, prompts(on, length=length), tokens=10)
        torch.testing.assert_close(states(found), states(expected), rtol=1e-3, atol=1e-3)
    assert replays(fast, model) >= 12


def test_experts_keep_their_kernels_though_generate_chooses_other_code_for_its_steps(on):
    torch.manual_seed(0)
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, experts_implementation="grouped_mm")
    fast, model, plain = twins(on, transformers.AutoModelForCausalLM.from_config(config).eval())
    model.set_experts_implementation("batched_mm")  # On a GPU, Transformers 5.17 does so by itself.
    agree(model, plain, prompts(on))
    assert fast.stats(model)["served"] == 5 * len(LAYERS)


def test_the_steps_after_an_image_replay(on):
    torch.manual_seed(0)
    text = SIZES | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=2)
    fast, model, plain = twins(on, transformers.Qwen2VLForConditionalGeneration(config).eval(), winners=[])
    prompt = prompts(on, batch=1, length=8).index_fill(1, torch.arange(1, 5, device=on.device), 2)
    image = {"pixel_values": on.randn(16, 24), "image_grid_thw": prompt.new_tensor([[1, 4, 4]])}
    agree(model, plain, prompt, tokens=8, mm_token_type_ids=(prompt == 2).int(), **image)
    assert replays(fast, model) == 5


def test_a_step_that_reads_the_types_of_earlier_tokens_is_not_replayed(on):
    class Typed(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            return super().prepare_inputs_for_generation(input_ids, **kwargs) | {"token_type_ids": input_ids}

        def forward(self, token_type_ids=None, **kwargs):
            result = super().forward(**kwargs)
            result.logits = result.logits * token_type_ids.shape[1]
            return result

    fast, model, plain = twins(on, Typed(models.llama().config).eval(), winners=[])
    agree(model, plain, prompts(on))
    assert any("types of earlier tokens" in reason for reason in fast.stats(model)["whole_calls"])


def test_a_window_that_only_the_cache_heeds_still_hides_old_keys(on):
    (plain := models.llama()).config.sliding_window = 4
    _, model, plain = twins(on, plain, winners=[])
    agree(model, plain, prompts(on))


def test_a_returned_cache_survives_the_next_text_and_a_passed_one_is_never_replayed(on):
    fast, model, plain = twins(on)
    found, expected = agree(model, plain, prompts(on))
    agree(model, plain, prompts(on))
    torch.testing.assert_close(states(found), states(expected), rtol=1e-3, atol=1e-3)
    before = replays(fast, model)
    ours = generated(model, found.sequences, past_key_values=cache_of(found))
    assert torch.equal(ours.sequences, generated(plain, found.sequences, past_key_values=cache_of(expected)).sequences)
    assert replays(fast, model) == before


def test_a_model_that_changes_in_mid_text_goes_on_from_a_true_cache(on):
    fast, model, plain = twins(on)
    prompt = prompts(on)

    def logits(model):
        def meddle(tokens, scores):
            if tokens.shape[1] == 9:
                model.model.layers[1].mlp.register_forward_hook(lambda *call: -call[2])
            return scores

        return generated(model, prompt, tokens=8, logits_processor=[meddle]).logits

    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-3, atol=1e-3)
    assert replays(fast, model) == 2


def test_a_nan_from_an_earlier_text_does_not_reach_the_next(on):
    _, model, plain = twins(on)
    for each in (model, plain):
        each.model.embed_tokens.weight[1] = torch.nan
    generated(model, torch.ones_like(prompts(on, length=8)))
    agree(model, plain, prompts(on), suppress_tokens=[1])


READS_KEYS = """
def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(q, {}, v, **options)
"""


@pytest.mark.parametrize("keys", ["k.clone()", "k if k.shape[2] != 1 else None"])
def test_a_candidate_that_reads_the_keys_or_their_number_is_left_out_of_the_graph(on, keys):
    plain = models.llama().to(on.device)
    target, usual = step_winner(on, plain, recipe=["merged_projections"])
    source = usual.source.replace("F.scaled_dot_product_attention(", "attend(") + READS_KEYS.format(keys)
    fast, model, plain = twins(on, plain, [(target, Candidate(source, usual.kernels))])
    agree(model, plain, prompts(on), tokens=9)
    assert replays(fast, model) >= 3
    assert any(
        reason.startswith("a step on a cache of fixed size raised") for reason in fast.stats(model)["whole_calls"]
    )


def test_threads_and_copies_generate_their_own_texts(on):
    fast, model, plain = twins(on)
    inputs = [prompts(on) for _ in range(4)]
    expected = [plain.generate(prompt, max_new_tokens=6) for prompt in inputs]
    for _ in range(2):
        agree(model, plain, inputs[0])
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda p: model.generate(p, max_new_tokens=6), inputs)), expected)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        agree(duplicate, plain, inputs[0])
        assert replays(fast, duplicate) == 3
    fast.remove(model)
    assert "generate" not in vars(model)


def test_a_cache_beyond_the_memory_budget_stays_as_it_is(on):
    fast, model, plain = twins(on, winners=[])
    sys.modules[f"{fast.__name__}._decoding"].LEAST_BUDGET = 0
    agree(model, plain, prompts(on, batch=64))
    assert fast.stats(model)["whole_calls"]["a cache of fixed size would take too much memory"] == 5


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {"min_new_tokens": 30},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "num_return_sequences": 2},
        {"min_new_tokens": 5, "eos_token_id": list(range(3, 20))},
        {"stopping_criteria": [lambda tokens, scores, **_: tokens.sum(1) > 400]},
    ],
    ids=["beyond the capacity", "sampling", "ends", "the caller's criterion"],
)
def test_the_loop_that_looks_ahead_gives_and_streams_the_same_tokens(on, options):
    fast, model, plain = twins(on)
    for padded in (0, 2):
        prompt, mask = prompts(on), torch.ones(2, 5, dtype=torch.long, device=on.device)
        mask[0, :padded] = 0
        outcomes = []
        for each in (model, plain):
            torch.manual_seed(2)
            streamer = Streamer()
            tokens = each.generate(prompt, attention_mask=mask, max_new_tokens=30, streamer=streamer, **options)
            outcomes.append((tokens.tolist(), streamer, torch.rand(1, device=on.device)))
        assert outcomes[0] == outcomes[1]
    assert replays(fast, model) >= 6


@pytest.mark.parametrize("path", ["", "model.layers.1.mlp"])
def test_a_hook_that_comes_in_mid_text_sees_every_later_step_and_no_other(on, path):
    _, model, plain = twins(on)
    prompt = prompts(on)

    def outcome(model):
        calls = []

        def meddle(tokens, scores):
            if tokens.shape[1] == 11:
                model.get_submodule(path).register_forward_hook(lambda *_: calls.append(1))
            return scores

        ends = [lambda tokens, scores, **_: tokens.new_full((2,), tokens.shape[1]) > 14]
        options = {"min_new_tokens": 20, "max_new_tokens": 20, "logits_processor": [meddle], "stopping_criteria": ends}
        return model.generate(prompt, **options).tolist(), len(calls)

    assert outcome(model) == outcome(plain)


RECURRENT = {
    "mamba": {"state_size": 4},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
        "linear_num_key_heads": 2, "linear_num_value_heads": 2,
    },
    "falcon_h1": {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8},
}  # fmt: skip


@pytest.mark.parametrize("family", RECURRENT)
def test_recurrent_states_replay_and_a_returned_cache_goes_on(on, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **RECURRENT[family])
    fast, model, plain = twins(on, transformers.AutoModelForCausalLM.from_config(config).eval(), winners=[])
    found, expected = agree(model, plain, prompts(on), tokens=14)
    prompt, options = prompts(on), {"max_new_tokens": 14, "min_new_tokens": 14}
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    assert replays(fast, model) >= 20
    held = [[layer.recurrent_states for layer in cache_of(result).layers[:1]] for result in (found, expected)]
    torch.testing.assert_close(*held, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3}),
    ],
)
def test_a_decoder_replays_over_each_new_output_of_its_encoder(on, family, options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **options)
    fast, model, plain = twins(on, transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), winners=[])
    mask = torch.tensor([[1, 1, 1, 0, 0], [1] * 5], device=on.device)
    for beams in (1, 2):
        agree(model, plain, prompts(on), attention_mask=mask, num_beams=beams)
    for prompt in (prompts(on), prompts(on)):
        options = {"attention_mask": mask.flip(0), "max_new_tokens": 20, "min_new_tokens": 20, "do_sample": True}
        ours, theirs = (torch.manual_seed(0) and each.generate(prompt, **options) for each in (model, plain))
        assert torch.equal(ours, theirs)
    assert replays(fast, model) >= 40


class Stretching(torch.nn.Sequential):
    def forward(self, x, position_ids):
        return self[0](x, position_ids * 3 if position_ids.max() > 9 else position_ids)


def test_a_branch_on_the_position_replays_only_while_it_goes_the_same_way(on):
    plain = models.llama()
    plain.model.rotary_emb = Stretching(plain.model.rotary_emb).eval()
    fast, model, plain = twins(on, plain, winners=[])
    for _ in range(2):
        agree(model, plain, prompts(on), tokens=9)
    assert replays(fast, model) >= 4
