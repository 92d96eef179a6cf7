"""The folder in which decoded data is kept, so that it can be memory-mapped and reused."""

import contextlib
import errno
import hashlib
import json
import math
import os
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import DTypeLike

from ..errors import DataError
from .cache_eviction import MANIFEST, make_room, open_locked
from .reading import decoding

# Raise VERSION with any change to what the readers return, or old entries would hide the change.
VERSION = 2
MOST_HASHED_BYTES = 256 << 20
_latest = threading.local()  # locks the entry last returned against eviction, until it is mapped


def cache_folder(chosen: str | None, kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(chosen or os.path.join(home, "trainalgo", kind)))


def fingerprint(files: Callable[[], Iterable[Path]]) -> str:
    """A hash of the files' names and content; in a large set, times stand in for the content."""
    small = sum(_status(path).st_size for path in files()) <= MOST_HASHED_BYTES
    hasher, first = hashlib.sha256(), None
    for path in files():
        first = first or path.parent
        status = _status(path)
        # Unlike the time of modification, that of the last change cannot be put back.
        content = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if small:
            with decoding(path, "a file"), path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        hasher.update(json.dumps([os.path.relpath(path, first), content]).encode())
    return hasher.hexdigest()


def _status(path: Path) -> os.stat_result:
    with decoding(path, "a file"):
        return path.stat()


class Cache(NamedTuple):
    """The entries of one kind of data. `what` and `advice` word the error for a full disk."""

    root: Path
    what: str
    advice: str

    def entry(
        self, key: object, write: Callable[[Path], Any], family: object = None
    ) -> tuple[Path, Any]:
        """The folder for `key`, which `write` fills unless it exists, and the JSON it returned.

        Open the folder's files with `mapped`, which keeps it from being evicted. A new entry
        replaces the unused ones of its `family`, such as the same files under another seed.
        """
        name, family_name = _name(key), None if family is None else _name(family)
        entry, partial = self.root / name, self.root / f"{name}.partial"
        try:
            if (manifest := _claim(entry)) is None:
                self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
                make_room(self.root, family_name)
                with FileLock(self.root / f"{name}.lock"):  # a second run waits, then finds it done
                    if (manifest := _claim(entry)) is None:
                        manifest = _fill(entry, partial, write, family_name)
                        _claim(entry)
        except OSError as error:
            raise DataError(
                f"Decoded {self.what} cannot be written to {self.root} "
                f"({error.strerror or error}). {self.advice}"
            ) from error
        return entry, manifest["content"]

    def array(
        self,
        key: object,
        name: str,
        dtype: DTypeLike,
        shape: tuple[int, ...],
        blocks: Callable[[list[str]], Iterable[np.ndarray]],
        family: object = None,
    ) -> "CachedArray":
        """An entry of one array, in the file `name`.

        Unless the entry exists, `blocks` yields the array's rows in order. The notes that it
        appends to its argument are kept with them.
        """

        def write(entry: Path) -> list[str]:
            check_room(entry, math.prod(shape) * np.dtype(dtype).itemsize)
            with (entry / name).open("wb") as file:  # a full disk would crash a write to a map
                for block in blocks(notes := list[str]()):
                    file.write(np.ascontiguousarray(block, dtype).data)
            return notes

        entry, notes = self.entry(key, write, family)
        return CachedArray(mapped(entry / name, dtype, shape), entry, notes or [])


class CachedArray(NamedTuple):
    array: np.ndarray  # a read-only memory map
    entry: Path
    notes: list[str]


def mapped(path: Path, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    """A read-only map of an entry's file. The entry stays as long as the map or a view of it."""
    with open_locked(path) as file:
        return np.memmap(file, dtype, "r", shape=shape)


def _name(key: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]


def check_room(folder: Path, size: int) -> None:
    """Raises before `size` bytes are written if they will not fit, not when the disk has filled."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"they take {size:,} bytes, and {free:,} are free")


def _claim(entry: Path) -> Any:
    """The manifest of an entry that is intact, which is then marked as used; or None."""
    _latest.mark = None
    try:
        with open_locked(entry / MANIFEST) as file:
            manifest = json.load(file)
            _latest.mark = np.memmap(file, mode="r")
        with contextlib.suppress(OSError):  # a cache that is read-only still serves
            os.utime(entry)
        sizes = manifest["sizes"].items()
        return manifest if all((entry / n).stat().st_size == size for n, size in sizes) else None
    except (OSError, ValueError, LookupError):
        return None


def _fill(entry: Path, partial: Path, write: Callable[[Path], Any], family: str | None) -> Any:
    _latest.mark = None
    for leftover in (entry, partial):  # damaged, or from a run that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        content = write(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        text = json.dumps({"sizes": sizes, "content": content, "family": family})
        (partial / MANIFEST).write_text(text, encoding="utf-8")
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return json.loads(text)
