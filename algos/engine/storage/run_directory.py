"""Writing to a run directory: its lock, whole-or-nothing files, and errors that say what to do."""

import errno
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import hosts
from ..errors import RunDirectoryError, listed, require

SUMMARY_FORMAT = 1  # of summary.json, whichever kind of run writes it
OWNED = ".trainalgo"  # lists the names in a folder that runs may replace, one to a line
# What shows that a folder without that list is a run's, and a key that such a file holds.
RECORDS = {
    "checkpoints/*/manifest.json": "seal",
    "comparison.json": "identity",
    "sweep.json": "members",
}


def local_path(logdir: str | os.PathLike[str]) -> Path:
    text = os.fspath(logdir)
    require(text.strip(), "logdir is empty. Name a folder, or pass None to write nothing.")
    require(
        not re.match(r"[A-Za-z][\w+.-]+:/", text),
        f"logdir {text!r} is a URL, but a run needs file locks and atomic renames. Use a local or "
        "mounted folder, and copy it there afterwards.",
    )
    return Path(text).expanduser().absolute()


@contextmanager
def writing(folder: Path, errors: type[Exception] = OSError) -> Iterator[None]:
    try:
        yield
    except errors as error:
        # Orbax's storage layer reports system errors as text only.
        text = f"{getattr(error, 'strerror', None) or error}"
        full = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
        if cause := next((message for message in full if message in text), None):
            text, fix = cause, "Free some space and run again to resume"
        else:
            fix = "Make it a writable folder, or choose another logdir"
        raise RunDirectoryError(
            f"Cannot write to {folder}: {text[:300]}. {fix}; earlier checkpoints are whole."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The operating system drops the lock with its process, so a dead run blocks nobody."""
    import filelock

    if not hosts.leads():
        yield
        return
    lock = filelock.FileLock(folder / ".lock", timeout=0, thread_local=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunDirectoryError(
                f"Another run is using {folder}. Wait for it, stop it, or choose another logdir."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _holds_record(folder: Path) -> bool:
    for pattern, key in RECORDS.items():
        for path in folder.glob(pattern):
            with suppress(OSError, ValueError, AttributeError):
                if {"format", key} <= json.loads(path.read_bytes()).keys():
                    return True
    return False


def _is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def require_own(folder: Path, names: Iterable[str]) -> None:
    """Reserves these files and sub-folders for a run. Raises if one is there and is no run's."""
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
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / f"{OWNED}.partial"
            partial.write_text("\n".join(sorted(owned | wanted)), encoding="utf-8")
            sync(partial)
            partial.replace(listing)


def sync(path: Path) -> None:
    """Forces a file, or a folder's entries, onto the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _strict(value: Any) -> Any:
    """JSON has no NaN, and knows nothing of NumPy."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any) -> None:
    """None removes the file. Of several hosts, one writes."""
    if not hosts.leads():
        return
    require_own(path.parent, [path.name])
    if value is None:
        with writing(path.parent):
            return path.unlink(missing_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    text = json.dumps(_strict(value), indent=2, ensure_ascii=False)
    with writing(path.parent):
        partial.write_text(text + "\n", encoding="utf-8")
        sync(partial)
        partial.replace(path)
