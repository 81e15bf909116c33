"""The tuner's first edit of a playbook candidate on a GPU: each kernel call gets the knobs that suit it best."""

import os
from concurrent.futures import ThreadPoolExecutor

from kernelgrove.core.candidate import Candidate, Setting
from kernelgrove.core.types import Author, Edit
from kernelgrove.profiling.workers import RunsJobs, WorkerFailed
from kernelgrove.search.proposers.base import Brief
from kernelgrove.storage.records import Summary

_MARK: tuple[Author, str] = ("tuner", "Fit each kernel call's knobs")
_REASON = "Each call was timed by itself, on its real arguments, and keeps the settings that made it clearly faster."
_JOBS = "kernelgrove.search.playbook"
_SECONDS, _LIMIT = 30, 180
_MOST_WORKERS = 8
Fitted = dict[str, dict[str, Setting]]


def as_fit(candidate: Candidate, recipe: tuple[str, ...] = ()) -> Edit:
    return Edit(candidate, *_MARK, _REASON, recipe)


def is_fit(edit: Edit | Summary) -> bool:
    """Whether `as_fit` made it. The tuner's other edits are titled with their knobs' values."""
    return (edit.author, edit.title) == _MARK


class Fitter:
    """It remembers each site, so that another recipe pays only for the calls that are new."""

    def __init__(self, workers: RunsJobs) -> None:
        self._workers = workers
        self.fitted: Fitted = {}
        self._asked: set[tuple[str, tuple[str, ...]]] = set()

    def __call__(self, brief: Brief) -> Edit | None:
        parent, recording = brief.parent, brief.target.recording
        key = brief.target.name, parent.edit.recipe
        is_done = key in self._asked or any(is_fit(node.edit) for node in brief.siblings)
        if is_done or not brief.device.is_gpu or parent.edit.author != "playbook":
            return None
        self._asked.add(key)
        shards, known = max(1, min(len(os.sched_getaffinity(0)) // 2, _MOST_WORKERS)), list(self.fitted)

        def fit(shard: int) -> WorkerFailed | None:
            arguments = (recording, brief.device, parent.edit.recipe, known, shard, shards, _SECONDS)
            try:
                self.fitted |= self._workers.run(f"{_JOBS}.fitting:fit", Fitted, *arguments, timeout=_LIMIT)
            except WorkerFailed as failure:  # Its sites keep their defaults.
                return failure
            return None

        with ThreadPoolExecutor(shards) as pool:
            failures = list(filter(None, pool.map(fit, range(shards))))
        arguments = (recording, "triton", parent.edit.recipe, self.fitted.copy())
        edit = self._workers.run(f"{_JOBS}.rewrite:rewrite_file", Edit | None, *arguments, timeout=_LIMIT)
        if edit is None or edit.candidate == parent.edit.candidate:
            if failures:
                raise WorkerFailed(failures[0].outcome, f"Fitting failed: {failures[0].reason}")
            return None
        return as_fit(edit.candidate, parent.edit.recipe)
