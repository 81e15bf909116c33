"""Plants one fault at a time in the Triton functions of a kernel file."""

import ast
import re
from collections.abc import Iterator

_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult, ast.Mod: ast.FloorDiv}
_STRIDE = re.compile(r"(\w+)_([012])|(outer|middle|inner)_stride")


def mutants(text: str) -> Iterator[tuple[str, str, str]]:
    """The kind of each fault, its place in words, and the file with that fault in it."""
    for function in ast.parse(text).body:
        if isinstance(function, ast.FunctionDef) and "triton.jit" in map(ast.unparse, function.decorator_list):
            for node in (node for statement in function.body for node in ast.walk(statement)):
                for kind, replacement in _faults(node):
                    place = f"line {node.lineno}: `{ast.unparse(node)}` as `{replacement}`"
                    yield kind, place, _replaced(text, node, replacement)


def _faults(node: ast.AST) -> Iterator[tuple[str, str]]:
    text = ast.unparse(node) if isinstance(node, ast.expr | ast.AugAssign) else ""
    match node:
        case ast.BinOp(left, ast.BitAnd(), right):
            yield from (("dropped mask", f"({ast.unparse(side)})") for side in (left, right))
        case ast.Compare(left, [ast.Lt()], [right]):
            yield "dropped mask", f"({ast.unparse(left)} >= 0)"
            yield from (
                ("off by one", f"({ast.unparse(left)} < {ast.unparse(right)} {step})") for step in ("+ 1", "- 1")
            )
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            yield "lost term", f"({ast.unparse(left)})"
            if isinstance(operator, ast.Add | ast.Mult):
                yield "lost term", f"({ast.unparse(right)})"
            yield "wrong operator", f"({ast.unparse(ast.BinOp(left, _OPERATORS[type(operator)](), right))})"
        case ast.AugAssign(target, _, value):
            yield "lost term", "pass"
            yield "lost term", f"{ast.unparse(target)} = {ast.unparse(value)}"
        case ast.Call(ast.Attribute(attr="where"), [_, chosen, _]):
            yield "dropped mask", f"({ast.unparse(chosen)})"
        case ast.Call(ast.Attribute(attr="arange" | "program_id")):
            yield "off by one", f"({text} + 1)"
        case ast.Call(ast.Attribute(attr="sum" | "max" | "exp" | "rsqrt" | "sigmoid")):
            yield from (("narrower accumulator", f"{text}.to(tl.{t}).to(tl.float32)") for t in ("float16", "bfloat16"))
        case ast.Name(name, ast.Load()) if found := _STRIDE.fullmatch(name):
            other = f"{found[1]}_{(int(found[2]) + 1) % 3}" if found[1] else "inner_stride"
            yield "swapped stride", other if other != name else "middle_stride"
        case ast.Constant(float() as value):
            yield "wrong constant", repr(value * 1.01 if value else 1.0)


def _replaced(text: str, node: ast.expr | ast.stmt, replacement: str) -> str:
    lines = text.splitlines(keepends=True)
    before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
    after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
    return before + replacement + after
