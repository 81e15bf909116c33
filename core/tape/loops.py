"""Lifts a loop out of a function that does other things too, so that the loop can be a piece of its own.

The loop takes along what only serves it: the list or buffer that it fills, the call that joins that list, and tensors
that were expanded for it beforehand, such as a decay for every token and state.
"""

import ast
import gc
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn

_CALL, _JOINED = "__lifted_loop", "joined_"


@dataclass(frozen=True)
class Loop:
    host: FunctionType
    remainder: CodeType
    """The host's code, with a call in place of the loop."""
    function: FunctionType
    """It takes the modules that the loop names, as keywords, and its other inputs in order."""

    @contextmanager
    def through(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
        """Meanwhile the host calls `wrap(the loop)`."""
        original, name = self.host.__code__, self.function.__name__
        self.host.__globals__[name] = lambda *args, **modules: wrap(partial(self.function, **modules))(*args)
        self.host.__code__ = self.remainder
        try:
            yield
        finally:
            self.host.__code__ = original
            del self.host.__globals__[name]


def lift_loop(frame: FrameType) -> Loop | None:
    """The outermost `for` that the frame is in. None if its source is missing, or is not plain enough."""
    code, values = frame.f_code, dict(frame.f_locals)
    try:
        lines, first = inspect.getsourcelines(code)
        definition = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body[0]
    except (OSError, SyntaxError):
        return None
    if code.co_freevars or not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        return None
    if not (found := _find(definition.body, frame.f_lineno)):
        return None
    block, at, after = found
    loop, own = block[at], {*code.co_varnames, *code.co_cellvars}
    if any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for node in ast.walk(loop)):
        return None
    taken = _taken_along(block[:at], loop, values)
    joins = [join for name in taken if isinstance(values[name], list) for join in _cut_joins(after, name)]
    body = [*(statement for statement in block if statement in taken.values()), loop, *joins]
    made = dict.fromkeys([*_names(joins, ast.Store), *taken, *_names([loop], ast.Store)])
    results = sorted(
        (name for name in made if name in _needs(after)),
        key=lambda name: name in _needs([loop]) and name not in _filled(loop),
    )
    inputs = [name for name in _needs(body) if name in own]
    if any(type(values.get(name)) in (list, dict, set) for name in inputs):
        return None  # The tape would not see what the loop puts into it.
    modules = [name for name in inputs if isinstance(values.get(name), nn.Module)]
    given, name = [name for name in inputs if name not in modules], f"{_CALL}_{loop.lineno}"
    returned = "".join(f"{result}, " for result in results)
    lifted: Any = ast.parse(f"def {name}({', '.join([*given, *modules])}): return ({returned})").body[0]
    lifted.body[:0] = body
    call = f"({returned}) = {name}({', '.join([*given, *(f'{module}={module}' for module in modules)])})"
    block[at] = ast.increment_lineno(ast.parse(call).body[0], loop.lineno - 1)
    definition.decorator_list = []
    hosts = [
        item for item in gc.get_referrers(code) if inspect.isfunction(item) and item.__globals__ is frame.f_globals
    ]
    function = FunctionType(_compiled(lifted, code), frame.f_globals)
    return Loop(hosts[0], _compiled(definition, code), function) if hosts else None


def _compiled(definition: ast.FunctionDef, like: CodeType) -> CodeType:
    module = compile(ast.fix_missing_locations(ast.Module([definition], [])), like.co_filename, "exec")
    return next(item for item in module.co_consts if isinstance(item, CodeType) and item.co_name == definition.name)


def _find(block: list[ast.stmt], line: int) -> tuple[list[ast.stmt], int, list[ast.stmt]] | None:
    """The block that holds the loop, its place there, and the statements that run after it."""
    for at, statement in enumerate(block):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            if isinstance(statement, ast.For):
                return block, at, block[at + 1 :]
            for inner in (statement.body, statement.orelse) if isinstance(statement, ast.If) else ():
                if found := _find(inner, line):
                    return found[0], found[1], found[2] + block[at + 1 :]
    return None


def _names(nodes: Sequence[ast.AST], context: Any = ast.expr_context) -> list[str]:
    names = (item for node in nodes for item in ast.walk(node) if isinstance(item, ast.Name))
    return list(dict.fromkeys(name.id for name in names if isinstance(name.ctx, context)))


def _needs(statements: Sequence[ast.stmt]) -> list[str]:
    """The names that they may read before they assign them."""
    needed: list[str] = []
    assigned: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.For):
            inside = [name for name in _needs(statement.body) if name not in _names([statement.target], ast.Store)]
            reads = _names([statement.iter, *statement.orelse]) + inside
        else:
            reads = _names([statement], ast.Load if isinstance(statement, ast.Assign) else ast.expr_context)
        needed += [name for name in reads if name not in assigned]
        assigned.update(_names(statement.targets, ast.Store) if isinstance(statement, ast.Assign) else ())
    return list(dict.fromkeys(needed))


def _filled(loop: ast.stmt) -> list[str]:
    stores = (node for node in ast.walk(loop) if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store))
    return _names([store.value for store in stores])


def _taken_along(before: list[ast.stmt], loop: ast.stmt, values: Mapping[str, Any]) -> dict[str, ast.stmt]:
    """Earlier assignments, by variable, that the lifted loop repeats. The host's own results then go unused."""
    taken: dict[str, ast.stmt] = {}

    def take(name: str, end: int, is_filled: bool) -> bool:
        at = next((at for at in reversed(range(end)) if name in _names([before[at]], ast.Store)), None)
        if at is None or not isinstance(statement := before[at], ast.Assign) or _calls_layer(statement, values):
            return False
        reads = _names([statement.value])
        if {*reads} & {*_names(before[at:], ast.Store)} or name in _names(before[at + 1 :], ast.Store):
            return False
        if not is_filled:
            if not isinstance(values.get(name), torch.Tensor) or values[name].ndim < 4:
                return False
            smaller = [r for r in reads if _elements(values.get(r)) < _elements(values[name]) or take(r, at, False)]
            if smaller != reads:
                return False
        taken[name] = statement
        return True

    for name in _needs([loop]):
        if name in values:
            take(name, len(before), isinstance(values[name], list) or name in _filled(loop))
    kept = [statement for statement in before if statement not in taken.values()]
    first = min((statement.lineno for statement in taken.values()), default=0)
    between = [statement for statement in kept if statement.lineno > first]
    may_write = not all(isinstance(s, ast.Assign) and not _filled(s) for s in between)
    return {} if may_write or {*taken} & {*_names(between)} else taken


def _calls_layer(source: ast.stmt, values: Mapping[str, Any]) -> bool:
    called = [
        node.func.value for node in ast.walk(source) if isinstance(node, ast.Call) and hasattr(node.func, "value")
    ]
    return any(isinstance(owner, ast.Name) and isinstance(values.get(owner.id), nn.Module) for owner in called)


def _elements(item: Any) -> int:
    return item.numel() if isinstance(item, torch.Tensor) else 0


def _cut_joins(after: list[ast.stmt], name: str) -> list[ast.stmt]:
    """Replaces a call such as `torch.stack(name, 1)` with a variable, and returns the assignment of that."""
    joins: list[ast.stmt] = []

    class Cutter(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> ast.AST:
            is_plain = len(_names([*node.args, *node.keywords])) == 1
            if joins or not (is_plain and node.args and isinstance(node.args[0], ast.Name) and node.args[0].id == name):
                return self.generic_visit(node)
            joins.append(ast.copy_location(ast.Assign([ast.Name(_JOINED + name, ast.Store())], node), node))
            return ast.copy_location(ast.Name(_JOINED + name, ast.Load()), node)

    for statement in after:
        Cutter().visit(statement)
    return joins
