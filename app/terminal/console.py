"""Results go to standard output and all else to standard error. Text from users and models stays text."""

import re

from rich.console import Console

results = Console(markup=False, emoji=False, highlight=False)
messages = Console(stderr=True, markup=False, emoji=False, highlight=False)

# Control and direction characters could hide or rewrite what a reviewer sees.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    messages.print(harmless(text), style=style, soft_wrap=True)
