"""Reads what surrounds a convolution: the steps before it and after it that its kernel can take over."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import Kernel, Tape, alike, ancestors, argument, is_weight, notes, only_user, op, value
from kernelgrove.search.playbook.entries import fits_kernel
from kernelgrove.search.playbook.entries._activations import activation_after

IMAGE_KERNELS = frozenset(
    f"kernels.{name}"
    for name in ("conv", "conv_moments", "batch_norm", "joined_norm", "group_norm", "max_pool", "avg_pool")
)
"""They are fastest on channels-last images, and give such images."""
_BATCH_NORM = {"mean": "running_mean", "variance": "running_var", "scale": "weight", "shift": "bias"}
_REARRANGING = ("reshape", "flatten", "unflatten", "permute", "transpose", "contiguous")
_RESHAPES = ("reshape", "getitem", "unsqueeze")


@dataclass
class Fusion:
    """A growing chain of steps, and the arguments of the one call that will replace it."""

    x: Node
    output: Node
    steps: list[Node]
    options: dict[str, Any] = field(default_factory=dict)

    def take(self, step: Node, **options: Any) -> None:
        self.output = step
        self.steps.append(step)
        self.options |= options

    def replace(self, tape: Tape, target: Kernel, *args: Any) -> None:
        call = tape.add(self.output, target, self.x, *args, like=self.output, **self.options)
        notes(call).restrided, notes(call).hint = True, "features"
        tape.replace(self.output, call, self.steps)


def is_image(node: Any) -> bool:
    return fits_kernel(node) and value(node).ndim == 4


def is_channels_last(image: Node) -> bool:
    """Whether it was so, or follows a rewrite that has probably made it so."""
    nearby = ancestors(image, lambda node: not notes(node).restrided and op(node) != "contiguous")
    return value(image).stride(1) == 1 or any(notes(node).restrided for node in nearby)


def read_instead(readers: list[Node], old: Node, new: Node) -> None:
    for reader in readers:
        reader.replace_input_with(old, new)
        for scope in notes(reader).scopes:
            scope.touched = True


def rearranged(node: Node) -> list[Node]:
    """The node, and the steps after it that only rearrange it, for as long as each is the only reader."""
    steps = [node]
    while (step := only_user(steps[-1])) and op(step) in _REARRANGING and fits_kernel(step):
        if step.args[0] is not steps[-1] or value(step).dtype != value(node).dtype:
            break
        steps.append(step)
    return steps


def permutation(node: Node) -> tuple[int, ...] | None:
    if op(node) != "permute" or node.kwargs:
        return None
    order = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
    return tuple(value(dim) % value(node).ndim for dim in order)


def batch_norm_options(node: Node, rank: int = 4) -> dict[str, Any] | None:
    """None unless it is a BatchNorm by its running statistics."""
    if op(node) != "batch_norm" or node.target is torch.batch_norm or argument(node, 5, "training", False):
        return None
    vectors = {name: argument(node, at, keyword) for at, (name, keyword) in enumerate(_BATCH_NORM.items(), 1)}
    given = {name: vector for name, vector in vectors.items() if vector is not None}
    fits = fits_kernel(node, argument(node, 0, "input"), *given.values()) and value(node).ndim == rank
    return given | {"eps": argument(node, 7, "eps", 1e-5)} if fits else None


def other_operand(step: Node | None, name: str, node: Node) -> Node | None:
    """If the step adds `node` and another tensor, or multiplies them, and keeps its shape: that tensor."""
    if step is None or op(step) != name or step.kwargs or len(step.all_input_nodes) != 2 or not alike(step, node):
        return None
    other = next(operand for operand in step.all_input_nodes if operand is not node)
    return other if fits_kernel(step, other) and value(other).dtype == value(node).dtype else None


def is_per_channel(node: Node, image: Node) -> bool:
    """Whether it has one value for each channel of an image, in every call."""
    channels = value(image).shape[1]
    return all(shape[-3:] == (channels, 1, 1) for shape in notes(node).sizes or [value(node).shape])


def take_epilogue(fusion: Fusion) -> None:
    """In the order that kernels apply them: a norm or a scale and shift, a residual, an activation, another sum."""
    if not fusion.options.keys() & _BATCH_NORM:
        _take_norm(fusion)
    _take_sum(fusion, "residual")
    activation, output, steps = activation_after(fusion.output)
    if steps:
        fusion.steps += steps
        fusion.take(output, activation=activation)
    # Otherwise the last of several branches would be added here, and their activation would take a pass of its own.
    if steps or not ((total := only_user(fusion.output)) and activation_after(total)[2]):
        _take_sum(fusion, "skip")


def take_later_activation(tape: Tape, fusion: Fusion) -> None:
    """One that is applied only after the image has been cut into tokens."""
    if not fusion.options.keys() & {"activation", "skip"}:
        activation, output, steps = activation_after(tokens := rearranged(fusion.output)[-1])
        if steps and fits_kernel(output):
            fusion.options["activation"] = activation
            tape.replace(output, tokens, (*rearranged(fusion.output), *steps))


def _take_norm(fusion: Fusion) -> None:
    if (step := only_user(fusion.output)) and (options := batch_norm_options(step)):
        fusion.take(step, **options)
        return
    for name, option in (("mul", "scale"), ("add", "shift")):
        step = only_user(fusion.output)
        if step and (other := other_operand(step, name, fusion.output)) and is_per_channel(other, step):
            source = other
            while op(source) in _RESHAPES:
                source = source.all_input_nodes[0]
            if is_weight(source) and value(other).numel() == value(step).shape[1]:
                fusion.take(step, **{option: other})


def _take_sum(fusion: Fusion, option: str) -> None:
    step = only_user(fusion.output)
    if step and (other := other_operand(step, "add", fusion.output)):
        fusion.take(step, **{option: other})


def take_prologue(fusion: Fusion) -> None:
    """From the convolution backwards: padding with zeros, nearest upsampling, and a gate on the channels."""
    _take_copies(fusion)
    node, options = fusion.x, fusion.options
    if op(node) == "pad" and (padding := _zero_padding(node)) and _step_back(fusion, node.args[0]):
        options["padding"] = tuple(a + b for a, b in zip(padding, options.get("padding", (0,) * 4), strict=True))
    if (factor := _nearest_factor(fusion.x)) and _step_back(fusion, fusion.x.args[0]):
        options["upsample"] = factor
    node = fusion.x
    for source in node.all_input_nodes if op(node) == "mul" and "groups" not in options else ():
        gate = other_operand(node, "mul", source)
        if gate and is_per_channel(gate, node) and not alike(gate, node) and _step_back(fusion, source):
            options["gate"] = gate
            break


def _take_copies(fusion: Fusion) -> None:
    while op(fusion.x) == "contiguous" and is_image(fusion.x.args[0]):
        fusion.steps.append(fusion.x)
        fusion.x = fusion.x.all_input_nodes[0]


def _step_back(fusion: Fusion, source: Any) -> bool:
    if not only_user(fusion.x) or not is_image(source):
        return False
    fusion.steps.append(fusion.x)
    fusion.x = source
    _take_copies(fusion)
    return True


def _zero_padding(pad: Node) -> tuple[int, ...] | None:
    sides = argument(pad, 1, "pad")
    is_zero = argument(pad, 2, "mode", "constant") == "constant" and not argument(pad, 3, "value")
    sides = tuple(n if isinstance(n, Node) and notes(n).moving else value(n) for n in sides)
    return sides if is_zero and len(sides) == 4 and all(type(n) is int and n >= 0 for n in sides) else None


def _nearest_factor(node: Node) -> int | None:
    if op(node) != "interpolate" or argument(node, 3, "mode", "nearest") not in ("nearest", "nearest-exact"):
        return None
    factors = argument(node, 2, "scale_factor")
    both = set(factors) if isinstance(factors, tuple | list) else {factors}
    return next((factor for factor in (2, 4, 8) if both == {factor}), None)
