"""The whole-model check, as the run's process drives it. Expected values stay in files that no plan's worker reads."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from kernelgrove.core.types import Verdict
from kernelgrove.profiling.model.field import Entrant, Field
from kernelgrove.profiling.workers import WorkerFailed

T = TypeVar("T")
_JOBS = "kernelgrove.profiling.model"
_SECONDS = 1800
_WIDE_COPIES = 3


@dataclass(frozen=True)
class Character:
    """What the reference found out about the workload. It holds no value."""

    cases: tuple[str, ...]
    """The inputs, by name. The timed one is first."""
    own_loop: bool
    """Whether `run` picks tokens in a loop of its own."""
    remarks: str
    """Why comparing outputs tells less than usual, if it does."""
    calls_generate: bool = False
    """Whether it generates through Transformers."""


class ModelCheck:
    """Its methods raise `WorkerFailed` when a process fails."""

    def __init__(self, field: Field, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._field, self._folder = field, folder
        self._making = threading.Lock()
        self._reference = folder / "reference.pt"

    def character(self) -> Character:
        """Runs the reference, once for a run however often that is resumed."""
        with self._making:
            return self._character()

    def _character(self) -> Character:
        file, form = self._folder / "character.json", TypeAdapter(Character)
        if not file.exists():
            field = self._field
            field.make_room(_WIDE_COPIES)
            job = f"{_JOBS}.reference:make_reference_beside_the_search"
            arguments = field.snapshot, field.device, self._reference
            try:
                found = self._run(job, Character, *arguments, True)
            except WorkerFailed:  # The order of the input's values may matter, and on a GPU a bad index is fatal.
                found = self._run(job, Character, *arguments, False)
            (draft := file.with_suffix(".draft")).write_bytes(form.dump_json(found))
            draft.replace(file)
        return form.validate_json(file.read_bytes())

    def calibrate(self, stock: Entrant) -> Verdict:
        """Judges a stock mode, and allows later plans as much error. Other sizes would make it compile again."""
        character = self.character()
        names = [name for name in character.cases if name.startswith(character.cases[0])]
        file = self._folder / f"stock-{stock.mode}.safetensors"
        return self._judge(self._field.fetch(stock, "outputs", file, names, character.own_loop, 1), names, ())

    def outputs(self, entrant: Entrant, repeats: int = 1) -> Verdict:
        """Judges the model's output on every input."""
        character, file = self.character(), self._folder / "plan.safetensors"
        try:
            self._field.fetch(entrant, "outputs", file, character.cases, character.own_loop, repeats)
            verdict = self._judge(file, character.cases, sorted(self._folder.glob("stock-*.safetensors")))
        finally:
            file.unlink(missing_ok=True)
        return replace(verdict, reason=f"{character.remarks} {verdict.reason}".strip())

    def calls(self, entrant: Entrant, paths: Sequence[str]) -> Verdict:
        """Judges each call of these modules inside the running model, which must be neither compiled nor a graph."""
        character, field, file = self.character(), self._field, self._folder / "calls.safetensors"
        if not paths:
            return Verdict(True, "")
        verdicts = []
        # Where the outputs can be compared, that covers the other inputs.
        for case in character.cases if character.remarks else character.cases[:1]:
            arguments = (case, paths, character.own_loop)
            try:
                field.fetch(entrant, "calls", file, *arguments)
                field.make_room(2)
                with field.turn():
                    job, model = f"{_JOBS}.calls:judge_calls", (field.snapshot, field.device)
                    verdicts.append(self._run(job, Verdict, *model, file, *arguments))
            finally:
                file.unlink(missing_ok=True)
            if not verdicts[-1].accepted:
                return verdicts[-1]
        return verdicts[0]

    def _judge(self, file: Path, names: Sequence[str], stock: Sequence[Path]) -> Verdict:
        job = f"{_JOBS}.reference:judge_outputs"
        return self._run(job, Verdict, self._reference, file, stock, names)

    def _run(self, job: str, result: type[T], *args: Any) -> T:
        with self._field.open() as worker:
            return worker.call(job, result, *args, timeout=_SECONDS)
