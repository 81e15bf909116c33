"""On a GPU, window attention finds its tokens in the image, so nothing is rolled, cut into windows or put back.

It also looks up the bias and works out the shift mask.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from kernelgrove.core.tape.graph import (
    Tape,
    ancestors,
    argument,
    is_tensor,
    nodes_in,
    notes,
    only_user,
    op,
    size,
    users,
    value,
)
from kernelgrove.search.playbook.entries import Language, kernel
from kernelgrove.search.playbook.entries._labels import (
    MOVES,
    back_to_linear,
    follow,
    numbered,
    places,
    row_labels,
    source_of,
)

TITLE = "Attend to shifted windows in place"
STAGE = 19
Layout = tuple[int, int, int, int, int, int, bool]
"""The sides of the image, of a window and of the shift, and whether windows are spread out as a grid."""
_FACTORIES = {"new_zeros", "zeros", "arange"}


def rewrite(tape: Tape, language: Language) -> None:
    for call in tape.find("kernels.window_attention"):
        projections = _projections(call)
        for image in reversed(_sources(projections[0])) if projections else ():
            if found := _match(call, projections[0], image):
                _replace(tape, call, projections, image, *found)
                break


def _projections(call: Node) -> list[Node]:
    """The linear layers that make q, k and v from the same rows, and nothing else."""
    steps = set[Node]().union(*(back_to_linear(part) for part in nodes_in(call.args[:3])))
    linears = [step for step in steps if op(step) == "linear"]
    is_private = all(user in steps or user is call for step in steps for user in users(step))
    return linears if len({argument(step, 0, "input") for step in linears}) == 1 and is_private else []


def _sources(projection: Node) -> list[Node]:
    """The images of one fixed size that only moves separate from the projection, nearest first."""
    steps = [argument(projection, 0, "input")]
    while op(steps[-1]) in MOVES and (source := source_of(steps[-1])):
        steps.append(source)
    return [step for step in steps if _is_image(step)]


def _is_image(node: Node) -> bool:
    return is_tensor(node) and value(node).ndim == 4 and len({shape[1:] for shape in notes(node).sizes}) == 1


def _match(call: Node, projection: Node, image: Node) -> tuple[Layout, Node, Node] | None:
    """The layout of the windows, the linear layer after the attention, and the image that its rows go back into."""
    labels, (windows, _, tokens, _) = numbered(value(image)), value(call).shape
    order = row_labels(follow(image, labels, argument(projection, 0, "input")))
    if order is None or not order.numel() == windows * tokens == labels[..., 0].numel():
        return None
    order = order.reshape(windows, tokens)
    expected = order[:, None, :, None].expand(value(call).shape)
    parts = [follow(image, labels, part) for part in nodes_in(call.args[:3])]
    layout = _layout(order, *labels.shape[:3])
    if not layout or not all(part is not None and torch.equal(part, expected) for part in parts):
        return None
    bias, mask = value(call.args[3]), value(call.args[4])
    if bias.shape[:-3].numel() > 1 or (mask is not None and len(mask) * len(labels) != windows):
        return None
    steps = [call]
    while (step := only_user(steps[-1])) and source_of(step) is steps[-1] and op(step) in {*MOVES, "linear"}:
        steps.append(step)
    linears = [step for step in steps if op(step) == "linear"]
    rows = row_labels(follow(call, expected, linears[0])) if len(linears) == 1 else None
    if rows is None or not torch.equal(rows.flatten(), order.flatten()):
        return None
    for end in reversed([step for step in steps if step > linears[0] and _is_image(step)]):
        if (placed := row_labels(follow(call, expected, end))) is not None and torch.equal(placed, labels[..., 0]):
            return (layout, linears[0], end) if _keeps_channels(linears[0], end, image, projection) else None
    return None


def _keeps_channels(linear: Node, end: Node, image: Node, projection: Node) -> bool:
    """Whether the moves that are dropped leave each row as it is."""
    for first, last in ((image, argument(projection, 0, "input")), (linear, end)):
        columns = torch.arange(value(first).shape[-1], dtype=torch.int32, device=value(first).device)
        moved = follow(first, columns.expand(value(first).shape), last)
        if moved is None or moved.shape[-1] != len(columns) or not bool((moved == columns).all()):
            return False
    return True


def _layout(order: Tensor, batch: int, height: int, width: int) -> Layout | None:
    """If `order` lists the pixels of rolled images window by window."""
    (down, right), tokens = divmod(int(order[0, 0]), width), order.shape[1]
    pixels = torch.arange(order.numel(), dtype=order.dtype, device=order.device).view(batch, height, width)
    for tall in (side for side in range(down + 1, height + 1) if not tokens % side and not height % side):
        for is_grid in (False, True):
            layout = (height, width, tall, tokens // tall, down, right, is_grid)
            if not width % layout[3] and right < layout[3] and torch.equal(_in_windows(pixels, layout), order):
                return layout
    return None


def _in_windows(images: Tensor, layout: Layout) -> Tensor:
    height, width, tall, wide, down, right, is_grid = layout
    if is_grid:
        return (
            images.view(-1, tall, height // tall, wide, width // wide).permute(0, 2, 4, 1, 3).reshape(-1, tall * wide)
        )
    cut = images.roll((-down, -right), (1, 2)).view(-1, height // tall, tall, width // wide, wide)
    return cut.transpose(2, 3).reshape(-1, tall * wide)


def _replace(
    tape: Tape, call: Node, projections: list[Node], image: Node, layout: Layout, linear: Node, end: Node
) -> None:
    rows, (q, k, v, _, mask) = argument(projections[0], 0, "input"), call.args
    dropped = ancestors(end, lambda step: step is not image and step > image)
    in_order = tape.add(rows.next, "reshape", image, -1, *value(rows).shape[1:], like=rows)
    rows.replace_all_uses_with(in_order, lambda user: user in projections or user.target is size)
    table, index = _lookup(argument(call, 3, "bias"), value(call).shape)
    options: dict[str, Any] = {**call.kwargs, **({"index": index} if index else {})}
    if layout[6]:
        options["grid"] = True
    if isinstance(mask, Node):
        options |= _mask_option(mask, layout)
    attended = tape.add(call, kernel("triton", "shifted_windows"), q, k, v, table, layout[:6], like=call, **options)
    notes(attended).restrided = True
    tape.replace(call, attended, [step for step in dropped if step > image])
    rows = argument(linear, 0, "input")
    shape = (*layout[:2], value(rows).shape[-1])
    pixels = tape.add(end, "reshape", rows, -1, *shape, like=value(rows).reshape(-1, *shape))
    notes(pixels).sizes = [(sizes[0], *shape) for sizes in notes(end).sizes]
    product = tape.add(end, linear.target, *linear.args, like=end, **linear.kwargs)
    product.replace_input_with(rows, pixels)
    notes(product).restrided = not value(end).is_contiguous()
    tape.replace(end, product)


def _lookup(bias: Node, shape: torch.Size) -> tuple[Node, Node | None]:
    """The table and the index, if the bias is `table[index]` with its heads moved to the front."""
    step = bias
    while op(step) in MOVES and len(step.all_input_nodes) == 1:
        step = step.all_input_nodes[0]
    if op(step) == "getitem" and all(map(is_tensor, step.args)) and value(step.args[0]).ndim == 2:
        table, index = step.all_input_nodes
        moved, wanted = follow(step, places(step), bias), places(step).flatten(0, -2).T
        is_plain = len(wanted) == shape[1] and value(bias).shape[-3:] == (shape[1], shape[2], shape[2])
        if moved is not None and is_plain and torch.equal(moved.flatten(), wanted.flatten()):
            return table, index
    return bias, None


def _mask_option(mask: Node, layout: Layout) -> dict[str, Any]:
    """A mask that is built from sizes alone, and parts what the shift has joined, is a single number."""
    height, width, _, _, down, right, _ = layout
    real, steps = value(mask), _builders(mask)
    lines, columns = (torch.arange(side, device=real.device) for side in (height, width))
    sides = _in_windows((2 * (lines[:, None] < down) + (columns < right))[None], layout)
    wanted = torch.where(sides[:, None, :, None] == sides[:, None, None, :], 0, real.min())
    if steps is None or not torch.equal(real, wanted):
        return {"mask": mask}
    for step in steps:
        notes(step).effect = ""
        for scope in notes(step).scopes:
            scope.touched = True
    return {"fill": float(real.min())}


def _builders(mask: Node) -> set[Node] | None:
    """The steps that make the mask, with the writes into it. None if it reads any data, or anything else reads them."""
    steps, pending = set[Node](), [mask]
    while pending:
        if (step := pending.pop()) in steps or step.target is size:
            continue
        if step.op in ("placeholder", "get_attr") or notes(step).opaque:
            return None
        steps.add(step)
        pending += [] if op(step) in _FACTORIES else step.all_input_nodes
        pending += [user for user in users(step) if is_tensor(step) and step is not mask and _is_alive(user)]
    return steps if len(users(mask)) == 1 else None


def _is_alive(step: Node) -> bool:
    return bool(step.users or notes(step).effect or step.op == "output")
