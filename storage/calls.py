"""The part of the store that accounts for calls to a model, so that the cap and paid replies outlive the process."""

from sqlmodel import col, func, select

from kernelgrove.storage.database import Database
from kernelgrove.storage.encoding import Texts
from kernelgrove.storage.records import Reply
from kernelgrove.storage.tables import CallRow


class Calls:
    _database: Database

    def open_call(self, run: str, node: int, step: str, most: float, cap: float) -> int | None:
        """Holds the most that a call can cost. None if that, with what is spent and held, would pass the cap."""
        with self._database.writing() as session:
            taken = session.exec(select(func.total(CallRow.cost + CallRow.held)).where(CallRow.run == run)).one()
            if not taken + most <= cap:
                return None
            session.add(row := CallRow(run=run, node=node, step=step, held=most))
        return row.id

    def close_call(self, call: int, cost: float, held: float = 0, prompt: str = "", reply: str | None = None) -> None:
        with self._database.writing() as session:
            row = session.get_one(CallRow, call)
            row.cost, row.held = cost, held
            if reply is not None:
                texts = Texts(session, row.run)
                row.prompt, row.reply = texts.put(prompt), texts.put(reply)

    def replies(self, run: str) -> list[Reply]:
        """Oldest first."""
        query = select(CallRow).where(CallRow.run == run, col(CallRow.reply).is_not(None)).order_by(col(CallRow.id))
        with self._database.reading() as session:
            texts = Texts(session, run)
            return [
                Reply(row.id, row.node, row.step, texts.get(row.prompt or ""), texts.get(row.reply or ""), row.cost)
                for row in session.exec(query).all()
            ]
