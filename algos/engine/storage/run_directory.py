"""`RunDirectory`: claiming, locking and writing to the folder of a run, comparison or sweep."""

import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

from .. import hosts
from ..errors import DifferentRun, RunDirectoryError, listed, require, warn, writing
from ..notebooks import in_notebook
from ..options import Checkpoints, OnChange
from .files import atomic_path, locked
from .locations import changing, is_url, mirrored, take
from .object_store import StoreError

T = TypeVar("T")
SUMMARY_FORMAT = 1  # of summary.json, whichever kind of run writes it
REPORT = "report.html"
OWNED = ".trainalgo"  # lists the names in a folder that runs may replace, one to a line
# A folder without that list is a run's if one of these files is JSON with "format" and this key.
RECORDS = {
    "checkpoints/*/manifest.json": "seal",
    "comparison.json": "identity",
    "sweep.json": "members",
}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with mirrored(folder), locked(folder) if hosts.leads() else nullcontext():
        yield


def _holds_record(folder: Path) -> bool:
    for pattern, key in RECORDS.items():
        for path in folder.glob(pattern):
            with suppress(OSError, ValueError, AttributeError):
                if {"format", key} <= json.loads(path.read_bytes()).keys():
                    return True
    return False


def _is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _reserve(folder: Path, names: Iterable[str]) -> None:
    """Adds `names` to the folder's `OWNED` list, or raises if that would replace a user's files."""
    if not hosts.leads():
        return
    with writing(folder):
        listing, wanted = folder / OWNED, set(names)
        if listing.exists():
            owned = set(listing.read_text(encoding="utf-8").splitlines())
        else:
            owned = {path.name for path in folder.iterdir()} if _holds_record(folder) else set()
        if foreign := sorted(name for name in wanted - owned if _is_taken(folder / name)):
            raise RunDirectoryError(
                f"{folder} holds {listed(foreign)}, which no run wrote and this one would replace. "
                f"Nothing was changed. Choose another logdir, such as {folder / 'runs' / 'first'}."
            )
        if not wanted <= owned:
            with atomic_path(listing) as partial:
                partial.write_text("\n".join(sorted(owned | wanted)), encoding="utf-8")


def _strict(value: Any) -> Any:
    """`value` with None for NaN and infinity, and plain values for NumPy's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _write(path: Path, text: str | None) -> None:
    _reserve(path.parent, [path.name])
    if text is None:
        with writing(path.parent):
            return path.unlink(missing_ok=True)
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Writes strict JSON atomically, on the leading host. A `value` of None removes the file."""
    if hosts.leads():
        text = json.dumps(_strict(value), indent=2, ensure_ascii=False) + "\n"
        with changing(path, only_records=True):
            _write(path, None if value is None else text)


def write_text(path: Path, text: str) -> None:
    """As `write_json`, for a file of any other kind."""
    if hosts.leads():
        with changing(path):
            _write(path, text)


def require_one_host(logdir: object, several: bool) -> None:
    require(
        not (several and is_url(str(logdir))),
        "Several hosts cannot use a URL as their logdir, since each writes its part of a "
        "checkpoint into one folder. Use a folder that all have mounted.",
    )


def policy_of(checkpoints: Checkpoints) -> OnChange:
    """What to do about a different run in the folder: "error", "new" or "continue"."""
    policy = checkpoints.on_change
    if policy == "auto":
        policy = "new" if in_notebook() else "error"
    # Several hosts cannot use "new": each would pick a free folder by itself.
    return "error" if policy == "new" and hosts.several() else policy


def numbered(path: Path) -> Iterator[Path]:
    """`path`-2, `path`-3 and so on: the folders that the policy "new" tries."""
    return (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))


class RunDirectory:
    """The folder of one job. `claim` may move it to a numbered folder beside the first."""

    def __init__(self, path: Path) -> None:
        self._move_to(path)
        self._siblings = numbered(path)

    def _move_to(self, path: Path) -> None:
        from .checkpoints import CheckpointFolder  # imports JAX, which `--help` must not load

        self.path, self.checkpoints = path, CheckpointFolder(path)

    @contextmanager
    def held(self, lock: bool = True) -> Iterator[None]:
        """Keeps other jobs out of the folder, and of any that it moves to, within the block."""
        require_one_host(self.path, hosts.several())
        with ExitStack() as self._locks:
            self._locks.enter_context(_locked(self.path) if lock else mirrored(self.path))
            yield

    def claim(self, admit: Callable[[], T], checkpoints: Checkpoints) -> T:
        """The result of `admit`, which raises `DifferentRun` if the folder holds another job."""
        try:
            return admit()
        except DifferentRun as different:
            return self.move_aside(different, admit, checkpoints)

    def move_aside(
        self, different: DifferentRun, admit: Callable[[], T], checkpoints: Checkpoints
    ) -> T:
        """Under the policy "new", goes to the first free folder that `admit` accepts."""
        if policy_of(checkpoints) != "new":
            raise different
        while True:
            self._move_to(next(self._siblings))
            with ExitStack() as attempt:
                try:
                    attempt.enter_context(_locked(self.path))
                    admitted = admit()
                except RunDirectoryError as error:
                    if isinstance(error, StoreError) or isinstance(error.__cause__, OSError):
                        raise  # the next folder would fail alike
                    continue
                self._locks.enter_context(attempt.pop_all())
            warn(f"{different.summary} Using {self.path} instead.")
            return admitted

    def reserve(self, names: Iterable[str]) -> None:
        """Raises if one of these files or sub-folders is there, and no run wrote it."""
        with changing(self.path):
            _reserve(self.path, names)
            take(self.path)

    def attach(self, files: Mapping[str, Any]) -> None:
        """Writes JSON files by name: all of them, or none if one may not be replaced."""
        with changing(self.path):
            self.reserve(files)
            for name, content in files.items():
                write_json(self.path / name, content)
