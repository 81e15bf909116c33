"""The router's softmax, its choice of the largest and their scaling take one pass over a row of logits."""

import torch
from torch.fx import Node

from kernelgrove.core.tape.graph import CASTS, Tape, argument, notes, only_user, op, users, value
from kernelgrove.core.tape.regions import nearby, region_between
from kernelgrove.search.playbook.entries import Language, fits_kernel, kernel
from kernelgrove.search.playbook.entries._pieces import before_widening

TITLE = "Fuse the routing"
STAGE = 6
_MOST_EXPERTS, _MOST_CHOSEN = 1024, 32
_SCALING = {*CASTS, "softmax", "sum", "div"}


def rewrite(tape: Tape, language: Language) -> None:
    for top in tape.find("topk"):
        scores, count = argument(top, 0, "input"), argument(top, 1, "k")
        parts = {user.args[1]: user for user in top.users if op(user) == "getitem"}
        is_plain = _is_along_rows(top, 2) and argument(top, 3, "largest", True) and set(parts) == {0, 1}
        if not (is_plain and type(count) is int and count <= _MOST_CHOSEN and value(scores).shape[-1] <= _MOST_EXPERTS):
            continue
        is_after = op(scores) == "softmax" and _is_along_rows(scores, 1) and only_user(scores) is top
        logits = argument(scores, 0, "input") if is_after else scores
        logits = before_widening(logits)
        scaling, shares, steps = _scaling_after(parts[0])
        wanted = ("none", "sum") if is_after else ("softmax",)
        dtypes = (value(logits).dtype, torch.float32)
        if scaling in wanted and fits_kernel(logits, scores) and value(shares).dtype in dtypes:
            settings = {"normalize": scaling != "none", "wide": value(shares).dtype != dtypes[0]}
            call = tape.add(top, kernel(language, "routing"), logits, count, like=value(top)[:], **settings)
            for index, old in enumerate((shares, parts[1])):
                tape.replace(old, new := tape.item(top, call, index, old), (top, *steps))
                notes(new).mutated = notes(old).mutated


def _is_along_rows(node: Node, position: int) -> bool:
    return argument(node, position, "dim", -1 if op(node) == "topk" else None) in (-1, value(node.args[0]).ndim - 1)


def _scaling_after(largest: Node) -> tuple[str, Node, tuple[Node, ...]]:
    """What is done to the chosen scores, its result and its steps."""
    variants = {"none": lambda x: x, "sum": lambda x: x / x.sum(-1, keepdim=True), "softmax": lambda x: x.softmax(-1)}
    outputs = nearby(largest, lambda node: [user for user in users(node) if op(user) in _SCALING])[1:]
    for output in sorted(outputs, reverse=True):
        region = region_between(largest, output, _SCALING)
        if region and set(users(largest)) <= set(region.steps) and (name := region.identify(variants)):
            return name, output, region.steps
    return "none", largest, ()
