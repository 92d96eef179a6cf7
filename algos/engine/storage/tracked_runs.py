"""`tracked-NAME.json`: the id of the run in a tracker, and how far each tag was sent to it."""

import json
from collections.abc import Sequence
from contextlib import suppress

from ..errors import RunDirectoryError, warn
from .run_directory import RunDirectory, write_json

FILE, FORMAT = "tracked-{}.json", 1
Marks = dict[str, Sequence[int]]


class TrackedRuns:
    """The records in whichever folder `directory` is at. With no directory, nothing is kept."""

    def __init__(self, directory: RunDirectory | None) -> None:
        self._directory = directory

    def holds_run(self) -> bool:
        return bool(self._directory and self._directory.checkpoints.listing())

    def has(self, name: str) -> bool:
        return bool(self._directory and (self._directory.path / FILE.format(name)).exists())

    def load(self, name: str) -> tuple[str | None, Marks]:
        if self._directory is None:
            return None, {}
        path = self._directory.path / FILE.format(name)
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] > FORMAT:
                raise RunDirectoryError(
                    f"{path} has format {saved['format']}; this trainalgo reads up to {FORMAT}. "
                    "Upgrade it."
                )
            if not saved["id"].isalnum():  # it becomes part of paths and requests
                raise ValueError(saved["id"])
            return saved["id"], {key: [int(a), int(b)] for key, (a, b) in saved["sent"].items()}
        except FileNotFoundError:
            return None, {}
        except (ValueError, KeyError, TypeError, AttributeError):
            warn(f"{path} is damaged, so a new tracked run goes on from here.")
            return None, {}

    def save(self, name: str, id: str | None, marks: Marks) -> None:
        """An `id` of None removes the record, if a run wrote one."""
        if self._directory is None:
            return
        path = self._directory.path / FILE.format(name)
        if id is not None:
            write_json(path, {"format": FORMAT, "id": id, "sent": marks})
        elif self.has(name):
            with suppress(RunDirectoryError):
                write_json(path, None)
