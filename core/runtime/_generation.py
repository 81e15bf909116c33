"""Compiles a Transformers model's `generate` in the way that the library offers: over a static cache."""

import importlib
from typing import Any

from ._compiled import Compiled, is_main_thread
from ._finish import Generate, WholeCall

# With any of these the caller sees the cache, chooses one, or runs a loop that needs a growing one.
_OWN_WAY = (
    "assistant_early_exit",
    "assistant_model",
    "cache",
    "cache_implementation",
    "cache_params",
    "compile_config",
    "custom_generate",
    "disable_compile",
    "dola_layers",
    "generation_config",
    "guidance_scale",
    "past_key_values",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "return_dict_in_generate",
)
# Transformers keeps these on the model, where a copy of the model would run the compiled call of the first.
_KEPT = ("_compiled_call", "_last_compile_config", "_previous_max_cache_length", "_cache")


class Generation(Generate):
    def __init__(self, whole: WholeCall) -> None:
        super().__init__(whole)
        self._kept: dict[str, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model, compiled = self._whole.module, self._whole.compiled
        if not isinstance(compiled, Compiled) or len(args) > 1 or not self._is_usual(kwargs) or self._whole.obstacle():
            return self._original(*args, **kwargs)
        config = importlib.import_module("transformers").CompileConfig(mode=compiled.mode)
        config._compile_all_devices = True
        theirs = {name: vars(model).pop(name) for name in _KEPT if name in vars(model)}
        vars(model).update(self._kept)
        try:
            result = self._original(*args, **kwargs, cache_implementation="static", compile_config=config)
        finally:
            self._kept = {name: vars(model).pop(name) for name in _KEPT if name in vars(model)}
            vars(model).update(theirs)
        self._whole.settle()
        return result

    def _is_usual(self, kwargs: dict[str, Any]) -> bool:
        settings = vars(self._whole.module.generation_config) | kwargs
        is_plain = all(settings.get(name) is None or settings[name] is False for name in _OWN_WAY)
        is_ours = kwargs.keys().isdisjoint(("cache_implementation", "compile_config"))
        return is_plain and is_ours and settings.get("use_cache") is not False and is_main_thread()
