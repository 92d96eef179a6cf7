"""The files that `run` reads before its loop, such as a configuration."""

import functools
import hashlib
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from .introspection import FRAMEWORKS, is_installed, is_own_globals

_thread = threading.local()


def _is_asked_for_by_user() -> bool:
    """Whether the user's code is opening the file, rather than an import or a framework."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        package = (frame.f_globals.get("__name__") or "").partition(".")[0]
        if package in (*FRAMEWORKS, "importlib", "_frozen_importlib"):
            return False
        if is_own_globals(frame.f_globals):
            return True
    return False


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (found := getattr(_thread, "found", None)) is not None:
        path, _, flags = arguments
        only_reads = not flags & (os.O_WRONLY | os.O_RDWR)
        if only_reads and isinstance(path, str | os.PathLike) and _is_asked_for_by_user():
            found.append(Path(path).absolute())


@functools.cache  # an audit hook can never be removed, so the process gets only one
def _install_hook() -> None:
    sys.addaudithook(_audit)


def start_listening() -> None:
    _install_hook()
    _thread.found = []


def stop_listening() -> list[Path]:
    found, _thread.found = getattr(_thread, "found", None) or [], None
    return found


def digests(found: list[Path], logdir: Path | None) -> dict[str, str]:
    """A hash of each file, by name. Left out are the run's output, and libraries' own files.

    Of files that share a name, all but the last to be read have their folders in front of it.
    """
    by_name: dict[str, str] = {}
    for path in reversed(dict.fromkeys(found)):
        is_system = path.parts[1] in ("proc", "sys", "dev", "etc") or ".cache" in path.parts
        is_output = logdir is not None and path.parent == logdir.absolute()
        if path.is_file() and not (is_system or is_output or is_installed(str(path))):
            names = (path.relative_to(folder).as_posix() for folder in path.parents)
            name = next((name for name in names if name not in by_name), str(path))
            with path.open("rb") as file:
                by_name[name] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return by_name
