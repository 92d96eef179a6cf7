"""What a `logdir` names: a local folder, or a URL that stands for its mirror."""

import functools
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from trainalgo.data.files.cache import cache_folder

from ..errors import require, writing
from .mirror import Mirror
from .object_store import checked_url

Location = str | os.PathLike[str]
TRAINED_ROWS = "trained_rows.json"  # large, and only a warm start reads it
_mirrors: dict[tuple[str, bool], Mirror] = {}  # by URL, and by whether they are only read


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """For what this process only reads, which must not disturb a live run's mirror."""
    return tempfile.TemporaryDirectory(prefix="trainalgo-")


def _mirror(url: str, only_read: bool) -> Mirror:
    if (url, only_read) not in _mirrors:
        homes = Path(_scratch().name) if only_read else cache_folder("", "runs").absolute()
        home = homes / hashlib.sha256(url.encode()).hexdigest()[:16]
        _mirrors[url, only_read] = Mirror(url, home)
    return _mirrors[url, only_read]


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    """A place under a URL. It prints as the URL, and opens as a `Path` in the URL's local mirror.

    So `figure.savefig(algo.logdir / "samples.png")` works, and the file follows at the next save.
    """

    url: str
    _root: str = field(compare=False)  # the URL whose mirror it lies in
    _only_read: bool = field(default=False, compare=False)

    @property
    def _mirror(self) -> Mirror:
        return _mirror(self._root, self._only_read)

    @property
    def _within(self) -> str:
        return self.url[len(self._root) + 1 :]

    def __str__(self) -> str:
        return self.url

    def __repr__(self) -> str:
        return f"RemotePath({self.url!r})"

    def __fspath__(self) -> str:
        if not (self._only_read or self._mirror.was_held):  # as for logging before `run()`
            with self._mirror.held():
                pass
        return str(self._mirror.folder / self._within)

    def __truediv__(self, name: Location) -> "RemotePath":
        return self._at("/".join([self.url, *Path(name).parts]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Path, name):
            raise AttributeError(name)
        return getattr(Path(self), name)

    def _at(self, url: str) -> "RemotePath":
        is_inside = f"{url}/".startswith(f"{self._root}/")
        return RemotePath(url, self._root if is_inside else url, self._only_read)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "RemotePath":
        above = self.url.rpartition("/")[0]
        return self._at(above) if above.partition("://")[2] else self

    def with_name(self, name: str) -> "RemotePath":
        require(self.parent != self, f"{self} has no folder beside it. Name one within the bucket.")
        return self._at(f"{self.url.rpartition('/')[0]}/{name}")

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (self / path.relative_to(self) for path in Path(self).glob(pattern))

    def upload(self) -> None:
        """Uploads the files that were written since the last save, and waits for that."""
        with changing(cast(Path, self)):
            pass


def is_url(location: Location | None) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.:-]+://", str(location)))


def remote_path(url: str) -> RemotePath:
    """A place within a live job's URL, as of a sweep's member, shares that job's mirror."""
    held = (root for (root, _), mirror in list(_mirrors.items()) if mirror.holders)
    return RemotePath(url, next((root for root in held if url.startswith(f"{root}/")), url))


def local_path(logdir: Location) -> Path:
    """The folder in which a job on `logdir` works. For a URL, a `RemotePath`."""
    if isinstance(logdir, RemotePath) and not logdir._only_read:
        return cast(Path, logdir)
    if is_url(logdir):
        return cast(Path, remote_path(checked_url(str(logdir))))
    text = os.fspath(logdir)
    require(text.strip(), "logdir is empty. Name a folder, or pass None to write nothing.")
    require(
        not re.match(r"[A-Za-z][\w+.-]+:/", text),
        f"logdir is a URL that has lost a slash of {text.partition(':')[0]}://, as it does in a "
        "Path. Pass it as a string.",
    )
    return Path(text).expanduser().absolute()


def open_folder(logdir: Location) -> Path:
    """`logdir` for reading. Of a URL it gets the JSON files, and checkpoints as they are loaded."""
    if not isinstance(path := local_path(logdir), RemotePath):
        return path
    _mirror(path.url, True).look(but=TRAINED_ROWS)
    return cast(Path, RemotePath(path.url, path.url, True))


def open_file(file: Path) -> Path:
    """One file for reading, which may not exist. From a URL, nothing else is downloaded."""
    if not isinstance(file, RemotePath) or file._mirror.holders or file.parent == file:
        return file
    copy = RemotePath(file.url, file.parent.url, True)
    with writing(copy._mirror.folder):
        copy.unlink(missing_ok=True)
        copy._mirror.store.download(copy.name, Path(copy))
    return cast(Path, copy)


def fetch(path: Path) -> Path:
    """Downloads the checkpoints, or the one file, at `path`: within an opened or held folder."""
    if isinstance(path, RemotePath):
        path._mirror.fetch(path._within)
    return path


def is_stored(file: Path) -> bool:
    """Whether a file of an opened or held folder exists, here or at its URL."""
    return file.exists() or (isinstance(file, RemotePath) and file._mirror.has(file._within))


def mirrored(path: Path | None) -> AbstractContextManager[None]:
    """Within the block, a URL's mirror is up to date and this process's. It is then uploaded."""
    return path._mirror.held() if isinstance(path, RemotePath) else nullcontext()


def changing(path: Path, only_records: bool = False) -> AbstractContextManager[None]:
    """What the block changes is at the URL, if `path` has one, when the block ends.

    With `only_records`, that holds for JSON files alone.
    """
    return path._mirror.changing(only_records) if isinstance(path, RemotePath) else nullcontext()


def take(path: Path) -> None:
    """Makes this job the one writer of the URL of `path`, if it has one."""
    if isinstance(path, RemotePath):
        path._mirror.take()
