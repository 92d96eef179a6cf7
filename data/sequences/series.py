"""`SeriesReader`: time series in `.ts` files, relational ARFF files or tables."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ..assembly import Examples, Part
from ..errors import DataError, counted
from ..files.reading import about
from ..labels import Labels
from ..options import flag
from ..spelling import find_column, match_column
from ..tables import sources
from ..tables.columns.cell_parsing import category_keys
from ..tables.formats.detect import name_columns, numbered_columns
from . import series_arrays, series_tables, text_columns
from .discovery import file_to_score, is_relational, is_ts, split_of
from .labelled_files import FirstTable, LabelledFileReader
from .options import NO_LABEL
from .preprocessing import SequencePreprocessing
from .series_archives import Task, read_archive_file
from .series_arrays import Layout, Series
from .series_layouts import describe_layout


class SeriesReader(LabelledFileReader):
    """Examples are `Series`. A file's labels are empty strings where it has none."""

    noun = "sequence"
    most_steps = 32_768

    def read(self, source: Path, split: str | None) -> Examples:
        path, table = file_to_score(source) if split is None else source, self.request.table
        if split == "train" and table is not None:
            return self._read_first_table(path, table)
        if not (is_ts(path) or is_relational(path)):
            return self._read_later_table(path, split)
        series, labels, task = read_archive_file(path, self.options.encoding, self.notes)
        if split == "train":
            self._start_fitting("label", None, (), ())
            self._suggest_task(task)
        return Examples(path, series, labels.rename(self.fitted.target))

    def _start_fitting(
        self, target: str, layout: Layout | None, columns: tuple[str, ...], ids: tuple[str, ...]
    ) -> None:
        """Records how the training file was read, so that later files are read alike."""
        fitted = self.earlier or SequencePreprocessing("series", 1)
        self.fitted = dataclasses.replace(
            fitted, target=target, layout=layout, columns=columns, identifiers=ids
        )

    def _suggest_task(self, task: Task) -> None:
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
                gap, even = series_arrays.spacing(table.series)
                layout = dataclasses.replace(layout, step=gap if even else None)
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
            request, identifiers = self.request, tuple[str, ...]()
            is_wanted = request.needs_target or request.test_path is not None or not named
            if (
                target is None
                and request.pool is not None
                and not (is_wanted or request.path.is_dir())
            ):
                found.append("No --target was given, so the series have no labels.")
                target = NO_LABEL
                rows = rows.assign(**{target: ""})
            else:
                _check_one_label(table, target, rest)
                target, identifiers = text_columns.choose_target(rest, target, found)
        self._start_fitting(target, layout, tuple(frame.columns), (*layout.unit, *identifiers))
        self.known_units = layout.unit
        if not named and _numbers_classes(path, rows[target]):
            self._suggest_task("classification")
        return Examples(path, examples, rows[target], rows)

    def _read_later_table(self, path: Path, split: str | None) -> Examples:
        layout, columns, target = self.fitted.layout, self.fitted.columns, str(self.fitted.target)
        if layout is None:
            raise DataError(
                f"Training read its series from a .ts or relational ARFF file, but {path} is a "
                "table. Name data of the same kind."
            )
        options, headless = self.options, columns == numbered_columns(len(columns))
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
        if (train.labels == "").all() and self.request.pool is None:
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
        return super().encode_labels(_alike(examples, train.examples), split, train)

    def read_unlabelled(self, train: Part) -> Iterator[Examples]:
        return (_alike(examples, train.examples) for examples in super().read_unlabelled(train))

    def fit_inputs(self, examples: list[Series]) -> SequencePreprocessing:
        if self.earlier:
            return self.fitted
        gap, even = series_arrays.spacing(examples)
        if gap_channel := self.request.gaps == "channel" and not even:
            self.notes.append("The gap before each step is one more channel.")
        unit = None if examples[0].times is None else gap or 1.0
        scales = series_arrays.fit_channels(examples)
        return dataclasses.replace(self.fitted, **scales, time_unit=unit, gap_channel=gap_channel)


def _form(example: Series) -> str:
    stamps = "without" if example.times is None else "with"
    return f"{counted(example.values.shape[1], 'channel')} {stamps} timestamps"


def _alike(examples: Examples, train: Examples) -> Examples:
    if (ours := _form(examples.raw[0])) != (theirs := _form(train.raw[0])):
        raise DataError(
            f"{examples.source} has {ours}, but {train.source} has {theirs}. Use files from the "
            "same data set."
        )
    return examples


def _check_one_label(
    table: series_tables.TableSeries, target: str | None, rest: pd.DataFrame
) -> None:
    """Raises unless each series can have one label. `rest` has the columns that could hold it."""
    if target is None and not rest.shape[1]:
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

    Whole numbers count as classes if they have no gap, or the file is named like `Wafer_TRAIN`.
    """
    values = pd.to_numeric(pd.Series(category_keys(labels)), errors="coerce").dropna().unique()
    dense = len(values) > 0 and np.ptp(values) <= len(values) and not (values % 1).any()
    if dense and len(values) < len(labels):
        return True
    archived = split_of(path.name.partition(".")[0])
    return bool(archived and labels.astype("str").str.fullmatch(r"\s*-?\d+(\.0*)?\s*").all())
