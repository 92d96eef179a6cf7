"""tensorboardX's `SummaryWriter`, on top of a run's own event file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboardX import FileWriter, SummaryWriter

from . import writers
from .event_file import EventFile


class _Unbuffered:
    """In place of tensorboardX's queue and thread."""

    def __init__(self, events: EventFile) -> None:
        self._events = events

    def add_event(self, event: Any) -> None:
        self._events.append(event.SerializeToString())

    def get_logdir(self) -> str:
        return str(self._events.folder)

    def flush(self) -> None:
        """Nothing is ever buffered."""

    close = reopen = flush


class _DirectFileWriter(FileWriter):
    def __init__(self, events: EventFile) -> None:
        self.event_writer = _Unbuffered(events)
        self._default_metadata: dict[str, Any] = {}


class EventWriter(SummaryWriter):
    """All of tensorboardX's `add_*` methods, and the usual `write_*` methods of CLU."""

    file_writer: Any

    def __init__(self, events: EventFile) -> None:
        self._events = events
        super().__init__(str(events.folder))

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _DirectFileWriter(self._events)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._events.write_scalars(step, scalars)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._events.write_texts(step, texts)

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
