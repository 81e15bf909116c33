"""The causal convolution and its activation take one pass, with no padded or transposed copy of the input."""

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, alike, ancestors, argument, notes, only_user, op, users, value
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._activations import activation_after

TITLE = "Fuse the causal convolution"
STAGE = 8
_MOST_TAPS = 16
_VIEWS = ("transpose", "getitem", "tensor_split", "to", "mul")


def rewrite(tape: Tape, language: Language) -> None:
    for conv in tape.find("conv1d"):
        weight, bias = argument(conv, 1, "weight"), argument(conv, 2, "bias")
        if not (is_depthwise(conv) and (found := _causal_form(conv))):
            continue
        x, output, activation, steps = found
        swap = only_user(output) if op(only_user(output)) == "transpose" else None
        activated = output
        if activation == "identity":
            activation, activated, more = activation_after(swap or output)
            steps += more
        if fits_kernel(x, weight, output, activated, *filter(None, [bias])) and alike(x, output):
            layout = {} if language == "triton" and _feeds_scan(activated) else {"channels_last": True}
            call = tape.add(conv, kernel(language, "causal_conv"), x, weight, bias, activation, like=output, **layout)
            notes(call).restrided = True
            if activated is not output:
                tape.replace(activated, swap or output)
            tape.replace(output, call, steps)


def setting(conv: Node, position: int, keyword: str, default: int) -> object:
    given = argument(conv, position, keyword, default)
    return given[0] if isinstance(given, tuple | list) else given


def is_depthwise(conv: Node) -> bool:
    x, (channels, inputs, taps) = value(argument(conv, 0, "input")), value(argument(conv, 1, "weight")).shape
    is_plain = setting(conv, 3, "stride", 1) == setting(conv, 5, "dilation", 1) == 1
    return is_plain and x.ndim == 3 and (x.shape[1], inputs) == (channels, 1) and taps <= _MOST_TAPS


def _causal_form(conv: Node) -> tuple[Node, Node, str, tuple[Node, ...]] | None:
    """The input, the result, any activation between them, and the steps: padded in front, or on both sides and cut."""
    x, reach = argument(conv, 0, "input"), value(argument(conv, 1, "weight")).shape[-1] - 1
    padding = setting(conv, 4, "padding", 0)
    if padding == 0 and op(x) == "pad":
        is_zeros = argument(x, 2, "mode", "constant") == "constant" and not argument(x, 3, "value")
        is_causal = is_zeros and list(argument(x, 1, "pad")) == [reach, 0] and not notes(x).mutated
        return (argument(x, 0, "input"), conv, "identity", (x, conv)) if is_causal else None
    activation, padded, steps = activation_after(conv)
    cut = only_user(padded)
    if padding == reach and cut and op(cut) == "getitem" and not notes(padded).mutated and _keeps_start(cut, x, reach):
        return x, cut, activation, (conv, *steps)
    return None


def _keeps_start(cut: Node, x: Node, reach: int) -> bool:
    index = cut.args[1]
    if not (isinstance(index, tuple) and index[:-1] in ((...,), (slice(None),) * 2) and isinstance(index[-1], slice)):
        return False
    start, stop, step = index[-1].start, index[-1].stop, index[-1].step
    # The calls show that the lengths agree. That proves nothing of a length that a cache or a window decides.
    is_sure = stop == -reach or (op(stop) == "size" and stop.args == (x, 2))
    is_hidden = any(notes(node).opaque for node in ancestors(x)) or (isinstance(stop, Node) and notes(stop).uncertain)
    return not (start or step) and (is_sure or not is_hidden)


def _feeds_scan(node: Node) -> bool:
    """The scan's programs each walk along the tokens of one channel."""
    return any(op(u) == "kernels.selective_scan" or (op(u) in _VIEWS and _feeds_scan(u)) for u in users(node))
