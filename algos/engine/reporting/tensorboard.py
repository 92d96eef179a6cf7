"""A run's default writer: tensorboardX's `SummaryWriter`, with no queue before the disk.

tensorboardX hands events to a thread whose queue `flush` does not drain. A killed run would have
gaps before its last checkpoint, and a full disk would go unreported. Here each event is in the file
by the time the call returns.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import SupportsFloat
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from trainalgo.data.files.tfrecords import as_record

from ..errors import writing
from . import writers

PREFIX = "events.out.tfevents."


class _WithoutTorch:
    """Within the block, `import torch` fails on this thread, unless PyTorch is loaded already.

    tensorboardX imports PyTorch, if it is installed, only to name a type in its annotations, which
    takes about as long as a small job. A failed import leaves no trace in `sys.modules`.
    """

    def __enter__(self) -> None:
        self._thread = threading.get_ident()
        sys.meta_path = [self, *sys.meta_path]  # a new list: other threads may be reading the old

    def __exit__(self, *_: object) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("PyTorch is hidden while tensorboardX loads.", name=name)


with _WithoutTorch():
    from tensorboardX import FileWriter, SummaryWriter, embedding
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.proto.summary_pb2 import Summary
    from tensorboardX.utils import convert_to_HWC as convert_to_HWC
    from tensorboardX.utils import figure_to_image as figure_to_image


class _EventFile:
    """Takes the place of tensorboardX's `EventFileWriter`, which holds the queue and the thread.

    The file is created at the first event, so that a run that is refused leaves nothing behind.
    tensorboardX's `RecordWriter` is not used: it cannot append, and its checksum is pure Python.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None
        self._purge_step: int | None = None

    def restart(self, folder: Path, purge_step: int) -> None:
        if folder != self.folder or set(folder.glob(f"{PREFIX}*")) - {self._path}:
            self.folder, self._path, self._purge_step = folder, None, purge_step

    def _create(self) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        earlier = [path.name for path in self.folder.glob(f"{PREFIX}*")]
        # TensorBoard reads files in the order of their names, so the new name must sort last,
        # even within one second or after a clock was set back.
        stamps = [int(m[0]) + 1 for name in earlier if (m := re.search(r"\d{10}", name))]
        self._path = self.folder / f"{PREFIX}{max([int(time.time()), *stamps])}.trainalgo"
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # The first START opens the run. Each later START purges the events from its step on.
        if self._purge_step is not None or not earlier:
            start = SessionLog(status=SessionLog.START)
            self.add_event(Event(wall_time=time.time(), step=self._purge_step, session_log=start))
        return self._path

    def add_event(self, event: Event) -> None:
        with writing(self.folder):
            path = self._path or self._create()
            try:
                with path.open("ab") as file:
                    file.write(as_record(event.SerializeToString()))
            except OSError:
                self._path = None  # readers stop at a torn record, so later events need a new file
                raise

    def get_logdir(self) -> str:
        return os.fspath(self.folder)

    def flush(self) -> None:
        """Nothing is ever buffered."""

    close = reopen = flush


class _DirectFileWriter(FileWriter):
    def __init__(self, file: _EventFile) -> None:
        self.event_writer = file
        self._default_metadata: dict[str, float] = {}


class EventWriter(SummaryWriter):
    """All of tensorboardX's `add_*` methods, and the usual `write_*` methods of CLU."""

    file_writer: FileWriter | None

    def __init__(self, folder: Path) -> None:
        self._file = _EventFile(folder)
        super().__init__(os.fspath(folder))

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _DirectFileWriter(self._file)
            self.all_writers = {self.logdir: self.file_writer}
        return self.file_writer

    def restart(self, folder: Path, purge_step: int) -> None:
        """Goes on in `folder`, hiding what earlier processes logged there from `purge_step` on."""
        self.logdir = os.fspath(folder)
        self._file.restart(folder, purge_step)

    def write_scalars(self, step: int, scalars: Mapping[str, SupportsFloat]) -> None:
        """Writes one event. `add_scalar` would rename tags such as `top@5`, and warn of NaN."""
        values = [
            Summary.Value(tag=writers.valid_utf8(tag), simple_value=float(value))
            for tag, value in scalars.items()
        ]
        self._get_file_writer().add_summary(Summary(value=values), step)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in texts.items():
            writers.write_text(self, tag, text, step)

    def write_images(self, step: int, images: Mapping[str, ArrayLike]) -> None:
        """Each image is `[height, width, channels]` or `[images, height, width, channels]`."""
        for tag, image in images.items():
            layout = "NHWC" if np.ndim(image) == 4 else "HWC"
            self.add_image(tag, np.asarray(image), step, dataformats=layout)

    def write_histograms(
        self,
        step: int,
        arrays: Mapping[str, ArrayLike],
        num_buckets: Mapping[str, int] | None = None,
    ) -> None:
        for tag, array in arrays.items():
            self.add_histogram(tag, np.asarray(array), step, bins=(num_buckets or {}).get(tag, 30))

    def write_hparams(self, hparams: Mapping[str, object]) -> None:
        writers.write_hparams(self, hparams)

    def write_embedding(
        self, step: int, tag: str, points: np.ndarray, labels: Sequence[str] | None
    ) -> None:
        """Writes the projector's files for `points` `[rows, width]`, once for each step and tag.

        `add_embedding` would list them twice when a finished run is run again.
        """
        place = f"{step:05}/{quote(tag, safe='').replace('.', '%2E')}"
        logdir, escaped_tag = Path(self._file.folder), json.dumps(tag)[1:-1]
        if (logdir / place).exists():
            return
        with writing(logdir):
            (logdir / place).mkdir(parents=True)
            np.savetxt(logdir / place / "tensors.tsv", points, "%.4f", "\t")
            if labels is not None:
                embedding.make_tsv(labels, str(logdir / place))
            embedding.append_pbtxt(labels, None, str(logdir), place, step, escaped_tag)
