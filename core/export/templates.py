"""The templates of an export's generated files."""

import functools
import re
from typing import Any

import jinja2

from kernelgrove.assets import ASSETS


def render(name: str, /, **values: Any) -> str:
    """Values go into Python through the `literal` filter, and into Markdown through `text` or `code`."""
    return _template(name).render(values)


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(literal=repr, text=_markdown_text, code=_markdown_code)
    return environment.from_string((ASSETS / "templates" / f"{name}.jinja").read_text("utf-8"))


def _markdown_text(value: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>|!&~#@]|:(?=//)|(?<=www)\.)", r"\\\1", " ".join(str(value).split()))


def _markdown_code(value: Any) -> str:
    return "`" + " ".join(str(value).replace("`", "'").replace("|", "\\|").split()) + "`"
