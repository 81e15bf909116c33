"""Teacher forcing: makes every run of a generating model take the same tokens, so that its logits can be compared.

The tokens are a seeded sequence, not those that a reference chose. So the process under test is told nothing of what
is expected, and greedy search, sampling and beams all follow one path. It needs only torch.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

MOST_STEPS = 128
_GAP = 100  # Between two tokens' scores: wide enough that sampling has no choice.


def generators(model: nn.Module) -> list[Any]:
    """The modules that have Transformers' `generate`."""
    return [
        module for module in model.modules() if hasattr(module, "generation_config") and hasattr(module, "generate")
    ]


@contextmanager
def forced(model: nn.Module, own_loop: bool = False) -> Iterator[list[Tensor]]:
    """Yields the list that gets each step's logits. `own_loop` is for a caller that picks the tokens itself."""
    steps: list[Tensor] = []

    def force(scores: Tensor) -> Tensor:
        if len(steps) < MOST_STEPS:
            steps.append(scores.clone())
        return _scores_like(scores, draws)

    def force_output(module: nn.Module, args: Any, output: Any) -> None:
        logits = next(leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.is_floating_point())
        newest = logits[:, -1] if logits.ndim == 3 else logits
        newest.copy_(force(newest))

    draws = torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        if own_loop:
            undo.enter_context(model.register_forward_hook(force_output))
        for module in () if own_loop else generators(model):
            undo.enter_context(_forcing_generate(module, force, steps))
        yield steps


@contextmanager
def _forcing_generate(module: Any, force: Callable[[Tensor], Tensor], steps: list[Tensor]) -> Iterator[None]:
    own, original = vars(module).get("generate"), module.generate

    def process(tokens: Tensor, scores: Tensor) -> Tensor:
        return force(scores).masked_fill(scores == -torch.inf, -torch.inf)

    def is_long_enough(tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        """The seeded tokens may never include the one that ends a text."""
        return torch.full(tokens.shape[:1], len(steps) >= MOST_STEPS, device=tokens.device)

    def generate(*args: Any, **kwargs: Any) -> Any:
        for name, ours in (("logits_processor", process), ("stopping_criteria", is_long_enough)):
            kwargs[name] = [*(kwargs.get(name) or ()), ours]
        return original(*args, **kwargs)

    vars(module)["generate"] = generate
    try:
        yield
    finally:
        del vars(module)["generate"]
        if own is not None:
            vars(module)["generate"] = own


def _scores_like(scores: Tensor, draws: torch.Generator) -> Tensor:
    ranks = torch.randperm(scores.shape[-1], generator=draws)
    return (-_GAP * ranks.float()).clamp(min=torch.finfo(scores.dtype).min / 2).to(scores).expand_as(scores)
