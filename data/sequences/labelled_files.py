"""What series, recordings and texts share: labels that are cells, and a file for each split."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..assembly import Chosen, Parts
from ..copies import digests_of
from ..dataset import Holdout
from ..errors import DataError, listing
from ..files.reading import about, decode, read_bytes, text_lines
from ..options import ReadOptions
from ..spelling import category_key, match_column, target_columns
from ..tables import sources
from ..tables.column_reader import ColumnReader
from ..tables.formats.rows import EMPTY_FILE
from . import text_columns
from .discovery import file_to_score, split_files
from .preprocessing import Kind
from .reader import SequenceReader, SequenceRequest
from .series_arrays import Layout
from .series_layouts import find_layout


class LabelledFileReader(SequenceReader, ColumnReader):
    """Examples come as a list. Two are copies if their `content` is equal."""

    def find_splits(self) -> dict[str, Any]:
        path, test_path = self.request.path, self.request.test_path
        files = _training_files(path)
        if test_path is not None:
            files["test"] = file_to_score(test_path)
        elif path.is_file():
            twin = path.with_name(path.name.replace("_TRAIN", "_TEST").replace("_train", "_test"))
            if twin != path and twin.is_file():
                note = f"{twin.name} is not used. To test on it, give --data {path.parent}."
                self.notes.append(note)
        return files

    def content(self, example: Any) -> str | np.ndarray:
        """What makes two examples copies: by default their values, whatever their times or rate."""
        values = example[0].astype(np.float32)
        return np.where(np.isnan(values), np.float32("nan"), values + 0)  # one NaN, and no -0.0

    def find_copies(self, parts: Parts) -> None:
        for part in parts.values():
            part.keys = digests_of(map(self.content, self.examples_of(part.every_row())))

    def holdout(self, parts: Parts, chosen: Chosen) -> Holdout:
        digests = {name: some.keys for name, some in chosen.items()}
        return dataclasses.replace(super().holdout(parts, chosen) or Holdout(), digests=digests)

    def given_sources(self, parts: Parts) -> dict[str, object]:
        return {"validation": parts["validation"].examples.source} if "validation" in parts else {}

    def identifiers_in(self, frame: pd.DataFrame) -> dict[str, np.ndarray]:
        """The identifier and --keep columns of `frame`, as text, to copy to the predictions."""
        wanted = (*self.fitted.identifiers, *self.request.keep)
        found = {name: match_column(name, frame.columns) for name in wanted}
        return {n: text_columns.as_text(frame[s]).to_numpy(object) for n, s in found.items() if s}

    def could_be_label(self, cell: str) -> bool:
        if self.fitted.classes is None:
            return re.fullmatch(r"[-+]?\d*\.?\d+", cell.strip()) is not None
        return category_key(cell) in map(category_key, self.fitted.classes)


def _training_files(path: Path) -> dict[str, Path]:
    if "train" not in (files := split_files(path)):
        raise DataError(
            f"{path} has only {listing(f.name for f in files.values())}; add its _TRAIN file."
        )
    return files


class FirstTable(NamedTuple):
    """The training table, which must be read to tell whether it holds texts or series."""

    frame: pd.DataFrame
    layout: Layout | None  # None for a table of texts
    target: str | None
    named: bool  # whether it has a header

    @property
    def kind(self) -> Kind:
        return "text" if self.layout is None else "series"


def read_first_table(request: SequenceRequest) -> FirstTable:
    target, options, notes = request.target, request.sequence_options, request.notes
    path = _training_files(request.path)["train"]
    if path.is_dir():
        frame = text_columns.read_text_folder(path, request.options, notes)
        return FirstTable(frame, None, target or "label", True)
    known = [*options.text, *options.series_by, *([] if target is None else [target])]
    table = sources.read_first(path, known, request.options, notes)
    frame, layout = table.frame, getattr(request.earlier, "layout", None)
    asked = options.series_by or options.step_by or options.channels
    if request.earlier is not None and layout and not asked:
        (earlier,) = target_columns(request.earlier.target) or (None,)
        return FirstTable(frame, layout, target or earlier, table.named)
    with about(path, notes):
        is_told = options.text or options.tokenizer or (request.pretrained and not asked)
        worded = is_told or (not asked and text_columns.holds_prose(frame))
        found = None if worded else find_layout(frame, table.named, target, options)
    layout, target = found or (None, target)
    return FirstTable(frame, layout, target, table.named)


def read_lines(path: Path, options: ReadOptions, notes: list[str]) -> tuple[pd.Series, list[int]]:
    """The lines that hold anything, by number, and the numbers of the empty ones among them."""
    content = read_bytes(path)
    with about(path, notes) as found:
        numbered = enumerate(text_lines(decode(content, options.encoding, found)), 1)
        rows = {number: line.rstrip("\r\n") for number, line in numbered if line.strip()}
        if not rows:
            raise DataError(EMPTY_FILE)
    return pd.Series(rows, dtype="str"), [n for n in range(1, max(rows)) if n not in rows]
