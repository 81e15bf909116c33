"""The example that ships with the package: the store of one real run, to be looked at on any machine."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from kernelgrove.assets import ASSETS
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Run, Settings
from kernelgrove.search import launch
from kernelgrove.search.profiles import profile_now
from kernelgrove.search.run import execute
from kernelgrove.storage.store import Store

EXAMPLE = ASSETS / "recordings" / "example.zip"
_DATABASE = "kernelgrove.db"


def record(settings: Settings, file: Path = EXAMPLE) -> Run:
    """Does a whole run in a store of its own. On a GPU, each winner and its parent must get a profile."""
    with tempfile.TemporaryDirectory() as home:
        store = Store(Path(home))
        run = execute(store, store.create_run(launch.checked(settings)).id)
        if not (run.result and run.device):
            raise KernelgroveError(f"The run is {run.status}, so the example was left as it is.")
        for winner in map(store.node, run.result.plan.winners if run.device.is_gpu else ()):
            profile_now(store, winner)
            if (parent := store.node(winner.parent or winner.id)).evaluation and parent.evaluation.timing:
                profile_now(store, parent)
        pack(store, file)
    return run


def pack(store: Store, file: Path) -> None:
    """The database and the runs' small JSON files. Weights and recorded calls stay behind."""
    with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(store.home / _DATABASE)) as database:
        database.execute("VACUUM INTO ?", [str(copy := Path(folder, _DATABASE))])
        with ZipFile(file, "w", ZIP_DEFLATED) as archive:
            archive.write(copy, _DATABASE)
            for small in store.home.glob("runs/*/*.json"):
                archive.write(small, small.relative_to(store.home))


def unpack(file: Path, folder: Path) -> Store:
    shutil.unpack_archive(file, folder)
    return Store(folder)
