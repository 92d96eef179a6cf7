"""Claiming the comparison's folder, and storing the results of the stages that have ended."""

import functools
import itertools
import json
import shutil
import time
import zipfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..engine.errors import DifferentRun, RunPaused, warn, writing
from ..engine.options import Checkpoints, Execution
from ..engine.reporting.progress_bar import Bar, waiting
from ..engine.storage.files import atomic_path
from ..engine.storage.fresh_start import start_afresh
from ..engine.storage.locations import changing, fetch, open_folder
from ..engine.storage.run_directory import RunDirectory
from ..runs.trained_run import COMPARISON_FILE
from .identity import Identity, read_record, write_record

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome:
    """The result of one way of using the labels.

    Attributes:
        settings: what was chosen on the held-out rows, as JSON values.
        held_out: `[rows, outputs]`, each row by the fold that did not train on it.
        test: `[rows, outputs]`, after training on all labels. Empty without test rows.
    """

    settings: dict[str, Any]
    held_out: np.ndarray
    test: np.ndarray


def _is_single_run(folder: Path) -> bool:
    return (folder / "checkpoints").exists()


class Stages:
    """Runs each stage once, however often the comparison is started.

    Attributes:
        is_new: whether the folder held no run before.
        key: a digest of the identity, and part of the name of each stage's file.
    """

    def __init__(self, logdir: Path | None, checkpoints: Checkpoints, execution: Execution) -> None:
        self._directory = RunDirectory(logdir) if logdir and not execution.debug else None
        self._checkpoints, self._execution = checkpoints, execution
        self.note = Bar(lambda: execution.progress).note
        self.is_new, self.key = True, ""
        self._started = time.monotonic()

    @property
    def logdir(self) -> Path | None:
        return self._directory.path if self._directory else None

    def run(self, identity: Identity, names: Collection[str], work: Callable[[], T]) -> T:
        """Calls `work` in the folder, or a numbered one beside it, that is empty or this run's.

        `names` are the files and folders that `work` writes there.
        """
        if (directory := self._directory) is None:
            return work()
        admit = functools.partial(self._admit, directory, json.loads(json.dumps(identity)), names)
        with directory.held():
            if place := start_afresh(directory.path, self._checkpoints.restart):
                self.note(f"Starting afresh. The earlier run is now in {place}.")
            directory.claim(admit, self._checkpoints)
            while True:
                try:
                    return work()
                except DifferentRun as different:  # a stage's own run may turn out to differ, too
                    directory.move_aside(different, admit, self._checkpoints)

    def _admit(self, directory: RunDirectory, identity: Identity, names: Collection[str]) -> None:
        folder = directory.path
        if _is_single_run(folder):
            raise DifferentRun(folder, ["it is a single algorithm's run"], False)
        key, differences = read_record(folder, identity)
        if differences and self._checkpoints.on_change != "continue":
            raise DifferentRun(folder, differences, True)
        self.is_new = key is None
        if self.is_new or differences:  # a resumed folder is left alone: a stage may refuse it
            directory.reserve([COMPARISON_FILE, "stages", *names])
        self.key = write_record(folder, identity, None if differences else key)

    def checkpoints(self, **changes: Any) -> Checkpoints:
        """The options of a stage's algorithm. Only the whole comparison moves to another folder."""
        policy: Any = "continue" if self._checkpoints.on_change == "continue" else "error"
        return replace(self._checkpoints, on_change=policy, restart=None, **changes)

    def folder_for(self, name: str, key: str) -> Path | None:
        """The folder `name`, or a numbered one if that was trained for another `key`."""
        for number in itertools.count(1) if self.logdir else ():
            folder = self.folder(name if number == 1 else f"{name}-{number}")
            assert folder is not None
            marker = folder / f".stage-{key}"
            if marker.exists() or not any(folder.glob(".stage-*")):
                with writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    marker.touch()
                return folder
        return None

    def keep_copy(self, run: Path | None, name: str) -> str | None:
        """Copies another run's checkpoints to the folder `name`: that run may move or change."""
        if not (run and (folder := self.folder(name)) and _is_single_run(run := open_folder(run))):
            return None
        if not _is_single_run(folder):
            with writing(folder):
                shutil.rmtree(folder / ".partial", ignore_errors=True)
                shutil.copytree(fetch(run / "checkpoints"), folder / ".partial")
                (folder / ".partial").rename(folder / "checkpoints")
        return name

    def folder(self, name: str) -> Path | None:
        return self.logdir and self.logdir / name

    def name_of(self, folder: Path | None) -> str | None:
        return folder.relative_to(self.logdir).as_posix() if folder and self.logdir else None

    def attach(self, files: dict[str, Any]) -> None:
        if self._directory:
            self._directory.attach(files)

    def execution(self, **changes: Any) -> Execution:
        """The `Execution` of a stage's algorithm, which gets what is left of `max_time`."""
        if (limit := self._execution.max_time) is not None:
            changes.setdefault("max_time", max(limit - (time.monotonic() - self._started), 1e-3))
        return replace(self._execution, **changes)

    def once(
        self,
        name: str,
        key: str,
        compute: Callable[[], Outcome],
        title: str = "",
        has_bar: bool = False,
    ) -> Outcome:
        """A stage's stored outcome, or else `compute()`. `key` digests all that it depends on."""
        path = self.folder(f"stages/{name.replace('/', '-')}-{key}.npz")
        if path and path.exists():
            try:
                with np.load(path, allow_pickle=False) as saved:
                    settings = json.loads(str(saved["settings"]))
                    return Outcome(settings, saved["held_out"], saved["test"])
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                warn(f"{path} is damaged, so that stage runs again.")
        if title:
            self.note(f"Tuning and training: {title}.")
        activity = f"Fitting {title}" if title else "Training on all the labels"
        with waiting(activity, self._execution.progress and not has_bar):
            outcome = compute()
        if path:
            with changing(path), atomic_path(path) as partial:
                settings = json.dumps(outcome.settings)
                np.savez(partial, settings=settings, held_out=outcome.held_out, test=outcome.test)
        # `max_time` is checked after a stage, not before it, so that every start makes progress.
        limit = self._execution.max_time
        if limit is not None and time.monotonic() - self._started >= limit:
            saved_in = f"Saved in {self.logdir}; run again to resume"
            self.note(f"Paused by max_time. {saved_in if self.logdir else 'Nothing is saved'}.")
            raise RunPaused("max_time")
        return outcome
