"""The comparison's folder: whose it is, and the results of the stages that have ended."""

import itertools
import json
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trainalgo.algos.engine.bars import Bar, in_notebook
from trainalgo.algos.engine.errors import DifferentRun, RunDirectoryError, RunPaused, warn
from trainalgo.algos.engine.files import locked, sync, write_json, writing
from trainalgo.algos.engine.options import Checkpoints, Execution

FORMAT = 1
RECORD = "comparison.json"


@dataclass(frozen=True)
class Outcome:
    """What one way of using the labels came to.

    Attributes:
        settings: what was chosen on the held-out rows, as JSON values.
        held_out: `[rows, outputs]`, each row by the fold that did not train on it.
        test: `[rows, outputs]`, after training on all labels. Empty without test rows.
    """

    settings: dict[str, Any]
    held_out: np.ndarray
    test: np.ndarray


def _differences(folder: Path, identity: dict[str, Any]) -> list[str] | None:
    """None if the folder holds no run."""
    if (folder / "checkpoints").exists():
        return ["it is a single algorithm's run"]
    try:
        saved = json.loads((folder / RECORD).read_bytes())
        version, before = saved["format"], dict(saved["identity"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise RunDirectoryError(f"{folder / RECORD} is damaged. Choose another logdir.") from error
    if version != FORMAT:
        raise RunDirectoryError(
            f"{folder / RECORD} has format {version!r}; this trainalgo reads {FORMAT}. Upgrade it."
        )
    return [
        f"the {name} is different"
        if name.startswith("data ")
        else f"{name} was {before.get(name, 'not set')} and is now {identity.get(name, 'not set')}"
        for name in sorted(before.keys() | identity.keys())
        if before.get(name) != identity.get(name)
    ]


class Stages:
    """Runs each stage once, however often the comparison is started.

    Attributes:
        is_new: whether the folder held no run before.
    """

    def __init__(self, logdir: Path | None, checkpoints: Checkpoints, execution: Execution) -> None:
        self.logdir = None if execution.debug else logdir
        self.checkpoints, self._execution = checkpoints, execution
        self.note = Bar(lambda: execution.progress).note
        self.is_new = True
        self._started = time.monotonic()

    @contextmanager
    def claimed(self, identity: dict[str, Any]) -> Iterator[None]:
        """Holds the folder, or a numbered one beside it, if it is empty or this comparison's."""
        if (first := self.logdir) is None:
            yield
            return
        policy, identity = self.checkpoints.on_change, json.loads(json.dumps(identity))
        for number in itertools.count(1):
            folder = first if number == 1 else first.with_name(f"{first.name}-{number}")
            with locked(folder):
                differences = _differences(folder, identity)
                if differences and (policy == "new" or (policy == "auto" and in_notebook())):
                    continue
                can_continue = not (folder / "checkpoints").exists()
                if differences and not (policy == "continue" and can_continue):
                    raise DifferentRun(folder, differences, can_continue)
                if folder != first:
                    warn(f"{first} holds a different run. Using {folder} instead.")
                self.logdir, self.is_new = folder, differences is None
                write_json(folder / RECORD, {"format": FORMAT, "identity": identity})
                yield
                return

    def folder(self, name: str) -> Path | None:
        return self.logdir and self.logdir / name

    def name_of(self, folder: Path | None) -> str | None:
        return folder.relative_to(self.logdir).as_posix() if folder and self.logdir else None

    def attach(self, files: dict[str, Any]) -> None:
        for name, content in files.items() if self.logdir else ():
            write_json(self.logdir / name, content)  # type: ignore[operator]

    def execution(self, **changes: Any) -> Execution:
        """For a stage's algorithm, which gets what is left of `max_time`."""
        if (limit := self._execution.max_time) is not None:
            changes.setdefault("max_time", max(limit - (time.monotonic() - self._started), 1e-3))
        return replace(self._execution, **changes)

    def once(self, name: str, key: str, compute: Callable[[], Outcome]) -> Outcome:
        """`key` stands for all that the result depends on."""
        path = self.folder(f"stages/{name.replace('/', '-')}-{key}.npz")
        if path and path.exists():
            try:
                with np.load(path, allow_pickle=False) as saved:
                    settings = json.loads(str(saved["settings"]))
                    return Outcome(settings, saved["held_out"], saved["test"])
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                warn(f"{path} is damaged, so that stage runs again.")
        outcome = compute()
        if path:
            partial = path.with_name(f".{path.name}")
            with writing(path.parent):
                path.parent.mkdir(exist_ok=True)
                settings = json.dumps(outcome.settings)
                np.savez(partial, settings=settings, held_out=outcome.held_out, test=outcome.test)
                sync(partial)
                partial.replace(path)
        self.pause_if_due()
        return outcome

    def pause_if_due(self) -> None:
        """After a stage rather than before one, so that every start makes some progress."""
        limit = self._execution.max_time
        if limit is not None and time.monotonic() - self._started >= limit:
            kept = (
                f"Saved in {self.logdir}; run again to resume"
                if self.logdir
                else "Nothing is saved"
            )
            self.note(f"Paused by max_time. {kept}.")
            raise RunPaused("max_time")
