"""`Tracker`: a writer that keeps one tracked run for a run directory, and sends to it in batches.

Trackers cannot delete points, so each tag has a mark of how far it was sent. A resumed run takes
some steps again with the same results, and only what lies beyond the marks is sent.
"""

import atexit
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, SupportsFloat

import numpy as np

from ..errors import ConfigError, RunDirectoryError, warn

SECONDS_BETWEEN_BATCHES = 5.0
SECONDS_TO_FLUSH = 5.0  # a tracker that hangs must not hold up a preempted job's checkpoint
_connecting = threading.Lock()  # the members of a vmapped sweep start on threads, all at once

Status = Literal["finished", "paused", "failed"]
Marks = dict[str, Sequence[int]]
"""By `Point.key`, the last step that was sent and the checksum of its value."""


class Point(NamedTuple):
    kind: Literal["scalar", "text", "image"]
    tag: str
    step: int
    value: Any  # a float, a string, or uint8 `[height, width, channels]`

    @property
    def key(self) -> str:
        return f"{self.kind}:{self.tag}"

    @property
    def mark(self) -> Sequence[int]:
        if self.kind == "scalar":  # timings differ between two attempts at one step
            data = b"" if self.tag.startswith("speed/") else struct.pack("d", self.value)
        else:
            data = self.value.encode() if self.kind == "text" else self.value.tobytes()
        return [self.step, zlib.crc32(data)]


class Service(Protocol):
    """A connection to one tracked run, through its library."""

    title: ClassVar[str]
    id: str

    def __init__(self, id: str | None, name: str | None, trains: bool) -> None:
        """Continues the run `id`, or makes one. If it `trains`, it is marked as running."""

    @staticmethod
    def spelt(tag: str) -> str:
        """`tag` as the library accepts it."""

    def marks(self) -> Marks | None:
        """How far the tracked run says that it got; None if it cannot be asked."""

    def send(self, points: list[Point], settings: dict[str, Any], marks: Marks) -> None: ...

    def close(self, status: Status) -> None: ...


class Records(Protocol):
    """Where the ids and marks are kept, by the tracker's name."""

    def holds_run(self) -> bool: ...

    def has(self, name: str) -> bool: ...

    def load(self, name: str) -> tuple[str | None, Marks]: ...

    def save(self, name: str, id: str | None, marks: Marks) -> None: ...


class Tracker:
    """Collects what is logged, for a background thread to send. It connects on the caller's.

    `step` gives the run's present step, and `label` the name for a new tracked run.
    """

    def __init__(
        self,
        name: str,
        service: type[Service],
        records: Records,
        step: Callable[[], int],
        label: Callable[[], str | None],
    ) -> None:
        self.name, self.title, self._kind = name, service.title, service
        self._records, self._step, self._label = records, step, label
        self._service: Service | None = None
        self._id: str | None = None
        self._sent: Marks = {}
        self._earlier: Marks = {}  # what was sent before this resume
        self._skips, self._is_resumed = True, False
        self._first_step: int | None = None  # None until it is known which run this is
        self._status: Status | None = None  # how the last call ended; None while one trains
        self._held: list[Point] = []  # logged before it was known which run this is
        self._points: list[Point] = []
        self._settings: dict[str, Any] = {}
        self._settings_sent: dict[str, Any] = {}
        self._queue_lock, self._send_lock = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None
        self._has_warned = self._is_unreachable = False

    def begin(self, saved_step: int | None, is_changed: bool) -> int:
        """Decides which tracked run this is, and returns the last step that it has already.

        Args:
            saved_step: of the checkpoint that is resumed, if one is.
            is_changed: whether it goes on with other settings, so that repeated steps differ.
        """
        if saved_step is not None:
            self.end(self._status or "paused")
            self._id, self._sent = self._records.load(self.name)
            self._earlier, self._skips = dict(self._sent), not is_changed
            self._is_resumed = True
        elif self._id is None and self._step():  # named again, or only now, on a live object
            self._id, self._sent = self._records.load(self.name)
        self._first_step = self._step() if saved_step is None else saved_step
        self._status, self._has_warned, self._is_unreachable = None, False, False
        if not (self._first_step or self._id or saved_step is not None):
            try:
                self._connect()
            except (ConfigError, RunDirectoryError):
                raise
            except Exception as error:
                raise ConfigError(
                    f"{self.title} could not start a run: {error} See to its environment "
                    f"variables, or leave out the writer {self.name!r}."
                ) from error
        held, self._held = self._held, []
        self._add(held)
        return max((mark[0] for mark in self._earlier.values()), default=0)

    def _connect(self) -> None:
        with _connecting:
            service = self._kind(self._id, self._label(), self._status is None)
        if service.id != self._id:
            self._id, self._sent, self._earlier, self._settings_sent = service.id, {}, {}, {}
        elif self._is_resumed and (marks := service.marks()) is not None:
            # The directory's marks lag if the run moved to another machine.
            media = {k: m for k, m in self._earlier.items() if not k.startswith("scalar:")}
            self._earlier = media | marks
            self._sent = dict(self._earlier)
        self._service, self._is_resumed = service, False
        atexit.register(self._at_exit)  # after the library's own hook, so that it runs first
        self._records.save(self.name, self._id, self._sent)

    def _is_new(self, point: Point) -> bool:
        mark = self._earlier.get(point.key) if self._skips else None
        if mark is None or point.step > mark[0]:
            return True
        return point.step == mark[0] and point.mark != list(mark)

    def _add(self, points: list[Point]) -> None:
        if not points or self._is_unreachable:
            return
        if self._first_step is None:
            self._held += points
            if not self._records.holds_run():  # nothing can be resumed: a loop by hand is live
                self.begin(None, False)
            return
        if self._service is None:
            has_trained = self._step() > self._first_step
            if has_trained or (self._id and any(map(self._is_new, points))):
                with self._guarded():
                    self._connect()
                self._is_unreachable = self._service is None
        if self._service is not None:
            with self._queue_lock:
                self._points += filter(self._is_new, points)
                if self._timer is None:
                    self._timer = threading.Timer(SECONDS_BETWEEN_BATCHES, self._send)
                    self._timer.daemon = True
                    self._timer.start()
        self._warn_of_error()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = error

    def _warn_of_error(self) -> None:
        if (error := self._error) is not None and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self.title} failed, so its curves may have gaps. Training, history and other "
                f"writers are not affected. {type(error).__name__}: {str(error)[:300]}"
            )
        if error is not None:
            self._error = None

    def _send(self) -> None:
        with self._send_lock, self._guarded():
            with self._queue_lock:
                if self._timer:
                    self._timer.cancel()
                points, self._points, self._timer = self._points, [], None
                known = self._settings_sent
                settings = {n: v for n, v in self._settings.items() if known.get(n) is not v}
            if self._service is None or not (points or settings):
                return
            self._settings_sent = known | settings  # not tried again, lest they block every batch
            marks = self._sent | {point.key: point.mark for point in points}
            self._service.send(points, settings, marks)
            self._sent = marks
            self._records.save(self.name, self._id, marks)

    def flush(self) -> None:
        if self._service is not None:
            sender = threading.Thread(target=self._send, daemon=True)
            sender.start()
            sender.join(SECONDS_TO_FLUSH)
            self._warn_of_error()

    def end(self, status: Status) -> None:
        """Sends what is left, and marks the tracked run. Logging to it later connects again."""
        is_unmarked = self._id and self._status is None and self._service is None
        if status == "failed" and is_unmarked and not self._is_unreachable:
            with self._guarded():  # a resume that failed before it had anything to log
                self._connect()
        self._status = status
        if self._service is not None:
            self._send()
            service, self._service = self._service, None
            atexit.unregister(self._at_exit)
            with self._guarded():
                service.close(status)
        self._warn_of_error()

    def _at_exit(self) -> None:
        has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self.end(self._status or ("failed" if has_crashed else "finished"))

    def write_scalars(self, step: int, scalars: Mapping[str, SupportsFloat]) -> None:
        spelt = self._kind.spelt
        self._add([Point("scalar", spelt(t), int(step), float(v)) for t, v in scalars.items()])

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._add([Point("text", self._kind.spelt(t), int(step), v) for t, v in texts.items()])

    def write_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Each image is uint8 `[height, width, channels]`."""
        spelt = self._kind.spelt
        self._add([Point("image", spelt(t), int(step), np.array(v)) for t, v in images.items()])

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        with self._queue_lock:
            self._settings |= {n: v for n, v in hparams.items() if self._settings.get(n) != v}
