"""A table, and perhaps a second one to test on, as a `Dataset`."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from trainalgo.data.dataset import Dataset
from trainalgo.data.delimited import read_delimited
from trainalgo.data.encoders import NumericColumn
from trainalgo.data.errors import DataError, counted, listing
from trainalgo.data.options import ReadOptions
from trainalgo.data.preprocessing import TablePreprocessing
from trainalgo.data.spelling import MISSING, find_column, match_column
from trainalgo.data.splitting import split_rows
from trainalgo.data.targets import Target, fit_target, read_target

# Read as delimited text, these would give nonsense or a misleading message.
OTHER_FORMATS = {
    "a Parquet or Arrow file": (".parquet", ".feather", ".arrow"),
    "a spreadsheet": (".xlsx", ".xlsm", ".xls", ".ods"),
    "an ARFF file": (".arff",),
    "JSON": (".json", ".jsonl", ".ndjson"),
    "a NumPy or pickle file": (".npy", ".npz", ".pkl", ".pickle"),
    "a tar archive": (".tar", ".tgz"),
}
COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


def read_table(
    path: Path, options: ReadOptions, known_names: Sequence[str], notes: list[str]
) -> pd.DataFrame:
    """The rows of a table file, by the reader for its format. See `read_delimited`."""
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    for description, suffixes in OTHER_FORMATS.items():
        if plain.suffix.lower() in suffixes:
            raise DataError(f"{path} is {description}, which is not read; export it as CSV.")
    if "-ubyte" in path.name:
        raise DataError(f"{path} is one IDX file; name its folder, {path.parent}, instead.")
    return read_delimited(path, options, known_names, notes)


def load_table(
    path: Path,
    test_path: Path | None,
    target: str | None,
    seed: int,
    options: ReadOptions,
    earlier: TablePreprocessing | None = None,
) -> Dataset:
    """Reads, splits and encodes a table; see `load_dataset`."""
    notes: list[str] = []
    frame = read_table(path, options, [] if target is None else [target], notes)
    with _about(path, notes) as found:
        named = _has_header(frame)
        if not named:
            frame.columns = pd.Index([f"column_{i + 1}" for i in range(frame.shape[1])])
            found.append(
                f"No header, so the columns are column_1 to {frame.columns[-1]} (--header "
                "overrides this)."
            )
        found.append(f"Read {counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}.")
        if target is None:
            target = str(frame.columns[-1])
            found.append(f"No --target was given, so it is the last column, {target!r}.")
        target = find_column(target, frame.columns, "--target")
        labels = fit_target(frame, target, options, found)
        frame = frame[labels.keep]
        parts = split_rows(
            len(frame),
            validation=options.validation_share,
            test=options.test_share if test_path is None else 0,
            seed=seed,
            strata=None if labels.classes is None else labels.values,
        )
        if earlier is None:
            rows = frame.iloc[parts["train"]]
            fitted = TablePreprocessing.fit(
                rows, target, classes=labels.classes, options=options, notes=found
            )
            found.extend(_describe_columns(fitted, frame))
        else:
            if match_column(target, [column.name for column in earlier.columns]):
                raise DataError(
                    f"The target {target!r} is an input of the earlier run; name another."
                )
            fitted = dataclasses.replace(earlier, target=target, classes=labels.classes)
            found.append(f"Encoded as in the earlier run: {listing(fitted.column_slices)}.")
        features = fitted.transform(frame, notes=found)
    splits = {name: (features[rows], labels.values[rows]) for name, rows in parts.items()}
    if test_path is not None:
        columns = list(frame.columns)
        splits["test"] = _read_test(test_path, columns, named, fitted, labels, options, notes)

    dataset = Dataset(**splits, classes=labels.classes)
    dataset.preprocessing = fitted
    dataset.notes = notes
    dataset.description = {
        "rows": len(frame),
        "classes": None if labels.classes is None else list(labels.classes),
        "numeric": [column.name for column in fitted.columns if column.kind != "categorical"],
        "categorical": [column.name for column in fitted.columns if column.kind == "categorical"],
        "ignored": list(fitted.ignored),
    }
    return dataset


def _read_test(
    path: Path,
    columns: list[str],
    named: bool,
    fitted: TablePreprocessing,
    labels: Target,
    options: ReadOptions,
    notes: list[str],
) -> tuple[np.ndarray, np.ndarray]:
    frame = read_table(path, options, columns, notes)
    with _about(path, notes) as found:
        if not (named and _has_header(frame)):
            if frame.shape[1] != len(columns):
                raise DataError(
                    f"It has {counted(frame.shape[1], 'column')} but the training file has "
                    f"{len(columns)}. Without a header in both, their columns must be the same."
                )
            frame.columns = pd.Index(columns)
            found.append("Its columns are matched to the training file's by position.")
        target = match_column(str(fitted.target), frame.columns)
        if target is None:
            raise DataError(
                f"It has no column {fitted.target!r}, and a test needs the target. Add it, or "
                "leave out --test-data to hold out a share of the training file."
            )
        found.append(f"Read {counted(len(frame), 'row')} to test on.")
        test = read_target(frame, target, labels, options, found)
        return fitted.transform(frame[test.keep], notes=found), test.values


def _has_header(frame: pd.DataFrame) -> bool:
    return isinstance(frame.columns[0], str)


@contextmanager
def _about(path: Path, notes: list[str]) -> Iterator[list[str]]:
    """Puts the file's name on the errors and notes that arise within."""
    found: list[str] = []
    try:
        yield found
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    notes.extend(f"{path.name}: {note}" for note in found)


def _describe_columns(fitted: TablePreprocessing, frame: pd.DataFrame) -> Iterator[str]:
    titles = {"numeric": "Numeric", "date": "Dates, read as numbers", "categorical": "Categorical"}
    for kind, title in titles.items():
        if names := [column.name for column in fitted.columns if column.kind == kind]:
            yield f"{title}: {listing(names, 30)}."
    for reason in dict.fromkeys(fitted.ignored.values()):
        names = [name for name, why in fitted.ignored.items() if why == reason]
        fix = "" if reason == "as asked" else "; --numeric or --categorical keeps a column"
        yield f"Ignored ({reason}{fix}): {listing(names, 30)}."

    numeric = [column for column in fitted.columns if isinstance(column, NumericColumn)]
    styles = {"comma": "a decimal comma", "day-first": "day first", "month-first": "month first"}
    for style, wording in styles.items():
        if names := [column.name for column in numeric if column.style == style]:
            yield f"Read with {wording}: {listing(names)}."

    gaps: dict[str, None] = dict.fromkeys(column.name for column in numeric if column.flag_missing)
    spellings: set[str] = set()
    for column in fitted.columns:
        if isinstance(column, NumericColumn) and not column.flag_missing:
            continue
        cells = frame[column.name].astype("str").str.strip()
        if (blank := cells.str.lower().isin(MISSING)).any():
            gaps[column.name] = None
            spellings.update(cells[blank].unique())
    if gaps:
        written = f", written {listing(sorted(spellings))}," if spellings else ""
        yield f"Missing values{written} are kept and marked in {listing(gaps)}."
