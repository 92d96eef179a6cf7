"""Checkpoints on disk: written whole or not at all, in the background, and verified when read.

`docs/architecture.md` describes the format.
"""

import hashlib
import json
import shutil
import tempfile
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import hosts
from ..errors import RunDirectoryError, listed, warn, writing
from . import frozen_arrays
from .array_files import load_arrays, save_arrays
from .files import sync
from .json_values import Unencodable, decode, encode
from .locations import changing, fetch, is_stored
from .older_formats import with_run_records

FORMAT = 5
MANIFEST, STATE, HISTORY = "manifest.json", "state.json", "history.jsonl"


class Damaged(Exception):
    """A checkpoint's files are missing, or do not match its manifest."""


class Background:
    """Runs one job at a time on a daemon thread, which does not hold up the process's exit."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._result: Any = None
        self._error: BaseException | None = None

    def start(self, job: Callable[[], Any]) -> None:
        def work() -> None:
            try:
                self._result = job()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=work, name="trainalgo-checkpoint", daemon=True)
        self._thread.start()

    @property
    def failed(self) -> bool:
        return self._error is not None

    def wait(self) -> Any:
        """Waits for the job, and returns its result or raises its exception, once."""
        if self._thread is not None:
            self._thread.join()
        result, error = self._result, self._error
        self._thread = self._result = self._error = None
        if error is not None:
            raise error
        return result


def _checksums(folder: Path) -> dict[str, str]:
    sums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != folder / MANIFEST:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            sums[path.relative_to(folder).as_posix()] = digest
    return sums


def _seal(manifest: dict[str, Any]) -> str:
    """The manifest's own checksum."""
    body = {name: value for name, value in manifest.items() if name != "seal"}
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format"])
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{MANIFEST} is missing or unreadable") from error
    if version > FORMAT:
        raise RunDirectoryError(
            f"{folder} has format {version}, and this trainalgo reads up to format {FORMAT}. "
            "Upgrade trainalgo to open it."
        )
    if manifest.get("seal") != _seal(manifest):
        raise Damaged(f"{MANIFEST} was altered")
    return manifest


def _history_line(row: dict[str, Any]) -> bytes:
    """A history row as JSON. Whatever a callback added that JSON cannot hold is kept as text."""
    plain = {}
    for name, value in row.items():
        value = value.tolist() if hasattr(value, "tolist") else value
        try:
            arrays: dict[str, Any] = {}
            encoded = encode(value, arrays)
            plain[str(name)] = str(value) if arrays else encoded
        except Unencodable:
            plain[str(name)] = str(value)
    return json.dumps(plain).encode() + b"\n"


class CheckpointFolder:
    """The numbered checkpoints of one run directory."""

    def __init__(self, logdir: Path) -> None:
        self.path = logdir / "checkpoints"
        self.background = Background()
        self._damaged: list[Path] = []  # found by `load`, and set aside at the next save
        self._unreadable: set[str] = set()  # damaged archives, which a save must not count on
        # History rows are encoded once and kept, since short epochs make hundreds of thousands.
        self._history: list[dict[str, Any]] | None = None
        self._lines: list[bytes] = []

    def listing(self) -> list[Path]:
        """The checkpoints' folders, oldest first."""
        found = (path for path in self.path.glob("*") if path.name.isdecimal())
        return sorted(found, key=lambda path: int(path.name))

    def require_writable(self) -> None:
        """Raises now, before any training, if the first save would fail for lack of access."""
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=self.path).close()

    def _at_step(self, step: int) -> list[Path]:
        steps = {}
        for folder in (folders := self.listing()):
            with suppress(Damaged):
                steps[folder] = _read_manifest(folder)["step"]
        if steps and step not in steps.values():
            kept = listed(map(str, sorted({*steps.values()})), most=50)
            raise RunDirectoryError(
                f"{self.path.parent} has no checkpoint of step {step}; it keeps steps {kept}. "
                "A run keeps more with Checkpoints(keep=), or --checkpoints.keep."
            )
        return [folder for folder in steps if steps[folder] == step] or folders

    def outline(self) -> tuple[dict[str, Any], list[bytes]] | None:
        """The newest checkpoint's state and lines of history, undecoded. It reads no arrays, so
        it raises `Damaged` only if they are missing, or for the other files."""
        for folder in self.listing()[-1:]:
            sums = _read_manifest(folder)["files"]
            shared = (self.path / name for name in _frozen_files([folder]))
            for file in (*(folder / name for name in sums), *shared):
                if not is_stored(file):
                    raise Damaged(f"{file.name} is missing")
            texts = {name: fetch(folder / name).read_bytes() for name in (STATE, HISTORY)}
            for name, text in texts.items():
                if hashlib.sha256(text).hexdigest() != sums[name]:
                    raise Damaged(f"{name} is truncated or altered")
            return json.loads(texts[STATE]), texts[HISTORY].splitlines()
        return None

    def load(self, step: int | None = None) -> dict[str, Any] | None:
        """The newest whole checkpoint, of `step` if given; None if there has never been one."""
        self._damaged, problems = [], []
        for folder in reversed(self.listing() if step is None else self._at_step(step)):
            try:
                contents = self._read(folder)
            except Damaged as problem:
                self._damaged.append(folder)
                problems.append(f"{folder} is damaged ({problem})")
                continue
            except OSError as error:
                raise RunDirectoryError(f"Cannot read {folder}: {error}.") from error
            if problems:
                warn(f"{'; '.join(problems)}. Using checkpoint {folder.name} instead.")
            return contents
        if problems:
            raise RunDirectoryError(
                f"No checkpoint is whole: {'; '.join(problems)}. Restore one from a backup, or "
                "start again in another logdir."
            )
        return None

    def _read(self, folder: Path) -> dict[str, Any]:
        manifest, found = _read_manifest(folder), _checksums(Path(fetch(folder)))
        for name, digest in manifest["files"].items():
            if found.get(name) != digest:
                raise Damaged(f"{name} is {'truncated or altered' if name in found else 'missing'}")
        # Orbax runs an event loop, which clashes with a notebook's own on the main thread.
        self.background.start(lambda: load_arrays(Path(folder)))
        arrays = self.background.wait()
        if entry := manifest.get("frozen"):
            try:
                arrays |= frozen_arrays.load(self.path, entry)
            except frozen_arrays.UNREADABLE as error:
                self._unreadable.add(entry["file"])
                raise Damaged(f"{entry['file']} is missing, truncated or altered") from error
        contents = decode(json.loads((folder / STATE).read_bytes()), arrays)
        contents = contents if manifest["format"] > 3 else with_run_records(contents)
        lines = (folder / HISTORY).read_bytes().splitlines()
        return contents | {"history": [decode(json.loads(line), {}) for line in lines]}

    def save(
        self,
        contents: dict[str, Any],
        history: list[dict[str, Any]],
        is_best: bool,
        keep: int,
        frozen: Collection[Any] = (),
    ) -> None:
        """Encodes now, and writes in the background, so no array in `contents` may be donated.

        Those of its arrays that are `frozen` are stored once for all checkpoints.
        """
        arrays: dict[str, Any] = {}
        state = json.dumps(encode(contents, arrays), allow_nan=False).encode()
        known = self._lines if history is self._history else []
        self._lines = known + [_history_line(row) for row in history[len(known) :]]
        self._history = history
        files = {STATE: [state], HISTORY: self._lines}
        manifest = {"format": FORMAT, "step": contents["step"], "best": is_best}
        if not hosts.several():
            return self.background.start(lambda: self._write(manifest, files, arrays, keep, frozen))
        # Several hosts save on this thread, as they must reach collective operations in one order.
        self.background.wait()
        if hosts.leads():
            self._write(manifest, files, arrays, keep, frozen)
        else:
            with writing(self.path, Exception):
                keys = frozen_arrays.keys_of(arrays, frozen)
                save_arrays(self.path / "partial", {n: arrays[n] for n in arrays if n not in keys})
        hosts.greatest([0])  # a barrier: no host goes on, or exits, before the checkpoint is whole

    def _write(
        self,
        manifest: dict[str, Any],
        files: dict[str, list[bytes]],
        arrays: Any,
        keep: int,
        frozen: Collection[Any],
    ) -> None:
        scratch = Path(self.path, "partial")
        with changing(self.path), writing(self.path, Exception):
            try:
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir(parents=True)
                keys = frozen_arrays.keys_of(arrays, frozen)
                save_arrays(scratch, {name: arrays[name] for name in arrays if name not in keys})
                while self._unreadable:
                    (self.path / Path(self._unreadable.pop()).name).unlink(missing_ok=True)
                if keys:
                    manifest["frozen"] = frozen_arrays.store(self.path, arrays, keys)
                for name, pieces in files.items():
                    (scratch / name).write_bytes(b"".join(pieces))
                manifest["files"] = _checksums(scratch)
                (scratch / MANIFEST).write_text(json.dumps(manifest | {"seal": _seal(manifest)}))
                for path in (*scratch.rglob("*"), scratch):
                    sync(path)
                number = max((int(path.name) for path in self.listing()), default=0) + 1
                scratch.rename(self.path / f"{number:06d}")
                sync(self.path)
                self._prune(keep, scratch)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

    def _prune(self, keep: int, scratch: Path) -> None:
        while self._damaged:  # renamed, so that damaged folders do not count towards `keep`
            folder = self._damaged.pop()
            folder.rename(folder.with_name(f"{folder.name}.damaged"))
        folders = self.listing()
        best = next((folder for folder in reversed(folders) if _is_best(folder)), None)
        for folder in folders[:-keep]:
            if folder != best:
                # Renamed first, so that a kill never leaves half a checkpoint under a number.
                shutil.rmtree(folder.rename(scratch))
        if archives := list(self.path.glob(frozen_arrays.PATTERN)):
            used = _frozen_files(self.listing())
            for archive in archives:
                if archive.name not in used:
                    archive.unlink()


def _frozen_files(folders: list[Path]) -> set[str]:
    names = set()
    for folder in folders:
        with suppress(Damaged, KeyError):
            names.add(_read_manifest(folder)["frozen"]["file"])
    return names


def _is_best(folder: Path) -> bool:
    try:
        return bool(_read_manifest(folder)["best"])
    except Damaged:
        return False
