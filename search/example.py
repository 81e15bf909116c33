"""The example that ships with the package: the store of one real run, to be looked at on any machine."""

import gzip
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from kernelgrove.assets import ASSETS
from kernelgrove.core.errors import KernelgroveError
from kernelgrove.core.types import Run, Settings
from kernelgrove.search import launch
from kernelgrove.search.profiles import profile_now
from kernelgrove.storage.store import Store

EXAMPLE = ASSETS / "recordings" / "example.db.gz"
_DATABASE = "kernelgrove.db"


def record(settings: Settings, file: Path = EXAMPLE) -> Run:
    """Does a whole run in a store of its own. On a GPU, each winner and its parent must get a profile."""
    from kernelgrove.search.run import execute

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
    with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(store.home / _DATABASE)) as database:
        database.execute("VACUUM INTO ?", [str(copy := Path(folder, _DATABASE))])
        file.write_bytes(gzip.compress(copy.read_bytes()))


def unpack(file: Path, folder: Path) -> Store:
    """It has no weights or recorded calls, so its run cannot go on."""
    (folder / _DATABASE).write_bytes(gzip.decompress(file.read_bytes()))
    return Store(folder)
