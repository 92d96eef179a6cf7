"""The files under one fsspec URL, with retries and with errors that name their cause."""

import contextlib
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from ..errors import ConfigError, RunDirectoryError, require, warn

T = TypeVar("T")
RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 15, 30)
DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
DRIVERS |= dict.fromkeys(("az", "abfs", "abfss"), "adlfs")


class StoreError(RunDirectoryError):
    """The store cannot be reached, or refuses."""


class AccessDenied(StoreError):
    """The credentials do not allow it."""


def checked_url(url: str) -> str:
    """`url` without a closing slash. It raises if the URL cannot work, and contacts nobody."""
    protocol, _, rest = url.partition("://")
    require(
        not re.search(r"^[^/]*:.*@|\?", rest),
        f"This {protocol}:// URL holds a password or a query, which would be printed and stored. "
        "Leave it out, and give credentials in the driver's own configuration.",
    )
    require(
        rest.strip("/") and "::" not in url and not {".", ".."} & {*rest.split("/")},
        f"{url} names no folder. Write it in full, as in s3://bucket/runs/first.",
    )
    try:
        import fsspec

        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        fix = f"Run: pip install {DRIVERS[protocol]}" if protocol in DRIVERS else error
        raise ConfigError(f"The driver for {protocol}:// URLs is missing. {fix}") from error
    except ValueError:
        raise ConfigError(
            f"fsspec knows no {protocol}:// URLs. Use one such as s3:// or gs://, or a folder."
        ) from None
    rest = unquote(rest) if protocol == "file" else rest  # as `Path.as_uri` spells a space
    return f"{protocol}://{re.sub('/+', '/', rest).rstrip('/')}"


def _lasting_fix(error: Exception) -> str | None:
    """What to do about a failure that waiting will not mend; None for any other."""
    if isinstance(error, PermissionError) or re.search("(?i)credential|profile", repr(type(error))):
        return "Check the credentials in the driver's configuration, and what they allow"
    if isinstance(error, FileNotFoundError):
        return "Create the bucket, or correct the URL"
    if isinstance(error, NotImplementedError | ValueError | NotADirectoryError | FileExistsError):
        return "Correct the URL, or the driver's configuration"
    return "Write to it before Python exits" if "after interpreter shutdown" in str(error) else None


class ObjectStore:
    """Names are relative to `url`. A file appears there whole or not at all."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.is_down = False  # after a lasting failure, the next does not wait all over again

    @functools.cached_property
    def _driver(self) -> tuple[Any, str]:
        import fsspec

        # A cached listing would hide what other machines have written.
        return fsspec.url_to_fs(self.url, use_listings_cache=False)

    def _retried(self, verb: str, name: str, call: Callable[[Any, str], T]) -> T:
        waits = [] if self.is_down else list(RETRY_SECONDS)
        while True:
            try:
                system, root = self._driver
                result = call(system, f"{root}/{name}".rstrip("/"))
            except Exception as error:  # each driver has exceptions of its own
                cause = re.sub(r"\?\S+", "", f"{type(error).__name__}: {error}")  # no signatures
                problem = f"Cannot {verb} {self.url} ({cause[:300].rstrip('.')})"
                if (fix := _lasting_fix(error)) or not waits:
                    self.is_down = fix is None
                    fix = fix or "Run again once the store can be reached"
                    kind = AccessDenied if isinstance(error, PermissionError) else StoreError
                    raise kind(f"{problem}. {fix}.") from error
                warn(f"{problem}. Trying again in {waits[0]:g} s.")
                time.sleep(waits.pop(0))
            else:
                self.is_down &= verb == "read"  # a store may serve reads, and still refuse writes
                return result

    def _if_there(self, verb: str, name: str, call: Callable[[Any, str], T]) -> T | None:
        def attempt(system: Any, path: str) -> T | None:
            try:
                return call(system, path)
            except (FileNotFoundError, IsADirectoryError) as error:
                if "bucket does not exist" in str(error):
                    raise
                return None

        return self._retried(verb, name, attempt)

    def sizes(self) -> dict[str, int]:
        """Each file's size in bytes, by name, at any depth."""

        def find(system: Any, root: str) -> dict[str, int]:
            found = system.find(root, detail=True).items()
            return {path[len(root) + 1 :]: info["size"] for path, info in found}

        found = self._if_there("read", "", find) or {}
        # A key may be any text, but a mirror can hold only those that are paths within it.
        return {n: size for n, size in found.items() if not {"", ".", ".."} & {*n.split("/")}}

    def read(self, name: str) -> bytes | None:
        return self._if_there("read", name, lambda system, path: system.cat_file(path))

    def download(self, name: str, file: Path) -> bool:
        """False if the store has no such file."""

        def get(system: Any, path: str) -> bool:
            system.get_file(path, str(partial))
            return partial.is_file()

        partial = file.with_name(f".partial-{file.name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        if found := bool(self._if_there("read", name, get)):
            partial.replace(file)
        return found

    def upload(self, file: Path, name: str) -> None:
        def put(system: Any, path: str) -> None:
            if system.async_impl:  # the drivers of object stores, whose uploads are atomic
                return system.put_file(str(file), path)
            folder, _, last = path.rpartition("/")
            system.makedirs(folder, exist_ok=True)
            system.put_file(str(file), f"{folder}/.partial-{last}")
            system.mv(f"{folder}/.partial-{last}", path)

        self._retried("write to", name, put)

    def delete(self, name: str) -> None:
        def remove(system: Any, path: str) -> None:
            system.rm_file(path)
            if not system.async_impl and "/" in name:
                with contextlib.suppress(OSError):  # the folder holds more
                    system.rmdir(path.rpartition("/")[0])

        self._if_there("write to", name, remove)
