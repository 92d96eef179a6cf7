"""A file of rows to predict for, and the file that the predictions go to."""

import csv
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from trainalgo.data import idx, images
from trainalgo.data.errors import DataError
from trainalgo.data.files import existing_path
from trainalgo.data.options import ReadOptions
from trainalgo.data.preprocessing import TablePreprocessing
from trainalgo.data.spelling import match_column
from trainalgo.data.tables import about, name_columns, read_table

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
ROWS_PER_BLOCK = 4096


def read_new_rows(
    data: str, fitted: TablePreprocessing | None, options: ReadOptions, notes: list[str]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The features `[rows, ...]` in the file's order, and its identifier columns `[rows]`."""
    if fitted is None:
        return _read_images(data, notes), {}
    path = existing_path(data, "--data")
    if path.is_dir():
        raise DataError(f"The run was trained on a table, but {path} is a folder. Name a file.")
    frame = read_table(path, options, list(fitted.column_slices), notes)
    with about(path, notes) as found:
        if not name_columns(frame, found):
            _skip_absent_target(frame, fitted)
        features = fitted.transform(frame, notes=found)
    wanted = [name for name, why in fitted.ignored.items() if why == "identifier"]
    present = filter(None, (match_column(name, frame.columns) for name in wanted))
    return features, {name: frame[name].to_numpy(object) for name in present}


def _skip_absent_target(frame: pd.DataFrame, fitted: TablePreprocessing) -> None:
    """Columns are known by position, and those after a target that was left out have moved."""
    total = len(fitted.columns) + len(fitted.ignored) + (fitted.target is not None)
    names = [f"column_{index + 1}" for index in range(total)]
    if not set(fitted.column_slices) <= set(names):
        return
    if fitted.target in names and frame.shape[1] == total - 1:
        frame.columns = pd.Index([name for name in names if name != fitted.target])
    elif frame.shape[1] != total:
        raise DataError(
            f"It has {frame.shape[1]} columns but the training file had {total}. Without a header "
            "they must be the same, with or without the target."
        )


def _read_images(data: str, notes: list[str]) -> np.ndarray:
    if data == "digits":
        return np.divide(images.digits()[0], images.DIGITS_WHITE, dtype=np.float32)
    folder = existing_path(data, "--data")
    if not folder.is_dir():
        raise DataError(
            f"The run was not trained on a table, so it cannot read {folder}. Name a folder of IDX "
            "files, or pass arrays to load_run(...).predict in Python."
        )
    pairs = idx.find_pairs(folder)
    paths = pairs.get("test") or pairs["train"]
    notes.append(f"Read {paths[0]}.")
    return np.divide(idx.read_pair(*paths)[0], 255, dtype=np.float32)


def as_text(cell: str) -> str:
    """With a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell.strip()) else cell


def write_columns(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """A UTF-8 CSV file, which appears whole or not at all."""

    def cells(values: np.ndarray) -> list[str]:
        if values.dtype.kind == "f":
            return [f"{value:.7g}" for value in values.tolist()]
        return [as_text(str(value)) for value in values.tolist()]

    partial = path.with_name(f".{path.name}.partial")
    rows = len(next(iter(columns.values())))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writerow(map(as_text, columns))
            for start in range(0, rows, ROWS_PER_BLOCK):
                block = (cells(v[start : start + ROWS_PER_BLOCK]) for v in columns.values())
                writer.writerows(zip(*block, strict=True))
        partial.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
