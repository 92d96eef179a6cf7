"""`SeriesReader`: time series in `.ts` files, relational ARFF files or tables."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..assembly import Examples, Part, Parts, Selection
from ..errors import DataError, counted
from ..files.reading import about
from ..labels import Labels
from ..options import flag
from ..spelling import find_column, match_column
from ..splitting import RowsBySplit
from ..tables import sources
from ..tables.columns.cell_parsing import category_keys
from ..tables.formats.detect import name_columns
from . import series_arrays, series_tables, text_columns, ts_format
from .discovery import file_to_score, is_relational, is_ts, split_of
from .labelled_files import FirstTable, LabelledFileReader
from .preprocessing import SequencePreprocessing
from .series_arff import read_relational
from .series_arrays import Layout, Series
from .series_layouts import describe_layout, labelled_unit


class SeriesReader(LabelledFileReader):
    """Its examples are `Series`. A file's labels are empty strings where it has none."""

    noun = "sequence"
    most_steps = 32_768

    def read(self, source: Path, split: str | None) -> Examples:
        path, table = file_to_score(source) if split is None else source, self.request.table
        if split == "train" and table is not None:
            return self._read_first_table(path, table)
        if is_ts(path):
            file = ts_format.read_ts(path, self.options.encoding, self.notes)
        elif is_relational(path):
            file = read_relational(path, self.options.encoding, self.notes)
        else:
            return self._read_later_table(path, split)
        if split == "train":
            self.fitted = SequencePreprocessing("series", 1, target="label")
            self._suggest_task(file.task)
        return Examples(path, file.series, file.labels.rename(self.fitted.target))

    def _suggest_task(self, task: Any) -> None:
        if task and self.options.task == "auto":
            self.options = dataclasses.replace(self.options, task=task)

    def _read_first_table(self, path: Path, first: FirstTable) -> Examples:
        frame, layout, target, named = first
        options = self.options
        assert layout is not None
        with about(path, self.notes) as found:
            found.append(describe_layout(layout, frame))
            table = series_tables.read_series_table(frame, layout, options, found)
            if layout.step is None:
                layout = series_tables.with_even_step(layout, table.series)
            examples, rows = series_tables.on_even_steps(table, layout, options), table.rows
            holders = filter(None, [options.group_by, options.time_by])
            held_by = [find_column(name, rows.columns, "The column") for name in holders]
            if options.group_by and held_by[0] in table.varying:
                raise DataError(
                    f"--group-by {held_by[0]!r} must be the same throughout a series, but has "
                    f"{table.varying[held_by[0]]}. Name another column."
                )
            taken = {*layout.unit, layout.time, *table.varying, *held_by}
            rest = rows[[name for name in rows if name not in taken or name == target]]
            target = None if target is None else find_column(target, rows.columns, "--target")
            _check_one_label(table, target, rest)
            target, identifiers = text_columns.choose_target(rest, target, found)
        self.fitted = SequencePreprocessing(
            "series",
            1,
            target=target,
            columns=tuple(frame.columns),
            identifiers=(*layout.unit, *identifiers),
            layout=layout,
        )
        self._keep_units_together(rows, layout, target)
        if not named and _numbers_classes(path, rows[target]):
            self._suggest_task("classification")
        return Examples(path, examples, rows[target], rows)

    def _keep_units_together(self, rows: pd.DataFrame, layout: Layout, target: str) -> None:
        """Holds out whole units if those have the label, unless a flag says how to split."""
        options = self.options
        if options.group_by or options.time_by or options.split != "auto":
            return
        if (name := labelled_unit(rows, layout, target)) is not None:
            self.notes.append(
                f"Each {name!r} has one label for all its series, so those stay together (--split "
                "random overrides this)."
            )
            self.options = dataclasses.replace(options, group_by=name)

    def _read_later_table(self, path: Path, split: str | None) -> Examples:
        layout, columns, target = self.fitted.layout, self.fitted.columns, str(self.fitted.target)
        if layout is None:
            raise DataError(
                f"Training read its series from a .ts or relational ARFF file, but {path} is a "
                "table. Name data of the same kind."
            )
        options, headless = self.options, columns == sources.numbered_columns(len(columns))
        if headless and options.header == "auto":
            options = dataclasses.replace(options, header="no")
        known = [] if headless else [name for name in columns if name != target]
        frame = sources.read_source(path, "", known, options, self.notes).frame
        with about(path, self.notes) as found:
            if not name_columns(frame, []) or headless:
                sources.match_columns(frame, columns, target, found, advice="; pad with NaN")
            if (name := match_column(target, frame.columns)) is not None:
                frame = frame.rename(columns={name: target})
            table = series_tables.read_series_table(frame, layout, options, found)
            _check_one_label(table, target, table.rows)
            examples, rows = series_tables.on_even_steps(table, layout, options), table.rows
        labels = rows.get(target, pd.Series("", rows.index, dtype="str", name=target))
        if split is None:
            labels = text_columns.as_text(labels)
        return Examples(path, examples, labels, rows, identifiers=self.identifiers_in(rows))

    def fit_labels(self, train: Examples) -> Labels:
        if (train.labels == "").all():
            fix = "name a file with '@classLabel true'"
            fix = f"add the column {self.fitted.target!r}" if self.fitted.layout else fix
            raise DataError(f"{train.source} has no labels; {fix}.")
        for option in ("group_by", "time_by") if train.columns is None else ():
            if getattr(self.options, option) is not None:
                raise DataError(
                    f"{train.source}: {flag(option)} names a column, and this format has none."
                )
        return super().fit_labels(train)

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        if (ours := _form(examples.raw[0])) != (theirs := _form(train.examples.raw[0])):
            raise DataError(
                f"{examples.source} has {ours}, but {train.examples.source} has {theirs}. Use "
                "files from the same data set."
            )
        return super().encode_labels(examples, split, train)

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:
        read, classes = self.fitted, parts["train"].labels.classes
        scaled = self.earlier or self._fit_scales(Selection(parts["train"], drawn["train"]))
        self.fitted = dataclasses.replace(
            scaled,
            target=read.target,
            classes=classes,
            layout=read.layout,
            columns=read.columns,
            identifiers=read.identifiers,
        )

    def _fit_scales(self, train: Selection) -> SequencePreprocessing:
        rows = self.examples_of(train)
        (mean, scale), gap = series_arrays.fit_scales(rows), series_arrays.median_gap(rows)
        uneven = (
            self.request.gaps == "channel" and gap and not series_arrays.evenly_spaced(rows, gap)
        )
        if uneven:
            self.notes.append("The gap before each step is one more channel.")
        return SequencePreprocessing(
            "series",
            1,
            len(mean),
            mean=mean,
            scale=scale,
            time_unit=gap,
            ranges=series_arrays.fit_ranges(rows),
            gap_channel=bool(uneven),
        )


def _form(example: Series) -> str:
    stamps = "without" if example.times is None else "with"
    return f"{counted(example.values.shape[1], 'channel')} {stamps} timestamps"


def _check_one_label(
    table: series_tables.TableSeries, target: str | None, rest: pd.DataFrame
) -> None:
    if target is None and rest.shape[1]:
        return
    if target is None:
        raise DataError(
            "It has no column of labels, one for each series: all change within a series. "
            "Add one. To predict a value of each row, use train-supervised."
        )
    if target in table.varying:
        raise DataError(
            f"The target {target!r} must be the same throughout a series, but has "
            f"{table.varying[target]}. Correct it, or name more columns with --series-by."
        )


def _numbers_classes(path: Path, labels: pd.Series) -> bool:
    """Whether the labels of a table without a header are the numbers of classes.

    Whole numbers are if they run without a gap, or if the file is named as the UCR archive's are.
    """
    values = pd.to_numeric(pd.Series(category_keys(labels)), errors="coerce").dropna().unique()
    dense = len(values) > 0 and np.ptp(values) <= len(values) and not (values % 1).any()
    if dense and len(values) < len(labels):
        return True
    archived = split_of(path.name.partition(".")[0])
    return bool(archived and labels.astype("str").str.fullmatch(r"\s*-?\d+(\.0*)?\s*").all())
