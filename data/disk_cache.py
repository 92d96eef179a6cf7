"""The folder in which decoded data is kept, so that it can be memory-mapped and reused."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from filelock import FileLock

from trainalgo.data.errors import DataError
from trainalgo.data.video_clip import decoding

# Raise it with any change to what the readers return, or old entries would hide the change.
VERSION = 1
MOST_HASHED_BYTES = 256 << 20
MANIFEST = "manifest.json"
CLIP_ADVICE = (
    "Choose another folder with --cache-dir, or need less room with --image-size or --clips."
)


def cache_folder(chosen: str | None, kind: str = "videos") -> Path:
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


def cached(
    root: Path,
    key: object,
    write: Callable[[Path], Any],
    what: str = "clips",
    advice: str = CLIP_ADVICE,
) -> tuple[Path, Any]:
    """The folder for `key`, which `write` fills unless it exists, and the JSON `write` returned.

    `what` and `advice` word the error for a disk that is full or may not be written.
    """
    name = hashlib.sha256(json.dumps([VERSION, key]).encode()).hexdigest()[:32]
    entry, partial = root / name, root / f"{name}.partial"
    try:
        if (manifest := _intact(entry)) is None:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(root / f"{name}.lock"):  # a second run waits, then finds it done
                if (manifest := _intact(entry)) is None:
                    manifest = _fill(entry, partial, write)
    except OSError as error:
        raise DataError(
            f"Decoded {what} cannot be written to {root} ({error.strerror or error}). {advice}"
        ) from error
    return entry, manifest["content"]


def check_room(folder: Path, size: int) -> None:
    """For a `write` that knows its size: fails at once, and not when the disk has filled."""
    if size > (free := shutil.disk_usage(folder).free):
        raise OSError(errno.ENOSPC, f"they take {size:,} bytes, and {free:,} are free")


def _intact(entry: Path) -> Any:
    try:
        manifest = json.loads((entry / MANIFEST).read_bytes())
        sizes = manifest["sizes"].items()
        return manifest if all((entry / n).stat().st_size == size for n, size in sizes) else None
    except (OSError, ValueError, LookupError):
        return None


def _fill(entry: Path, partial: Path, write: Callable[[Path], Any]) -> Any:
    for leftover in (entry, partial):  # damaged, or from a run that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(mode=0o700)
    try:
        content = write(partial)
        sizes = {path.name: path.stat().st_size for path in partial.iterdir()}
        text = json.dumps({"sizes": sizes, "content": content})
        (partial / MANIFEST).write_text(text, encoding="utf-8")
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return json.loads(text)
