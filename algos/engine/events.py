"""A tensorboardX writer whose events are in the file by the time each call returns.

tensorboardX's own hands them to a thread whose queue `flush` does not drain, so a killed run
would have gaps before its last checkpoint, and a full disk would go unreported.
"""

import re
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from trainalgo.algos.engine import writers
from trainalgo.algos.engine.files import writing

PREFIX = "events.out.tfevents."


class _EventFile:
    """Created at the first event, so that a run that is refused leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None
        self._purge_step: int | None = None

    def restart(self, folder: Path, purge_step: int) -> None:
        if folder != self.folder or set(folder.glob(f"{PREFIX}*")) - {self._path}:
            self.folder, self._path, self._purge_step = folder, None, purge_step

    def _create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        earlier = [path.name for path in self.folder.glob(f"{PREFIX}*")]
        # TensorBoard reads files in the order of their names, whatever the clocks said.
        stamps = [int(m[0]) + 1 for name in earlier if (m := re.search(r"\d{10}", name))]
        self._path = self.folder / f"{PREFIX}{max([int(time.time()), *stamps])}.trainalgo"
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # The first START opens the run; each later one drops the events from its step on.
        if self._purge_step is not None or not earlier:
            start = SessionLog(status=SessionLog.START)
            step = self._purge_step or 0
            self.add_event(Event(wall_time=time.time(), step=step, session_log=start))

    def add_event(self, event: Any) -> None:
        data = event.SerializeToString()
        pieces = (struct.pack("<Q", len(data)), data)
        record = b"".join(piece + struct.pack("<I", masked_crc32c(piece)) for piece in pieces)
        with writing(self.folder):
            if self._path is None:
                self._create()
            assert self._path is not None
            try:
                with self._path.open("ab") as file:
                    file.write(record)
            except OSError:
                self._path = None  # readers stop at a torn record, so later events need a new file
                raise

    def get_logdir(self) -> str:
        return str(self.folder)

    def flush(self) -> None:
        """Nothing is ever buffered."""

    close = reopen = flush


class _DirectFileWriter(FileWriter):
    def __init__(self, events: _EventFile) -> None:
        self.event_writer = events
        self._default_metadata: dict[str, Any] = {}


class EventWriter(SummaryWriter):
    """All of tensorboardX's `add_*` methods, and the usual `write_*` methods of CLU."""

    file_writer: Any

    def __init__(self, logdir: Path) -> None:
        self._events = _EventFile(logdir)
        super().__init__(str(logdir))

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _DirectFileWriter(self._events)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer

    def restart(self, logdir: Path, purge_step: int) -> None:
        """Goes on in `logdir`, hiding what earlier processes logged there from `purge_step` on."""
        self.logdir = str(logdir)
        self._events.restart(logdir, purge_step)

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        values = [Summary.Value(tag=tag, simple_value=float(v)) for tag, v in scalars.items()]
        self._get_file_writer().add_summary(Summary(value=values), step)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in texts.items():
            self.add_text(tag, text, step)

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each is `[height, width, channels]`, or has a leading axis of several."""
        for tag, image in images.items():
            layout = "NHWC" if np.ndim(image) == 4 else "HWC"
            self.add_image(tag, np.asarray(image), step, dataformats=layout)

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        for tag, array in arrays.items():
            self.add_histogram(tag, np.asarray(array), step, bins=(num_buckets or {}).get(tag, 30))

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        writers.write_hparams(self, hparams)
