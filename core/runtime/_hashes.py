"""Two hashes of a function. Its bytecode needs no source file, and its source is alike in every Python version."""

import ast
import functools
import hashlib
import linecache
import sys
from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from ._values import as_text

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_NO_EFFECT = ("annotation", "returns", "type_comment", "kind", "ctx")


def hashes(functions: Mapping[FunctionType, list[str]], text: Callable[[CodeType], str | None]) -> dict[str, str]:
    """One hash for each qualified name. It is empty where `text` has none."""
    parts: dict[str, set[str | None]] = {}
    for function, constants in functions.items():
        body = text(function.__code__)
        parts.setdefault(function.__code__.co_qualname, set()).add(body and body + as_text(set(constants)))
    return {
        name: "" if None in texts else hashlib.sha256(as_text(texts).encode()).hexdigest()[:16]
        for name, texts in sorted(parts.items())
    }


def bytecode(code: CodeType) -> str:
    constants = [bytecode(item) if isinstance(item, CodeType) else _constant(item) for item in code.co_consts]
    shape = code.co_argcount, code.co_kwonlyargcount, code.co_varnames, code.co_freevars, code.co_names
    return repr((sys.implementation.cache_tag, code.co_code, code.co_exceptiontable, shape, constants))


def _constant(value: Any) -> str:
    return as_text(value) if isinstance(value, frozenset) else repr(value)


def source(code: CodeType) -> str | None:
    """Without comments, docstrings, annotations or formatting."""
    found = _definitions("".join(linecache.getlines(code.co_filename))).get((code.co_firstlineno, code.co_name))
    return repr(_essence(found)) if found else None


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[int, str], list[ast.AST]]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # The file has been edited since it was imported.
        return {}
    found: dict[tuple[int, str], list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((line, getattr(node, "name", "<lambda>")), []).append(node)
    return found


def _essence(node: Any) -> Any:
    if isinstance(node, list):
        return [_essence(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _NO_EFFECT]
    return type(node).__name__, [(name, _essence(value)) for name, value in fields if value not in (None, [])]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
