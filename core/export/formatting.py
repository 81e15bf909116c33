"""Formats generated Python as a person's tools would."""

import subprocess

from ruff import find_ruff_bin


def formatted(source: str) -> str:
    command = [find_ruff_bin(), "format", "--isolated", "--no-cache", "--line-length", "120", "-"]
    return subprocess.run(command, input=source, capture_output=True, encoding="utf-8", check=True).stdout
