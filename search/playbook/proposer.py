"""Edits from the playbook: first every entry that matches, then that recipe with one entry dropped or put back."""

from collections.abc import Iterator

from kernelgrove.core.types import Edit, Target
from kernelgrove.profiling.workers import RunsJobs
from kernelgrove.search.playbook.fitter import Fitted, Fitter, is_fit
from kernelgrove.search.proposers.base import Brief

Recipe = tuple[str, ...]
_SECONDS = 120


class Playbook:
    name = "playbook"

    def __init__(self, workers: RunsJobs, fitter: Fitter | None = None) -> None:
        self._workers, self._fitter = workers, fitter
        self._edits: dict[tuple[str, Recipe | None], Edit | None] = {}

    def propose(self, brief: Brief) -> Edit | None:
        language = "triton" if brief.device.is_gpu else "cpp"
        if not (everything := self._edit(brief.target, language, None, {})):
            return None
        # A recalled edit may have this recipe too, but printed for other sizes, or with older kernels.
        digests = {node.edit.candidate.digest for node in brief.tried}
        if brief.parent.parent is None and everything.candidate.digest not in digests:
            return everything
        tried = {node.edit.recipe for node in brief.tried}
        # With default knobs, a neighbour of fitted code would lose whatever its entry is worth.
        fitted = self._fitter.fitted.copy() if self._fitter and any(is_fit(node.edit) for node in brief.path) else {}
        for recipe, title in _neighbours(brief, everything):
            if recipe not in tried:
                edit = everything if recipe == everything.recipe else self._edit(brief.target, language, recipe, fitted)
                if edit and edit.recipe not in tried:
                    return Edit(edit.candidate, edit.author, title or edit.title, edit.reason, edit.recipe)
        return None

    def _edit(self, target: Target, language: str, recipe: Recipe | None, fitted: Fitted) -> Edit | None:
        if (key := (target.name, recipe)) not in self._edits:
            job = "kernelgrove.search.playbook.rewrite:rewrite_file"
            self._edits[key] = None  # If the job fails, it is not asked again.
            arguments = target.recording, language, recipe, fitted
            self._edits[key] = self._workers.run(job, Edit | None, *arguments, timeout=_SECONDS)
        return self._edits[key]


def _neighbours(brief: Brief, everything: Edit) -> Iterator[tuple[Recipe, str]]:
    entries, current = everything.recipe, brief.parent.edit.recipe
    if brief.parent.parent is None:
        if not any(node.evaluation and node.evaluation.right for node in brief.siblings):
            yield from (((entry,), "") for entry in entries)
    elif current:
        for entry in reversed(entries):  # The later entries are the likelier to do harm: the earlier change algorithms.
            verb = "Drop" if entry in current else "Add"
            recipe = tuple(other for other in entries if (other in current) != (other == entry))
            yield recipe, f"{verb} {entry.replace('_', ' ')}"
