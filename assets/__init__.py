"""Files that ship with the package: prompts, export templates and demo workloads."""

from pathlib import Path

ASSETS = Path(__file__).parent
