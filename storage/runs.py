"""The part of the store that holds runs: their status, trace, measurements and log."""

import hashlib
import json
import secrets
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import cast

from sqlmodel import Session, col, delete, func, select

from kernelgrove import storage
from kernelgrove.core.errors import BadInput, KernelgroveError
from kernelgrove.core.types import Device, Measurement, Result, Run, Settings, Status, Target, Trace
from kernelgrove.storage import liveness
from kernelgrove.storage.database import Database
from kernelgrove.storage.encoding import Texts, decode, encode, moment, storable
from kernelgrove.storage.liveness import ACTIVE, is_alive, this_process
from kernelgrove.storage.records import Event, Request
from kernelgrove.storage.tables import CallRow, EventRow, MeasurementRow, NodeRow, RunRow, TargetRow


class Runs:
    def __init__(self, home: Path | None = None) -> None:
        self.home = home.absolute() if home else storage.home()
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds the user's code and weights.
        except OSError as error:
            raise KernelgroveError(f"Cannot use {self.home}: {error.strerror}. Set KERNELGROVE_HOME.") from error
        self._database = Database(self.home / "kernelgrove.db")

    def create_run(self, settings: Settings) -> Run:
        now = time.time()
        row = RunRow(id=secrets.token_hex(4), settings=encode(settings), status="starting", created=now, heartbeat=now)
        with self._database.writing() as session:
            session.add(row)
        return self.run(row.id)

    def run(self, run: str) -> Run:
        """By its id, or by a prefix that no other run has."""
        found = self._runs(run) if run else []
        if len(found) > 1:
            raise BadInput(f"{len(found)} runs begin with {run!r}. Give more of the id.")
        if not found:
            raise _unknown(run)
        return found[0]

    def runs(self) -> list[Run]:
        """Newest first."""
        return self._runs("")

    def _runs(self, prefix: str) -> list[Run]:
        evaluated = (NodeRow.run == RunRow.id, col(NodeRow.parent).is_not(None), col(NodeRow.outcome).is_not(None))
        query = select(
            RunRow,
            select(func.count()).where(*evaluated).scalar_subquery(),
            select(func.total(CallRow.cost)).where(CallRow.run == RunRow.id).scalar_subquery(),
        ).where(col(RunRow.id).startswith(storable(prefix), autoescape=True))
        with self._database.reading() as session:
            return [_run(*row) for row in session.exec(query.order_by(col(RunRow.created).desc()))]

    def claim(self, run: str) -> None:
        """Makes this process the one that works on the run, unless another is doing so."""
        with self._database.writing() as session:
            row = run_row(session, run)
            if row.owner not in ("", this_process()) and is_alive(row):
                raise BadInput(f"Run {run} is still going in another process. Stop it first.")
            if not is_alive(row):
                row.status, row.message, row.request = "starting", "", None
            row.owner, row.heartbeat = this_process(), time.time()
        threading.Thread(target=self._beat, args=(run,), daemon=True, name="heartbeat").start()

    def _beat(self, run: str) -> None:
        """For readers that cannot see this process, such as the host of its container."""
        while True:
            time.sleep(liveness.SILENCE_SECONDS / 4)
            with suppress(KernelgroveError), self._database.writing() as session:
                row = session.get(RunRow, run)
                if not row or row.status not in ACTIVE or row.owner != this_process():
                    return
                row.heartbeat = time.time()

    def set_status(self, run: str, status: Status, message: str = "") -> None:
        """`starting` leaves the run for another process to claim. Any other status comes from the one that did."""
        with self._database.writing() as session:
            row = run_row(session, run)
            if status not in ACTIVE or not is_alive(row):
                row.request = None
            row.status, row.message, row.heartbeat = status, storable(message), time.time()
            row.owner = "" if status == "starting" else this_process()

    def heartbeat(self, run: str, searched_seconds: float = 0) -> None:
        """Says that this process is at work on the run, and adds to the time that its search has used."""
        with self._database.writing() as session:
            row = run_row(session, run)
            row.owner, row.heartbeat = this_process(), time.time()
            row.searched_seconds += searched_seconds

    def searched_seconds(self, run: str) -> float:
        with self._database.reading() as session:
            return run_row(session, run).searched_seconds

    def request(self, run: str, request: Request) -> None:
        """Asks the run's process to pause, go on or stop. A stop is not taken back."""
        with self._database.writing() as session:
            if (row := run_row(session, run)).request != "stop":
                row.request = request

    def requested(self, run: str) -> Request | None:
        with self._database.reading() as session:
            return cast(Request | None, run_row(session, run).request)

    def delete_run(self, run: str) -> None:
        with self._database.writing() as session:
            if is_alive(row := run_row(session, run)):
                raise BadInput(f"Run {run} is still going. Stop it before you delete it.")
            shutil.rmtree(self.run_folder(run))
            session.delete(row)
        self._database.shrink()

    def run_folder(self, run: str) -> Path:
        with self._database.reading() as session:
            folder = self.home / "runs" / run_row(session, run).id
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def set_settings(self, run: str, settings: Settings) -> None:
        with self._database.writing() as session:
            run_row(session, run).settings = encode(settings)

    def set_trace(self, run: str, trace: Trace) -> None:
        with self._database.writing() as session:
            row = run_row(session, run)
            row.trace, row.device = Texts(session, run).put(encode(trace)), encode(trace.device)
            session.exec(delete(TargetRow).where(col(TargetRow.run) == run))
            for target in trace.targets:
                session.add(TargetRow(run=run, name=target.name, computation=_computation(target, trace.device)))

    def trace(self, run: str) -> Trace | None:
        with self._database.reading() as session:
            key = run_row(session, run).trace
            return decode(Trace, Texts(session, run).get(key)) if key else None

    def like_targets(self, run: str, target: str) -> list[tuple[str, str]]:
        """Run and name of each target of another run that does the same computation on the same card, newest first."""
        own = select(TargetRow.computation).where(TargetRow.run == run, TargetRow.name == target).correlate(None)
        query = select(TargetRow.run, TargetRow.name).join(RunRow).order_by(col(RunRow.created).desc())
        with self._database.reading() as session:
            rows = session.exec(query.where(col(TargetRow.computation).in_(own), TargetRow.run != run))
            return [(other, name) for other, name in rows]

    def set_measurement(self, run: str, measurement: Measurement) -> None:
        """Replaces any of the same name."""
        with self._database.writing() as session:
            session.merge(
                MeasurementRow(run=run, name=measurement.name, at=time.time(), measurement=encode(measurement))
            )

    def measurements(self, run: str) -> tuple[Measurement, ...]:
        query = select(MeasurementRow.measurement).where(MeasurementRow.run == run).order_by(col(MeasurementRow.at))
        with self._database.reading() as session:
            return tuple(decode(Measurement, text) for text in session.exec(query))

    def set_result(self, run: str, result: Result) -> None:
        with self._database.writing() as session:
            run_row(session, run).result = encode(result)

    def log(self, run: str, text: str) -> None:
        with self._database.writing() as session:
            session.add(EventRow(run=run, at=time.time(), text=storable(text)))

    def events(self, run: str, after: int = 0) -> list[Event]:
        """Oldest first, from the one after the event with this id."""
        query = select(EventRow).where(EventRow.run == run, EventRow.id > after).order_by(col(EventRow.id))
        with self._database.reading() as session:
            return [Event(row.id, moment(row.at), row.text) for row in session.exec(query)]


def run_row(session: Session, run: str) -> RunRow:
    if row := session.get(RunRow, storable(run)):
        return row
    raise _unknown(run)


def _unknown(run: str) -> BadInput:
    return BadInput(f"There is no run {run!r}. `kernelgrove runs` lists them.")


def _computation(target: Target, device: Device) -> str:
    return hashlib.sha256(json.dumps([target.source, device.label, *["training"] * target.trains]).encode()).hexdigest()


def _run(row: RunRow, candidates: int, cost: float) -> Run:
    return Run(
        id=row.id,
        settings=decode(Settings, row.settings),
        status="interrupted" if row.status in ACTIVE and not is_alive(row) else cast(Status, row.status),
        created=moment(row.created),
        message=row.message,
        device=decode(Device, row.device) if row.device else None,
        candidates=candidates,
        cost=cost,
        result=decode(Result, row.result) if row.result else None,
    )
