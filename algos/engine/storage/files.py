"""Files that are on the disk whole or not at all, and folders that one job has to itself."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import RunDirectoryError, writing


def sync(path: Path) -> None:
    """Forces a file, or a folder's entries, onto the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A hidden file to write, which replaces `path` if the block ends without an error."""
    partial = path.with_name(f".partial-{path.name}")
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        sync(partial)
        partial.replace(path)


@contextmanager
def locked(folder: Path, known_as: str | None = None) -> Iterator[None]:
    """Locks `folder`. The operating system drops the lock with its process, so none goes stale."""
    import filelock

    # The short wait is for `list_runs`, which holds the lock for an instant to see if it is free.
    lock = filelock.FileLock(folder / ".lock", timeout=0.1, thread_local=False)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RunDirectoryError(
                f"Another run is using {known_as or folder}. Wait for it, stop it, or choose "
                "another logdir."
            ) from None
    try:
        yield
    finally:
        lock.release()
