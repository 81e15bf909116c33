"""Writes the steps of a tape as statements: which values get a name, and which are written where they are used."""

import ast
import builtins
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from torch.fx import Node

from kernelgrove.core.tape.graph import Tape, Untapeable, is_tensor, nodes_in, notes, op, size, users, value
from kernelgrove.core.tape.scratch import is_scratch_write
from kernelgrove.core.tape.sizes import is_argument
from kernelgrove.core.tape.spelling import FUNCTION_BESIDE, Speller, is_literal

_LONGEST_INLINE = 60
_OTHER_REPLY = "a cache gave a tensor of another dtype or rank than was verified"
_RESULTS = {"getitem": "part", "out": "projected", "linear": "projected", "add": "total", "gated": "hidden"}
_RESHAPES = ("reshape", "transpose", "permute", "unsqueeze", "contiguous", "to", "getitem")
_DIMENSIONS = {2: ("batch", "width"), 3: ("batch", "length", "width"), 4: ("batch", "channels", "height", "width")}


class Body:
    def __init__(self, tape: Tape, reserved: Iterable[str], device: ast.expr | None) -> None:
        self.tape = tape
        self.lines: list[str] = []
        # A shape is unpacked into one name for each dimension, and a rewrite may have left two reads of it.
        tape.merge_repeats(lambda node: node.target is size)
        self._nodes: list[Node] = list(tape.graph.nodes)
        self._place = {node: at for at, node in enumerate(self._nodes)}
        self._spelled: dict[Node, ast.expr] = {}
        self._speller = Speller(tape.module, self._spelled.__getitem__, device)
        self._resumes = any(notes(node).effect == "guard" or _is_unchecked(node) for node in self._nodes)
        self._reserved = {*reserved, *dir(builtins), *(tape.signature.parameters if self._resumes else ())}
        self._reserved |= {name.id for name in ast.walk(device) if isinstance(name, ast.Name)} if device else set()
        self._holders: dict[str, Node] = {str(node.target): node for node in self._nodes if node.op == "placeholder"}
        self._conditions: list[ast.expr] = []
        self._replies: list[Node] = []
        self._done: list[Node] = []
        for node in self._nodes:
            if node not in self._spelled:
                self._write(node)

    def _write(self, node: Node) -> None:
        effect = notes(node).effect
        if effect == "guard":
            self._conditions.append(self._speller.value(node.args[0]))
            return
        if node.op == "output":
            self._emit(f"return {self._result(node.args[0])}")
            return
        spelled = self._speller.step(node)
        if node.target in (operator.setitem, setattr):
            self._emit(f"{ast.unparse(spelled)} = {ast.unparse(self._speller.value(node.args[2]))}")
        elif node.target is size and is_argument(node.all_input_nodes[0]):
            self._unpack_shape(node.all_input_nodes[0])
        elif self._is_inline(node, spelled):
            self._spelled[node] = spelled
        elif not node.users and not (effect == "call" and self._resumes):
            self._emit(ast.unparse(spelled))
        else:
            self._assign(node, spelled)
        if (effect or notes(node).opaque) and not is_scratch_write(node):
            self._done.append(node)

    def _result(self, result: Any) -> str:
        if not self.tape.result_class:
            return ast.unparse(self._speller.value(result))
        if self.tape.result_class == "OrderedDict":
            return f"OrderedDict({ast.unparse(self._speller.value(result))})"
        fields = ", ".join(f"{name}={ast.unparse(self._speller.value(item))}" for name, item in result.items())
        return f"{FUNCTION_BESIDE.name}(self, {self.tape.result_class!r})({fields})"

    def _is_inline(self, node: Node, spelled: ast.expr) -> bool:
        facts = notes(node)
        if node.op in ("placeholder", "get_attr") or (is_argument(node) and len(users(node)) < 2):
            return True
        if facts.effect or facts.opaque or any(notes(n).mutated for n in (node, *node.all_input_nodes)):
            return False
        if node.target is size or type(value(node)) is bool:
            return True
        uses = sum(nodes_in((user.args, user.kwargs)).count(node) for user in node.users)
        short = len(ast.unparse(spelled)) <= _LONGEST_INLINE
        is_returned = [user.op for user in node.users] == ["output"] and node.next.op == "output"
        return uses == 1 and (is_returned or (short and not facts.name)) and not self._parts(node)

    def _parts(self, node: Node) -> dict[int, Node]:
        """The items of a tuple that is only ever taken apart."""
        picks = [(user.args[1], user) for user in node.users if user.target is operator.getitem]
        parts = {index: user for index, user in picks if isinstance(index, int)}
        return parts if isinstance(value(node), tuple) and len(parts) == len(node.users) > 1 else {}

    def _assign(self, node: Node, spelled: ast.expr) -> None:
        text, parts = ast.unparse(spelled), self._parts(node)
        self._flush()
        targets = []
        if parts:
            names = [self._name(parts[i], node) if i in parts else "_" for i in range(len(value(node)))]
            targets.append(", ".join(names))
        if not parts or (notes(node).effect == "call" and self._resumes):
            targets.append(self._name(node, node))
        self._emit(" = ".join([*targets, text]))
        self._replies = list(filter(_is_unchecked, (node, *parts.values())))

    def _unpack_shape(self, tensor: Node) -> None:
        reads = {user.args[1]: user for user in tensor.users if user.target is size}
        usual = _DIMENSIONS.get(value(tensor).ndim, ())
        for dim, read in reads.items():
            notes(read).hint = usual[dim] if usual else "size"  # type: ignore[index]
        shape = f"{ast.unparse(self._spelled[tensor])}.shape"
        self._flush()
        names = [self._name(reads[dim], None) if dim in reads else "_" for dim in range(value(tensor).ndim)]
        if len(reads) == 1:
            self._emit(f"{max(names, key=lambda name: name != '_')} = {shape}[{next(iter(reads))}]")
        else:
            self._emit(f"{', '.join(names)} = {shape}")

    def _name(self, node: Node, at: Node | None) -> str:
        """The source's own name if it is free. A name is free once its holder is not needed after the step `at`."""
        facts, first = notes(node), node.all_input_nodes[:1]
        same_kind = first and is_tensor(node) and is_tensor(first[0]) and op(node) in _RESHAPES
        inherited = ast.unparse(self._spelled[first[0]]) if same_kind else ""
        own = str(node.target).rpartition(".")[2] if node.op == "call_module" else op(node).removeprefix("kernels.")
        fallback = _RESULTS.get(own) or f"{own or node.target}".removesuffix("_out") + "_out"
        choices = [name for name in (facts.name, inherited, facts.hint) if name.isidentifier()]
        choices = choices or [fallback if fallback.isidentifier() else "result"]
        for name in itertools.chain(choices, (f"{choices[0]}_{n}" for n in itertools.count(2))):
            holder = self._holders.get(name)
            if name not in self._reserved and (holder is None or (at and self._last_use(holder) <= self._place[at])):
                break
        self._holders[name], self._spelled[node] = node, ast.Name(name)
        if notes(node).effect == "call":
            self._reserved.add(name)
        return name

    def _last_use(self, node: Node) -> int:
        """A value that was written into another expression lives as long as that one does."""
        later = [self._place[node]]
        for user in node.users:
            carried = not isinstance(self._spelled.get(user, ast.Name("")), ast.Name)
            later.append(self._last_use(user) if carried else self._place[user])
        return max(later)

    def _emit(self, line: str) -> None:
        self._flush()
        self.lines.append(line)

    def _flush(self) -> None:
        """Writes the guards that could not be checked beforehand. If one fails, the original code takes over."""
        replies = [(ast.unparse(self._spelled[node]), value(node)) for node in self._replies]
        tests = [f"{name}.dtype == {real.dtype} and {name}.ndim == {real.ndim}" for name, real in replies]
        if tests := tests + list(map(ast.unparse, self._conditions)):
            try:
                otherwise = f"return type(self).forward({self._arguments()})"
            except Untapeable:
                if self._conditions:
                    raise
                otherwise = f"raise TypeError({_OTHER_REPLY!r})"
            self.lines += [f"if not ({' and '.join(tests)}):", f"    {otherwise}"]
        self._conditions, self._replies = [], []

    def _arguments(self) -> str:
        replies: dict[str, list[str]] = {}
        last = max((at for at, node in enumerate(self._done) if notes(node).effect), default=-1)
        for node in self._done[: last + 1]:
            root = node
            while notes(root).opaque:
                root = root.all_input_nodes[0]
            if root.op != "placeholder" or is_tensor(root) or not _can_repeat(node):
                raise Untapeable("it takes a decision after a change that cannot be repeated")
            if notes(node).effect == "call":
                replies.setdefault(str(root.target), []).append(ast.unparse(self._spelled[node]))
        parts = ["self"]
        for name, parameter in self.tape.signature.parameters.items():
            text = f"Replayed({name}, [{', '.join(replies[name])}])" if name in replies else name
            prefix = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": f"{name}="}
            parts.append(prefix.get(parameter.kind.name, "") + text)
        return ", ".join(parts)


def _is_unchecked(node: Node) -> bool:
    """A tensor from an object, whose dtype and rank the tape took for fixed. A guard there would hinder entries."""
    return notes(node).opaque and is_tensor(node) and bool(node.users) and not notes(node).guarded


def _can_repeat(use: Node) -> bool:
    """Whether a use of an object gives the same again, though the object has changed since. Calls are replayed."""
    is_item = use.target is operator.getitem and isinstance(value(use.args[0]), tuple)
    is_object = not (is_literal(value(use)) or is_tensor(use) or isinstance(value(use), tuple))
    return bool(notes(use).effect) or is_item or is_object
