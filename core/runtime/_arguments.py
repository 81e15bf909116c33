"""Checks a call's arguments against the ones that were verified."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._generated import Function
from ._values import as_text

Check = Callable[[tuple[Any, ...], dict[str, Any]], str | None]


def argument_check(guards: Mapping[str, Any]) -> Check:
    """A function of `args` and `kwargs` that gives the reason to refuse them, or None. `torch.compile` can trace it."""
    writer = _Writer(guards["free"])
    positional, keywords = guards["args"], guards["kwargs"]
    missing = "".join(f" or {name!r} not in kwargs" for name in keywords)
    form = ", ".join([*(spec["name"] for spec in positional), *(f"{name}=..." for name in keywords)])
    writer.lines.refuse(
        f"len(args) != {len(positional)} or len(kwargs) != {len(keywords)}{missing}",
        f"the arguments are not passed as ({form})",
    )
    for at, spec in enumerate(positional):
        writer.value(f"args[{at}]", spec["name"], spec)
    for name, spec in keywords.items():
        writer.value(f"kwargs[{name!r}]", name, spec)
    return writer.lines.build()


class _Writer:
    def __init__(self, smallest: Mapping[str, int]) -> None:
        self.lines = Function("args, kwargs")
        self._smallest = smallest
        self._sizes: dict[str, str] = {}
        self._shared: dict[int, tuple[str, str]] = {}

    def value(self, expression: str, name: str, spec: Mapping[str, Any]) -> None:
        lines = self.lines
        if "value" in spec:
            value = spec["value"]
            condition = f"{expression} is not {lines.literal(value)}"
            if value is not None and not isinstance(value, bool):
                condition = f"type({expression}) is not {type(value).__name__} or {expression} != {value!r}"
            lines.refuse(condition, f"{name} is not {value!r}")
            return
        value = lines.local(expression)
        if "shape" in spec:
            self._tensor(value, name, spec)
            return
        lines.refuse(f"type({value}).__name__ != {spec['type']!r}", f"{name} is not a {spec['type']}")
        if "text" in spec:
            lines.refuse(f"{lines.name(as_text)}({value}) != {spec['text']!r}", f"{name} is not {spec['text']}")
        if "items" in spec:
            items = spec["items"]
            keys = list(items) if isinstance(items, dict) else range(len(items))
            order = f" or list({value}) != {spec['order']!r}" if "order" in spec else ""
            lines.refuse(f"len({value}) != {len(items)}{order}", f"{name} does not have the verified items")
            for key in keys:
                self.value(f"{value}[{key!r}]", f"{name}[{key!r}]", items[key])

    def _tensor(self, tensor: str, name: str, spec: Mapping[str, Any]) -> None:
        lines, sizes = self.lines, spec["shape"]
        kinds = f"{lines.name(torch.Tensor)} and type({tensor}) is not {lines.name(torch.nn.Parameter)}"
        lines.refuse(f"type({tensor}) is not {kinds}", f"{name} is not a plain tensor")
        lines.refuse(
            f"{tensor}.is_nested or {tensor}.layout is not {lines.name(torch.strided)}", f"{name} is not dense"
        )
        dtype = lines.name(getattr(torch, spec["dtype"]))
        lines.refuse(f"{tensor}.dtype is not {dtype}", f"{name} is not {spec['dtype']}")
        lines.refuse(f"not {lines.attribute(tensor, 'is_' + spec['device'])}", f"{name} is not on {spec['device']}")
        if "shared" in spec:
            first, first_name = self._shared.setdefault(spec["shared"], (tensor, name))
            lines.refuse(f"{tensor} is not {first}", f"{name} is not the same tensor as {first_name}")
        shape = lines.local(f"{tensor}.shape")
        wrong = [f"len({shape}) != {len(sizes)}"]
        for dimension, size in enumerate(sizes):
            if isinstance(size, int) or size in self._sizes:
                wrong.append(f"{shape}[{dimension}] != {self._sizes.get(size) or int(size)}")
            else:
                self._sizes[size] = f"{shape}[{dimension}]"
                wrong.append(f"{shape}[{dimension}] < {int(self._smallest[size])}")
        limits = "".join(f", {size} >= {self._smallest[size]}" for size in dict.fromkeys(sizes) if size in self._sizes)
        lines.refuse(" or ".join(wrong), f"the shape of {name} is not [{', '.join(map(str, sizes))}]{limits}")
        if "strides" not in spec:
            lines.refuse(f"not {tensor}.is_contiguous()", f"{name} is not contiguous")
            return
        strides = lines.local(f"{tensor}.stride()")
        for dimension, factors in enumerate(spec["strides"]):
            if factors is not None:
                product = " * ".join(self._sizes.get(factor) or str(int(factor)) for factor in factors)
                condition = f"{shape}[{dimension}] != 1 and {strides}[{dimension}] != {product}"
                lines.refuse(condition, f"{name} does not have the verified strides")
