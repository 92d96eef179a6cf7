"""The files that `run` reads before its loop, such as a configuration."""

import functools
import hashlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

from .origins import FRAMEWORKS, is_installed, is_own_module

_thread = threading.local()


def _is_asked_for_by_user() -> bool:
    frame: Any = sys._getframe(2)
    while frame is not None:
        name = frame.f_globals.get("__name__") or "__main__"
        if name.partition(".")[0] in (*FRAMEWORKS, "importlib", "_frozen_importlib"):
            return False
        if is_own_module(name, frame.f_globals.get("__file__")):
            return True
        frame = frame.f_back
    return False


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (found := getattr(_thread, "found", None)) is not None:
        path, _, flags = arguments
        only_reads = not flags & (os.O_WRONLY | os.O_RDWR)
        if only_reads and isinstance(path, str | os.PathLike) and _is_asked_for_by_user():
            found.append(Path(path).absolute())


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def start_listening() -> None:
    _listen()
    _thread.found = []


def stop_listening() -> list[Path]:
    found, _thread.found = getattr(_thread, "found", None) or [], None
    return found


def digests(found: list[Path], logdir: Path | None) -> dict[str, str]:
    """By name. The run's own output, and the caches and data of libraries, are left out."""
    by_name = {}
    for path in dict.fromkeys(found):
        is_system = path.parts[1] in ("proc", "sys", "dev", "etc") or ".cache" in path.parts
        is_output = logdir is not None and path.parent == logdir.absolute()
        if path.is_file() and not (is_system or is_output or is_installed(str(path))):
            with path.open("rb") as file:
                by_name[path.name] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return by_name
