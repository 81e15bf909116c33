"""How one step, or one constant, is written in Python."""

import ast
import functools
import keyword
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from kernelgrove.core.tape.graph import ITEM, Kernel, Piece, Untapeable, size

_NAMESPACES = {
    "torch": torch,
    "F": F,
    "torch.linalg": torch.linalg,
    "torch.special": torch.special,
    "torch.fft": torch.fft,
}
_BINARY = {
    operator.add: ast.Add, operator.sub: ast.Sub, operator.mul: ast.Mult, operator.truediv: ast.Div,
    operator.floordiv: ast.FloorDiv, operator.mod: ast.Mod, operator.matmul: ast.MatMult, operator.and_: ast.BitAnd,
    operator.or_: ast.BitOr, operator.xor: ast.BitXor,
}  # fmt: skip
_COMPARISONS = {
    operator.eq: ast.Eq, operator.ne: ast.NotEq, operator.lt: ast.Lt, operator.le: ast.LtE, operator.gt: ast.Gt,
    operator.ge: ast.GtE, operator.is_: ast.Is, operator.is_not: ast.IsNot,
}  # fmt: skip
_UNARY = {operator.neg: ast.USub, operator.invert: ast.Invert}
FUNCTION_BESIDE = Kernel("originals", "function_beside")
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def is_literal(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, (bool, int, float, str, torch.device, *_TORCH_CONSTANTS))


@functools.cache
def public_name(function: Any) -> str:
    """A name under which a candidate can call a function of torch."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return f"torch.ops.{function}"
    short = function.__name__.removeprefix("linalg_").removeprefix("special_").removeprefix("fft_")
    for prefix, namespace in _NAMESPACES.items():
        for name in (function.__name__, short, short.lstrip("_")):
            found = getattr(namespace, name, None)
            # Pooling functions are wrappers that choose between two hidden ones.
            if found is function or (namespace is F and function.__module__ == F.__name__ and found):
                return f"{prefix}.{name}"
    for prefix, namespace in _NAMESPACES.items():
        for name, found in vars(namespace).items():
            if found is function and not name.startswith("_"):
                return f"{prefix}.{name}"
    raise Untapeable(f"`{function.__name__}` has no public name")


def parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def spell_path(root: nn.Module, path: str) -> ast.expr:
    """`layers.0.weight` as `self.layers[0].weight`."""
    path, _, key = path.partition(ITEM)
    spelled: ast.expr = ast.Name("self")
    owner: Any = root
    for part in path.split("."):
        if isinstance(owner, nn.Sequential | nn.ModuleList) and part.isdigit():
            spelled = ast.Subscript(spelled, ast.Constant(list(owner._modules).index(part)))
        else:
            spelled = _attribute(spelled, part)
        owner = getattr(owner, part)
    return ast.Subscript(spelled, parse(key)) if key else spelled


class Speller:
    def __init__(self, root: nn.Module, read: Callable[[Node], ast.expr], device: ast.expr | None = None) -> None:
        """`read` spells the inputs of a step. `device` stands for the accelerator, whose index may change."""
        self.root, self.read, self.device = root, read, device

    def step(self, node: Node) -> ast.expr:
        if node.op == "placeholder":
            return ast.Name(str(node.target))
        if node.op == "get_attr":
            return spell_path(self.root, str(node.target))
        args = [self.value(item) for item in node.args]
        target: Any = node.target
        if node.op == "call_module":
            return self._call(spell_path(self.root, target), args, node)
        if node.op == "call_method":
            return self._call(_attribute(args[0], target), args[1:], node)
        if isinstance(target, Piece):
            return self._call(self._piece(target), args, node)
        if target in _BINARY:
            return ast.BinOp(args[0], _BINARY[target](), args[1])
        if target in _COMPARISONS:
            return ast.Compare(args[0], [_COMPARISONS[target]()], [args[1]])
        if target in _UNARY:
            return ast.UnaryOp(_UNARY[target](), args[0])
        if target in (operator.getitem, operator.setitem):
            return ast.Subscript(args[0], args[1])
        if target is setattr or (target is getattr and len(args) == 2):
            return _attribute(args[0], str(node.args[1]))
        if target is operator.contains:
            return ast.Compare(args[1], [ast.In()], [args[0]])
        if target is size:
            return ast.Subscript(ast.Attribute(args[0], "shape"), args[1])
        is_named = isinstance(target, Kernel) or target in (bool, hasattr, getattr)
        name = target.__name__ if is_named else public_name(target)
        return self._call(parse(name), args, node)

    def value(self, item: Any) -> ast.expr:
        if isinstance(item, Node):
            return self.read(item)
        if isinstance(item, tuple | list):
            return (ast.Tuple if isinstance(item, tuple) else ast.List)([self.value(part) for part in item])
        if isinstance(item, dict):
            return ast.Dict([self.value(key) for key in item], [self.value(part) for part in item.values()])
        if isinstance(item, slice):
            return ast.Slice(*(None if end is None else self.value(end) for end in (item.start, item.stop, item.step)))
        if isinstance(item, torch.device):
            return self.device if self.device and item.type != "cpu" else ast.Constant(str(item))
        if isinstance(item, _TORCH_CONSTANTS):
            return parse(str(item))
        if isinstance(item, float):
            return parse(repr(float(item)) if math.isfinite(item) else f"float({str(item)!r})")
        if isinstance(item, str):
            return ast.Constant(str.__str__(item))
        return (
            parse(repr(item if isinstance(item, bool) else int(item))) if isinstance(item, int) else ast.Constant(item)
        )

    def _piece(self, piece: Piece) -> ast.expr:
        if piece.line:
            raise Untapeable("it has a long loop")
        owner = spell_path(self.root, piece.path) if piece.path else ast.Name("self")
        if piece.is_global:
            return ast.Call(ast.Name(FUNCTION_BESIDE.name), [owner, ast.Constant(piece.name)], [])
        return owner if piece.name == "forward" else _attribute(owner, piece.name)

    def _call(self, function: ast.expr, args: list[ast.expr], node: Node) -> ast.expr:
        return ast.Call(function, args, [ast.keyword(key, self.value(item)) for key, item in node.kwargs.items()])


def _attribute(owner: ast.expr, name: str) -> ast.expr:
    if name.isidentifier() and not keyword.iskeyword(name):
        return ast.Attribute(owner, name)
    return ast.Call(ast.Name("getattr"), [owner, ast.Constant(name)], [])
