"""The shapes of Claude's replies. They are validated here, since some servers ignore the schema that is sent."""

import json
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from kernelgrove.core.errors import BadInput
from kernelgrove.search.proposers.claude.options import in_words

T = TypeVar("T", bound=BaseModel)


class Idea(BaseModel):
    title: str
    plan: str


class File(BaseModel):
    name: str
    text: str


class Code(BaseModel):
    change: str
    source: str
    kernels: list[File]


def parse(shape: type[T], text: str) -> T:
    """The first JSON object of this shape in the text, which may have words or a code fence around it."""
    fault = "The reply holds no JSON object."
    start = text.find("{")
    while start >= 0:
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start)
            return shape.model_validate(value)
        except ValidationError as error:
            fault = f"The reply does not have the fields asked for. {in_words(error)}"
        except (ValueError, RecursionError):
            end = start + 1
        start = text.find("{", end)
    raise BadInput(fault)
