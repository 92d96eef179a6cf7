"""TensorBoard's event files, with each event in the file by the time the call returns.

tensorboardX hands events to a thread whose queue `flush` does not drain, so a killed run would have
gaps before its last checkpoint, and a full disk would go unreported. It also imports PyTorch if
that is installed, which takes longer than a short job. So what the engine itself writes is
encoded here, by the field numbers of TensorBoard's protocol buffers.
"""

import json
import re
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from trainalgo.data.files.checksums import masked_crc

from ..storage.run_directory import writing

PREFIX = "events.out.tfevents."
START, STRING_TYPE = 1, 7


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _message(fields: Mapping[int, Any]) -> bytes:
    """A dict is a message, a list a repeated field, and a float a double."""
    encoded = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, np.float32):
                kind, content = 5, struct.pack("<f", value)
            elif isinstance(value, float):
                kind, content = 1, struct.pack("<d", value)
            elif isinstance(value, int):
                kind, content = 0, _varint(value % 2**64)
            else:
                body = (
                    _message(value) if isinstance(value, dict) else value.encode(errors="replace")
                )
                kind, content = 2, _varint(len(body)) + body
            encoded += _varint(number << 3 | kind) + content
    return encoded


class EventFile:
    """Created at the first event, so that a run that is refused leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None
        self._purge_step: int | None = None

    def restart(self, folder: Path, purge_step: int) -> None:
        """Goes on in `folder`, hiding what earlier processes logged there from `purge_step` on."""
        if folder != self.folder or set(folder.glob(f"{PREFIX}*")) - {self._path}:
            self.folder, self._path, self._purge_step = folder, None, purge_step

    def _create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        earlier = [path.name for path in self.folder.glob(f"{PREFIX}*")]
        # TensorBoard reads files in the order of their names, whatever the clocks said.
        stamps = [int(m[0]) + 1 for name in earlier if (m := re.search(r"\d{10}", name))]
        self._path = self.folder / f"{PREFIX}{max([int(time.time()), *stamps])}.trainalgo"
        self._event(0, {3: "brain.Event:2"})
        # The first START opens the run; each later one drops the events from its step on.
        if self._purge_step is not None or not earlier:
            self._event(self._purge_step or 0, {7: {1: START}})

    def append(self, event: bytes) -> None:
        record = b"".join(p + masked_crc(p) for p in (struct.pack("<Q", len(event)), event))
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

    def _event(self, step: int, fields: dict[int, Any]) -> None:
        self.append(_message({1: time.time(), 2: int(step), **fields}))

    def _summary(self, step: int, values: list[dict[int, Any]]) -> None:
        self._event(step, {5: {1: values}})

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        with np.errstate(over="ignore"):
            self._summary(step, [{1: tag, 2: np.float32(float(v))} for tag, v in scalars.items()])

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in texts.items():
            tensor = {1: STRING_TYPE, 2: {2: {1: 1}}, 8: text}
            self._summary(step, [{1: f"{tag}/text_summary", 8: tensor, 9: {1: {1: "text"}}}])

    def write_hparams(self, hparams: Mapping[str, bool | float | str]) -> None:
        """With no summary of an experiment, TensorBoard compares runs on all that they logged."""

        def typed(value: bool | float | str) -> dict[int, Any]:
            if isinstance(value, bool | str):
                return {4 if isinstance(value, bool) else 3: value}
            return {2: float(value)}

        session = {1: [{1: name, 2: typed(value)} for name, value in hparams.items()]}
        metadata = {1: {1: "hparams", 2: {3: session}}}
        self._summary(0, [{1: "_hparams_/session_start_info", 9: metadata}])

    def add_embedding(
        self, points: np.ndarray, labels: Sequence[str] | None, global_step: int, tag: str
    ) -> None:
        """The projector's files for `points` `[rows, width]`, unless they are there already."""
        place = f"{global_step:05}/{quote(tag, safe='').replace('.', '%2E')}"
        folder, entry = self.folder / place, {"tensor_name": f"{tag}:{global_step:05}"}
        if folder.exists():
            return
        with writing(self.folder):
            folder.mkdir(parents=True)
            np.savetxt(folder / "tensors.tsv", points, "%.4f", "\t")
            entry["tensor_path"] = f"{place}/tensors.tsv"
            if labels is not None:
                (folder / "metadata.tsv").write_text("\n".join([*labels, ""]), encoding="utf-8")
                entry["metadata_path"] = f"{place}/metadata.tsv"
            fields = " ".join(f"{name}: {json.dumps(value)}" for name, value in entry.items())
            with (self.folder / "projector_config.pbtxt").open("a") as config:
                config.write(f"embeddings {{ {fields} }}\n")
