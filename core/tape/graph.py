"""The tape's graph, what is known of each step, and the edits that entries make to it."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any, Literal

import torch
from torch import nn
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kernelgrove.core.recording import Call

_SYNONYMS = {
    "truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg",
    "concat": "cat", "concatenate": "cat", "bmm": "matmul", "swapaxes": "transpose", "view": "reshape",
    "linalg_vector_norm": "norm", "linalg_norm": "norm", "special_expit": "sigmoid", "special_erf": "erf",
}  # fmt: skip
CASTS = frozenset({"to", "float", "half", "bfloat16", "double", "type", "type_as"})
ITEM = ".."
"""In a path, it parts a dict, list or tuple that a module holds from the `repr` of a key."""


class Untapeable(Exception):
    """The module does something that straight-line code cannot repeat."""


@dataclass(eq=False)
class Scope:
    """One call of a submodule. While no entry touches it, it is printed as that call."""

    path: str
    args: Any
    kwargs: Any
    result: Any = None
    touched: bool = False


@dataclass
class Notes:
    """What is known of one step."""

    value: Any = None
    """In the first call."""
    sizes: list[Any] = field(default_factory=list)
    """For each call, a tensor's shape or an integer's value."""
    name: str = ""
    """The variable that the model's source assigns it to."""
    hint: str = ""
    """A name to fall back on, such as that of a parameter that received it."""
    scopes: tuple[Scope, ...] = ()
    effect: Literal["", "write", "call", "guard"] = ""
    """It writes in place, calls into an object such as a cache, or must be true."""
    opaque: bool = False
    """It comes straight from an object that the tape does not enter."""
    guarded: bool = False
    """It is such a tensor, and guards on the tape hold its dtype and rank."""
    moving: bool = False
    """It may differ from one call, or one module, to the next."""
    uncertain: bool = False
    """Its sizes may follow a rule that no recorded call shows."""
    mutated: bool = False
    """Its memory is written in place at some point, so it must not be moved, merged or fused."""
    restrided: bool = False
    """A rewrite may have changed its strides."""
    was_write: bool = False
    """The model wrote it in place, and the tape does not."""
    successor: Any = None
    """The step or the constant that took its place."""


@dataclass(frozen=True)
class Kernel:
    """A function in a candidate's `kernels` package. The tape names it and never runs it."""

    module: str
    name: str
    alias: str = ""
    """What the candidate calls it, if a parameter has its name."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{self.name} is printed, not run")

    @property
    def __name__(self) -> str:
        return self.alias or self.name


@dataclass(frozen=True)
class Piece:
    """A function of the model that is one step: a method of the submodule at `path`, or a global of its `forward`."""

    path: str
    name: str
    is_global: bool = False
    line: int = 0
    """Where it starts, if it is only a loop inside that function. A candidate has no way to call such a piece."""
    function: Any = field(default=None, compare=False)
    operators: frozenset[str] = field(default=frozenset(), compare=False)
    """Those that it applies to floating-point tensors."""
    constants: frozenset[float] = field(default=frozenset(), compare=False)
    clamps: frozenset[tuple[Any, Any]] = field(default=frozenset(), compare=False)
    """The bounds of each `clamp` of floating-point values. An infinite one is None."""
    reach: int = field(default=0, compare=False)
    """The largest count that it names and that is no size of its tensors: a capacity, a window or a period, perhaps."""
    weights: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)
    """Those that it reads without being given them, by path."""
    unread: frozenset[int] = field(default=frozenset(), compare=False)
    """The ids of the tensors that it is given only for their shape, dtype or device."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    @property
    def __name__(self) -> str:
        return "piece"


def size(tensor: torch.Tensor, dim: int) -> int:
    return tensor.shape[dim]


def require(condition: Any) -> None:
    """Marks a condition that held when the tape was recorded, and must hold again."""


def notes(node: Node) -> Notes:
    return node.meta["notes"]


def value(node: Any) -> Any:
    return notes(node).value if isinstance(node, Node) else node


def only_user(node: Node) -> Node | None:
    return readers[0] if len(readers := users(node)) == 1 else None


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def is_weight(node: Any) -> bool:
    return is_tensor(node) and node.op == "get_attr" and ITEM not in node.target


def op(node: Any) -> str:
    """One name for an operator, whether it was written as a function, a method or a sign."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method") or notes(node).opaque:
        return ""
    if isinstance(node.target, Kernel):
        return f"kernels.{node.target.name}"
    return plain_name(node.target if isinstance(node.target, str) else node.target.__name__)


def plain_name(name: str) -> str:
    return _SYNONYMS.get(name, name)


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def alike(a: Any, b: Any) -> bool:
    """Whether both are tensors with the same dtype, and the same shape in every call."""
    return is_tensor(a) and is_tensor(b) and value(a).dtype == value(b).dtype and notes(a).sizes == notes(b).sizes


def nodes_in(structure: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(structure, found.append)
    return found


def ancestors(node: Node, through: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """The node and all that it is computed from, looking behind a node only if `through` allows."""
    found, pending = {node}, [node]
    while pending:
        if through(step := pending.pop()):
            new = set(step.all_input_nodes) - found
            found |= new
            pending += new
    return found


def users(node: Node) -> list[Node]:
    """The steps that read its data."""
    return [user for user in node.users if user.target is not size]


@dataclass
class Tape:
    module: nn.Module
    signature: Signature
    graph: Graph = field(default_factory=Graph)
    free: bool = False
    """Whether any size of its arguments is free."""
    preparations: list[Node] = field(default_factory=list)
    """Steps that belong in `prepare`."""
    rewrites: int = 0
    call: Call | None = None
    """The one that it holds."""
    result_class: str = ""
    """The name that `forward` knows its result's dataclass by. The tape's own result is then a dict of the fields."""

    def find(self, *ops: str) -> Iterator[Node]:
        """The steps with one of these operators, leaving out those that are removed on the way."""
        for node in [node for node in self.graph.nodes if op(node) in ops]:
            self.prune()
            if not node._erased:
                yield node
        self.prune()

    def add(self, before: Node, target: Any, *args: Any, like: Any = None, **kwargs: Any) -> Node:
        """Inserts a call of a function, or of a method by name. Without `like`, its value is found by running it."""
        with self.graph.inserting_before(before):
            kind = "call_method" if isinstance(target, str) else "call_function"
            node = self.graph.create_node(kind, target, args, kwargs)
        if like is not None:
            node.meta["notes"] = Notes(value(like), notes(like).sizes if isinstance(like, Node) else [])
        else:
            node.meta["notes"] = Notes(None if isinstance(target, Kernel) else run(node, value))
        return node

    def item(self, before: Node, source: Node, index: int, like: Node) -> Node:
        return self.add(before, operator.getitem, source, index, like=like)

    def guard(self, before: Node, condition: Node) -> Node:
        node = self.add(before, require, condition)
        notes(node).effect = "guard"
        return node

    def replace(self, old: Node, new: Node, swallowed: Iterable[Node] = ()) -> None:
        """Makes `new` stand for `old`. `swallowed` are the other steps whose work it takes over."""
        for node in (old, *swallowed):
            for scope in notes(node).scopes:
                scope.touched = True
        self.forward_uses(old, new)
        self.rewrites += 1

    def forward_uses(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new, lambda user: user is not new)
        notes(old).successor = new
        notes(new).name, notes(new).hint = notes(new).name or notes(old).name, notes(new).hint or notes(old).hint

    def merge_repeats(self, among: Callable[[Node], bool]) -> None:
        """Of these steps, the first stands for each later one with the same operator and arguments."""
        seen: dict[str, Node] = {}
        for node in filter(among, list(self.graph.nodes)):
            key = repr((op(node), map_arg((node.args, node.kwargs), str)))
            if (first := seen.setdefault(key, node)) is not node:
                self.forward_uses(node, first)
                self.graph.erase_node(node)

    def prune(self) -> None:
        for node in reversed(list(self.graph.nodes)):
            kept = notes(node).effect or node.op in ("placeholder", "output") or node in self.preparations
            if not node.users and not kept:
                self.graph.erase_node(node)


def run(node: Node, read: Callable[[Node], Any]) -> Any:
    """Runs one step on the values that `read` gives for its inputs."""
    args, kwargs = map_arg((node.args, node.kwargs), read)
    return call(node.target, args, kwargs)


def call(target: Any, args: Any, kwargs: Any) -> Any:
    return getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
