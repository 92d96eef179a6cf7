"""Bounding the cache: the entries that were used longest ago go, unless a process is using them.

A process marks a file as used by a shared lock, which the system releases when the file is neither
open nor mapped, even after a kill. Windows has no such lock, but refuses to rename what is open.
"""

import contextlib
import json
import os
import re
import shutil
import sys
from pathlib import Path
from typing import IO

from filelock import FileLock

from ..errors import DataError

MANIFEST = "manifest.json"
LIMIT_VARIABLE, DEFAULT_GB = "TRAINALGO_CACHE_GB", 20
ENTRY_NAME = re.compile(r"[0-9a-f]{32}")


def open_locked(path: Path, to_evict: bool = False) -> IO[bytes]:
    """The file, marked as used. With `to_evict`, raises `OSError` if anyone else has marked it."""
    file = path.open("rb")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if to_evict else fcntl.LOCK_SH)
        except OSError:  # it is in use, or the file system has no locks and so evicts nothing
            if to_evict:
                file.close()
                raise
    return file


def _most_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or DEFAULT_GB
    try:
        return float(given) * 1e9
    except ValueError:
        raise DataError(f"{LIMIT_VARIABLE} is {given!r}; use a number of gigabytes.") from None


def make_room(root: Path, family: str | None) -> None:
    """Evicts the entries of `family`, those beyond the limit, and what killed runs left."""
    entries, room = [], _most_bytes()
    for path in root.iterdir():
        if path.suffix == ".partial" and ENTRY_NAME.fullmatch(path.stem):
            _evict(path)
        elif ENTRY_NAME.fullmatch(path.name):
            with contextlib.suppress(OSError, ValueError, LookupError):  # it may be no entry
                manifest = json.loads((path / MANIFEST).read_bytes())
                size = sum(manifest["sizes"].values())
                entries.append((path.stat().st_mtime_ns, path, size, manifest.get("family")))
    for _, path, size, its_family in sorted(entries, reverse=True):
        if not ((size > room or (family and its_family == family)) and _evict(path)):
            room -= size


def _evict(entry: Path) -> bool:
    lock, partial = entry.with_suffix(".lock"), entry.with_suffix(".partial")
    try:
        with FileLock(lock, timeout=0), contextlib.ExitStack() as files:
            for path in entry.iterdir() if sys.platform != "win32" else ():
                files.enter_context(open_locked(path, to_evict=True))
            shutil.rmtree(entry.rename(partial))
            with contextlib.suppress(OSError):
                lock.unlink()
    except OSError:
        return False
    return True
