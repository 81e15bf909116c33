"""Folds the steps of submodules that no entry touched back into calls of them."""

import operator
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from kernelgrove.core.tape.graph import Notes, Scope, Tape, is_tensor, nodes_in, notes, value


def fold_submodules(tape: Tape) -> None:
    scopes = dict.fromkeys(scope for node in tape.graph.nodes for scope in notes(node).scopes)  # Outer ones first.
    for scope in scopes:
        if not scope.touched:
            _fold(tape, scope)


def _current(node: Any) -> Any:
    while isinstance(node, Node) and notes(node).successor is not None:
        node = notes(node).successor
    return node


def _fold(tape: Tape, scope: Scope) -> None:
    steps = [node for node in tape.graph.nodes if scope in notes(node).scopes]
    inside = [node for node in steps if is_tensor(node) or isinstance(value(node), tuple)]
    args, kwargs = map_arg((scope.args, scope.kwargs), _current)
    results = scope.result if isinstance(scope.result, tuple | list) else (scope.result,)
    escaping = [node for node in inside if any(user not in inside for user in node.users)]
    if (
        not escaping
        or any(notes(node).effect in ("write", "call") or notes(node).mutated for node in steps)
        or any(node._erased or node in inside for node in nodes_in((args, kwargs)))
        or any(node not in results for node in escaping)
        or any(user in steps for node in escaping for user in node.users if user not in inside)
        or _writes_in_place(tape, scope)
    ):
        return
    with tape.graph.inserting_after(inside[-1]):
        called = tape.graph.call_module(scope.path, args, kwargs)
    called.meta["notes"] = Notes(map_arg(scope.result, value))
    after = called.next
    for node in escaping:
        whole = node is scope.result
        new = called if whole else tape.add(after, operator.getitem, called, results.index(node), like=node)
        node.replace_all_uses_with(new, lambda user: user not in inside)
        notes(node).successor, notes(new).name, notes(new).hint = new, notes(node).name, notes(node).hint
    tape.prune()


def _writes_in_place(tape: Tape, scope: Scope) -> bool:
    """The tape has undone such a write, and a rewrite may since have given the written tensor other readers."""
    given = {value(node).untyped_storage()._cdata for node in nodes_in((scope.args, scope.kwargs)) if is_tensor(node)}
    steps = [node for node in tape.graph.nodes if scope in notes(node).scopes]
    return any(notes(node).was_write and value(node).untyped_storage()._cdata in given for node in steps)
