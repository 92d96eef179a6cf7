"""`TablePreprocessing`: the fitted map from a table's columns to a matrix of features."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..encoder_inputs import TextEmbedder
from ..errors import DataError, counted, listing, suggestion
from ..files.reading import is_frame
from ..options import ReadOptions
from ..preprocessing import restoring
from ..spelling import ROW_WEIGHTS, Target, match_column, target_columns
from ..split import Batch
from .columns.encoders import CYCLE_WIDTHS, CategoricalColumn, Column, DateColumn, NumericColumn
from .columns.texts import TextColumn, tidied
from .features import EncodedTable

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 2
# Several targets or labels, and columns of text, have later formats, which earlier readers refuse.
FORMAT_OF_SEVERAL, FORMAT_OF_TEXT = 3, 4


@dataclass(frozen=True, repr=False)
class TablePreprocessing:
    """Column kinds, categories, scales and bins, learnt from training rows alone.

    Attributes:
        columns: The encoder of each column in use, in the order of the features.
        ignored: Why each other column is left out, by name.
        target: The name of the column to predict, if there is one; a tuple for several.
        classes: The label that each class number stands for; None unless a row has one class.
        ranges: The least and greatest training value of each numeric column.
        units: The unit of each numeric column that had one.
        format: 1 if it was saved by release 0.1, which read 5% as 5 and knew no other units.
        labels: For several labels a row, the one that each of the target's entries stands for.
        encoder: The "source" and "digest" of the pretrained encoder of any columns of text.
        embedder: That encoder itself, which `to_dict` leaves out and `load_run` restores.
    """

    columns: tuple[Column, ...]
    ignored: dict[str, str] = field(default_factory=dict)
    target: Target | None = None
    classes: tuple[str, ...] | None = None
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    format: int = FORMAT
    labels: tuple[str, ...] | None = None
    encoder: dict[str, str] | None = None
    embedder: TextEmbedder | None = field(default=None, compare=False)

    @classmethod
    def fit(
        cls,
        frame: pd.DataFrame,
        target: str | Sequence[str] | None = None,
        *,
        classes: tuple[str, ...] | None = None,
        options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
        notes: list[str] | None = None,
        embedder: TextEmbedder | None = None,
    ) -> TablePreprocessing:
        """Learns from every column of the training rows `frame` but `target`.

        Sentences on what was guessed are appended to `notes`. Without an `embedder`, free text is
        left out.
        """
        from .columns.kinds import fit_columns
        from .formats.frames import with_plain, with_text_names
        from .targets import find_target, named_columns

        frame = with_text_names(frame)
        frame = with_plain(frame, frame.columns, () if target is None else named_columns(target))
        found = None if target is None else find_target(target, list(frame.columns))
        notes = [] if notes is None else notes
        fitted = fit_columns(frame, target_columns(found), options, notes, embedder)
        columns, ignored, ranges, units = fitted
        encoder = dict(embedder.record) if embedder else None
        classes = None if classes is None else tuple(classes)
        return cls(columns, ignored, found, classes, ranges, units, FORMAT, None, encoder, embedder)

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The columns to predict: none, one or several."""
        return target_columns(self.target)

    @property
    def output_names(self) -> tuple[str, ...]:
        """What each of a model's outputs stands for: a class, a label or a target column."""
        return self.classes or self.labels or self.target_columns

    @property
    def weight(self) -> str | None:
        """The column that weighted the rows, if any."""
        return next((name for name, why in self.ignored.items() if why == ROW_WEIGHTS), None)

    @property
    def width(self) -> int:
        """The number of features."""
        return sum(column.width for column in self.columns)

    @property
    def column_slices(self) -> dict[str, slice]:
        """The positions in the features that come from each source column."""
        slices, start = {}, 0
        for column in self.columns:
            slices[column.name] = slice(start, start + column.width)
            start += column.width
        return slices

    def transform(
        self,
        frame: Any,
        *,
        notes: list[str] | None = None,
        options: ReadOptions | None = None,
    ) -> np.ndarray:
        """The features of `frame`: float32 `[rows, width]`, in the order of its rows.

        It is a DataFrame, or records: a dict or a Series, a list of them, or a dict of columns.
        Columns are found by name and others are left alone. Cells may be text or typed values.
        Text that is no number in a numeric column counts as missing; that is reported in `notes`,
        or as a warning if there is no such list. `options` says that these are new rows: its
        `decimal` and `date_order` apply, and every gap and assumption is noted.

        Raises:
            DataError: If a column is in another unit than in training, or lies mostly far outside
                its range there, unless `options.extrapolate`. Dates may run on.
        """
        check = options is None or not options.extrapolate
        return self.encode(frame, notes=notes, options=options, check=check).widen()

    def encode(
        self,
        frame: Any,
        *,
        notes: list[str] | None = None,
        options: ReadOptions | None = None,
        check: bool = False,
    ) -> EncodedTable:
        """As `transform`, but with one value for each cell. `check` compares units and ranges."""
        from .columns.cell_parsing import CellReader
        from .encoding import ColumnEncoder
        from .formats.frames import with_plain, with_text_names
        from .records import as_frame, with_parents

        if of_records := not is_frame(frame):
            frame = as_frame(frame, self.columns, [*self.ignored, *self.target_columns])
        # The index and nested columns are spread out, where fitted columns came from them.
        frame, wanted = with_text_names(frame), {column.name for column in self.columns}
        if wanted.intersection(frame.index.names).difference(frame.columns):
            frame = frame.reset_index()
        frame = with_plain(frame, with_parents(wanted), wanted)
        sources = self.find_columns(list(frame.columns))
        styles = {sources[c.name]: c.style for c in self.columns if isinstance(c, NumericColumn)}
        reader = CellReader(frame, styles, format_1=self.format == 1)
        encoder = ColumnEncoder(
            reader, sources, self.ranges, self.units, notes, options, check, of_records
        )

        def read(column: Column) -> tuple[Column, np.ndarray]:
            if not isinstance(column, TextColumn):
                return column, encoder.values(column)
            if self.embedder is None:
                raise DataError(
                    f"Column {column.name!r} needs the run's encoder, which JSON does not hold. "
                    "Use load_run(logdir).preprocessing."
                )
            texts = tidied(reader.column(sources[column.name]))
            return column.read(texts, self.embedder, cached=options is None and not check)

        return EncodedTable(*zip(*map(read, self.columns), strict=True))

    def find_columns(self, names: list[str]) -> dict[str, str]:
        """Which of a table's `names` each fitted column is read from."""
        wanted = [column.name for column in self.columns]
        # A name that is spelt exactly as another training column is never a stand-in.
        exact, taken = set(names), {*wanted, *self.ignored, *self.target_columns}
        spare = [name for name in names if name not in taken]
        found = {name: name if name in exact else match_column(name, spare) for name in wanted}
        if missing := [name for name, source in found.items() if source is None]:
            raise DataError(
                f"The table lacks {counted(len(missing), 'column')} used in training: "
                f"{listing(missing)}.{suggestion(missing[0], spare)} Its columns are "
                f"{listing(names, 60)}."
            )
        return {name: source for name, source in found.items() if source is not None}

    def accepts(self, given: object) -> bool:
        if isinstance(given, Mapping):  # a split has "features", but so may a record
            if match_column("features", self.column_slices) or "features.0" in self.column_slices:
                return getattr(given.get("features"), "shape", ())[1:] != (self.width,)
            return "features" not in given
        if isinstance(given, list | tuple):
            return bool(given) and hasattr(given[0], "items")
        return hasattr(given, "columns") or hasattr(given, "to_frame")

    def to_batch(self, raw: Any) -> Batch:
        return {"features": self.transform(raw)}

    def encoding(self) -> object:
        return self.to_dict()["columns"]

    def to_dict(self) -> dict[str, Any]:
        """Everything that was fitted, as plain JSON values."""
        saved = {"format": self.format, "columns": [vars(column) for column in self.columns]}
        names = ("ignored", "target", "classes") + ("ranges", "units") * (self.format > 1)
        saved |= {name: getattr(self, name) for name in names}
        if self.labels or len(self.target_columns) > 1 or self.encoder:
            saved |= {
                "format": FORMAT_OF_SEVERAL,
                "cell_format": self.format,
                "labels": self.labels,
            }
        if self.encoder:
            saved |= {"format": FORMAT_OF_TEXT, "encoder": self.encoder}
        return json.loads(json.dumps(saved, allow_nan=False))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> TablePreprocessing:
        """The inverse of `to_dict`."""
        with restoring(saved, FORMAT_OF_TEXT) as version:
            target, labels = saved["target"], None
            encoder = dict(saved["encoder"]) if version == FORMAT_OF_TEXT else None
            if version >= FORMAT_OF_SEVERAL:
                version = int(saved["cell_format"])
                labels = saved["labels"] and tuple(saved["labels"])
                target = target if isinstance(target, str | None) else tuple(target)
            columns = tuple(_column_from_dict(column) for column in saved["columns"])
            classes = None if saved["classes"] is None else tuple(saved["classes"])
            ranges, units = ({}, {}) if version == 1 else (saved["ranges"], saved["units"])
            ranges = {name: (float(low), float(high)) for name, (low, high) in dict(ranges).items()}
            ignored = dict(saved["ignored"])
            later = dict(units), version, labels, encoder
            return cls(columns, ignored, target, classes, ranges, *later)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickles, with defaults for the fields that earlier formats lacked."""
        vars(self).update({"ranges": {}, "units": {}, "format": 1, "labels": None} | state)

    def __repr__(self) -> str:
        return (
            f"TablePreprocessing({counted(len(self.columns), 'column')} to "
            f"{counted(self.width, 'feature')}, target={self.target!r})"
        )


def _column_from_dict(saved: Mapping[str, Any]) -> Column:
    if saved["kind"] == "categorical":
        return CategoricalColumn(**{**saved, "categories": tuple(saved["categories"])})
    if saved["kind"] == "text":
        return TextColumn(saved["name"], tuple(map(float, saved["mean"])), float(saved["scale"]))
    fields: dict[str, Any] = {k: tuple(v) if type(v) is list else v for k, v in saved.items()}
    column = (DateColumn if "cycles" in saved else NumericColumn)(**fields)
    finite = np.isfinite([column.centre, column.scale, *column.edges]).all()
    ordered = column.scale > 0 and (np.diff(column.edges) > 0).all()
    known = set(saved.get("cycles", ())) <= set(CYCLE_WIDTHS)
    if column.kind not in ("numeric", "date") or not (finite and ordered and known):
        raise ValueError(f"column {column.name}")
    return column
