"""In a whole network, names the submodules whose weights are read, so that each is looked up only once."""

import operator

from torch import nn
from torch.fx import Node

from kernelgrove.core.tape.graph import ITEM, Notes, Tape, notes

_MANY_WEIGHTS = 48


def name_owners(tape: Tape) -> None:
    weights = [node for node in tape.graph.nodes if node.op == "get_attr" and node.users and ITEM not in node.target]
    steps: dict[str, Node] = {}

    def step(path: str, before: Node) -> Node:
        if path not in steps:
            parent, _, name = path.rpartition(".")
            container = tape.module.get_submodule(parent)
            owner = step(parent, before) if parent else None
            with tape.graph.inserting_before(before):
                if owner is None:
                    steps[path] = tape.graph.create_node("get_attr", name)
                elif isinstance(container, nn.Sequential | nn.ModuleList) and name.isdigit():
                    index = list(container._modules).index(name)
                    steps[path] = tape.graph.call_function(operator.getitem, (owner, index))
                else:
                    steps[path] = tape.graph.call_function(getattr, (owner, name))
            steps[path].meta["notes"] = Notes(hint=name if name.isidentifier() else "layer")
        return steps[path]

    for weight in sorted(weights, key=lambda node: min(node.users)) if len(weights) >= _MANY_WEIGHTS else ():
        if not notes(weight).mutated:
            weight.replace_all_uses_with(step(str(weight.target), min(weight.users)))
    tape.prune()
