"""Where runs are kept. Nothing here imports torch."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder that holds the database and every run's files."""
    return Path(os.environ.get("KERNELGROVE_HOME") or platformdirs.user_data_dir("kernelgrove")).expanduser().absolute()
