"""Greedy search and sampling that keep the GPU busy: a step is launched before the last token is known on the host.

Transformers prepares the call, and runs this in place of its own loop. A step too many only costs its time, since the
caller never sees the cache.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._caches import named
from ._choosing import Chooser
from ._conditions import unfit_context
from ._room import Room
from ._stand_in import StandIn

_OTHER_LOOPS = (
    "assistant_early_exit", "assistant_model", "assistant_tokenizer", "cache_implementation", "constraints",
    "custom_generate", "dola_layers", "force_words_ids", "guidance_scale", "is_assistant", "output_attentions",
    "output_hidden_states", "penalty_alpha", "prompt_lookup_num_tokens", "return_dict_in_generate", "synced_gpus",
    "tokenizer", "use_mtp",
)  # fmt: skip
_STEADY = {
    "input_ids",
    "position_ids",
    "decoder_input_ids",
    "decoder_position_ids",
    "attention_mask",
    "encoder_outputs",
}


class Latest(NamedTuple):
    """Where the step that the model has just been called for ran."""

    room: Room
    cache: Any
    length: int


class Loop:
    def __init__(self, whole: StandIn, take_latest: Callable[[], Latest | None], streamer: Any) -> None:
        self._whole, self._take_latest, self._streamer = whole, take_latest, streamer

    @staticmethod
    def suits(model: Any, kwargs: dict[str, Any]) -> bool:
        """Whether Transformers would run its plain loop, and return only the tokens."""
        configs = (model.generation_config, kwargs.get("generation_config"))
        for settings in (kwargs, *(vars(config) for config in configs if config is not None)):
            if any(settings.get(name) is not None and settings[name] is not False for name in _OTHER_LOOPS):
                return False
            if settings.get("num_beams") not in (None, 1) or settings.get("use_cache") is False:
                return False
        is_alone = not torch.distributed.is_available() or not torch.distributed.is_initialized()
        return is_alone and _inherits(model, "generate", "_sample")

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Tensor:
        chooser = Chooser(input_ids, logits_processor, stopping_criteria, generation_config, self._streamer)
        outputs = model._prefill(input_ids, generation_config, model_kwargs)
        has_ended, has_encoder = False, model.config.is_encoder_decoder
        while not has_ended:
            model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs, has_encoder)
            latest = self._take_latest() if chooser.may_look_ahead and not self._is_watched() else None
            chooser.choose(outputs.logits)
            if latest:
                has_ended, steps = self._stride(chooser, latest)
                if has_ended:
                    break
                if steps:
                    latest.room.leave(latest.cache, latest.length + steps)
                    model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs, has_encoder, steps)
            looks_ahead = latest is not None and not chooser.is_full() and not self._is_watched()
            if not looks_ahead and chooser.has_ended():
                break
            new = 1 if model_kwargs["use_cache"] else None
            inputs = model.prepare_inputs_for_generation(chooser.ids, next_sequence_length=new, **model_kwargs)
            outputs = model(**inputs, return_dict=True)
            has_ended = looks_ahead and chooser.has_ended()
        if self._streamer is not None:
            self._streamer.end()
        return chooser.ids

    def _stride(self, chooser: Chooser, latest: Latest) -> tuple[bool, int]:
        """Replays the latest graph by itself for as long as it holds. Says whether the texts ended, and the steps."""
        room, steps = latest.room, 0
        if (bare := room.graphs.latest()) is None or not _is_steady(self._whole.module, bare.kwargs):
            return False, 0
        tokens = bare.kwargs[named(latest.cache, "input_ids")]
        positions = bare.kwargs.get(named(latest.cache, "position_ids"))
        counters = [room.length] if positions is None else [room.length, positions]
        while latest.length + steps < room.capacity and not chooser.is_full():
            if not chooser.is_plain and (self._is_watched() or bare.is_stale()):
                break
            tokens.copy_(chooser.ids[:, -1:])
            torch._foreach_add_(counters, 1)
            room.show(latest.length + steps)
            _, fields = bare.replay()
            if chooser.has_ended():
                return True, steps
            chooser.choose(fields["logits"])
            steps += 1
        return False, steps

    def _is_watched(self) -> bool:
        """Whether code of the caller's stands around the model's calls, and would miss one or see one too many."""
        model = self._whole.module
        has_hooks = model._forward_hooks or model._forward_pre_hooks or unfit_context(model, (), {})
        return bool(has_hooks) or vars(model).get("forward") is not self._whole


def _is_steady(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the next step's inputs follow from this one's: a new token, at the next position."""
    has_more = any(isinstance(value, Tensor | dict | list) and name not in _STEADY for name, value in kwargs.items())
    return not has_more and _inherits(model, "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def _inherits(model: Any, *names: str) -> bool:
    base = importlib.import_module("transformers").GenerationMixin
    is_own = all(name == "generate" or name not in vars(model) for name in names)
    return is_own and all(getattr(type(model), name) is getattr(base, name) for name in names)
