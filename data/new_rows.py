"""A file of examples to predict for, read as the training file was."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .arrays import idx_images
from .arrays.reader import as_features, map_array
from .dataset import one_hot_classes
from .errors import DataError, counted, listing
from .files import folders, idx
from .files.reading import existing_path
from .images.preprocessing import ImagePreprocessing
from .options import ReadOptions
from .sequences.preprocessing import SequencePreprocessing
from .spelling import IDENTIFIER_NAME, find_column, match_column
from .tables.formats.detect import about, name_columns, read_table
from .tables.formats.frames import from_frame
from .tables.preprocessing import TablePreprocessing


class NewRows(NamedTuple):
    inputs: dict[str, Any]  # the model's, [readable rows, ...]
    identifiers: dict[str, Any]  # [rows]
    labels: Any = None  # [readable rows], if the file has them
    readable: np.ndarray | None = None  # bool [rows]; None if all are


def read_new_rows(
    data: Any, fitted: Any, options: ReadOptions, keep: Sequence[str], notes: list[str]
) -> Iterable[NewRows]:
    """Every example of a path or a DataFrame, in its order, in pieces that fit in memory.

    `keep` names further columns to treat as identifiers.
    """
    data = os.fspath(data) if isinstance(data, os.PathLike) else data
    if not isinstance(data, str | pd.DataFrame):
        raise DataError(
            f"data is a {type(data).__name__}; pass a path or a DataFrame. For arrays and lists, "
            "use load_run(...).predict."
        )
    if isinstance(fitted, TablePreprocessing):
        return _read_table(data, fitted, options, keep, notes)
    is_text = isinstance(fitted, SequencePreprocessing) and fitted.kind == "text"
    if not is_text and (keep or not isinstance(data, str)):
        raise DataError("--keep and DataFrames are for runs on tables or texts; this is neither.")
    if not isinstance(data, str):
        data = data.rename(columns=str)
        names = [match_column(name, data.columns) for name in fitted.identifiers]
        names += [find_column(name, data.columns, "--keep") for name in keep]
        target = match_column(fitted.target, data.columns)
        held = {name: data[name] for name in names if name}
        return [NewRows(fitted.transform(data, notes=notes), held, data.get(target))]
    if isinstance(fitted, SequencePreprocessing):
        from .sequences.new_sequences import read_new_sequences

        fitted = replace(fitted, identifiers=(*fitted.identifiers, *keep))
        rows = read_new_sequences(data, fitted, options, notes)
        if missing := [name for name in keep if name not in rows.identifiers]:
            raise DataError(f"--keep names {listing(missing)}, but {data} has no such column.")
        return [rows]
    if isinstance(fitted, ImagePreprocessing):
        from .images.new_images import read_new_images

        return [NewRows(*read_new_images(data, fitted, notes))]
    return [_read_arrays(data, notes)]


def _read_table(
    data: Any,
    fitted: TablePreprocessing,
    options: ReadOptions,
    keep: Sequence[str],
    notes: list[str],
) -> Iterator[NewRows]:
    known = list(fitted.column_slices)
    if isinstance(data, pd.DataFrame):
        with about(path := Path("data"), notes) as found:
            frames: Iterable[pd.DataFrame] = [from_frame(data, known, found)]
    elif not (path := existing_path(data, "--data")).is_dir():
        frames = [read_table(path, options, known, notes, keep_ragged=True)]
    elif any(map(folders.SHARD_NAME.search, folders.walk(path))):
        frames = _shard_frames(path, known, notes)
    else:
        raise DataError(
            f"The run was trained on a table, but the folder {path} has no Parquet shards. Name a "
            "file."
        )
    for frame in frames:
        with about(path, notes) as found:
            _match_by_position(frame, fitted, found)
            readable = ~frame.index.isin(frame.attrs.pop("ragged", ()))
            wanted = [name for name, why in fitted.ignored.items() if why == "identifier"]
            names = [match_column(name, frame.columns) for name in wanted]
            target = fitted.target and match_column(fitted.target, frame.columns)
            names += [n for n in frame.columns if IDENTIFIER_NAME.search(n) and n != target]
            names += [find_column(name, frame.columns, "--keep") for name in keep]
            check = not options.extrapolate
            table = fitted.encode(frame[readable], notes=found, options=options, check=check)
        labels = frame[target][readable] if target else None
        if (
            labels is not None
            and fitted.format == 1
            and not fitted.classes
            and labels.dtype == "str"
        ):
            labels = labels.str.replace("%", "")  # that model predicts 5 for 5%
        identifiers = {name: frame[name] for name in names if name}
        yield NewRows({"features": table.take()}, identifiers, labels, readable)


def _shard_frames(folder: Path, known: list[str], notes: list[str]) -> Iterator[pd.DataFrame]:
    from .tables.shards import files

    shards = sorted(chain(*files.find_shards(folder, notes).values()), key=_natural_order)
    notes.append(f"Read {counted(len(shards), 'shard')}, in the order of their names and numbers.")
    done = 0
    for _, _, table in files.batches(shards):
        yield files.as_frame(table, known, done + np.arange(len(table)), [])
        done += len(table)


def _natural_order(shard: Any) -> list[Any]:
    """So that part-2 comes before part-10."""
    parts = re.split("([0-9]+)", str(shard.path))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _match_by_position(frame: pd.DataFrame, fitted: TablePreprocessing, notes: list[str]) -> None:
    """Names the columns if the training file had no header. A target left out moves the later."""
    named = name_columns(frame, notes)
    total = len(fitted.columns) + len(fitted.ignored) + (fitted.target is not None)
    names = [f"column_{index + 1}" for index in range(total)]
    if not set(fitted.column_slices) <= set(names):
        if not named:
            raise DataError(
                "It seems to have no header, and the training file's columns had names. Add the "
                "header, or if it has one, give --header yes."
            )
        return
    if named and set(fitted.column_slices) <= set(frame.columns):
        return
    if named:
        notes.append("The training file had no header, so the columns are matched by position.")
    if fitted.target in names and frame.shape[1] == total - 1:
        frame.columns = pd.Index([name for name in names if name != fitted.target])
    elif frame.shape[1] == total:
        frame.columns = pd.Index(names)
    else:
        raise DataError(
            f"It has {frame.shape[1]} columns but the training file had {total}. Without a header "
            "they must be the same, with or without the target."
        )


def _read_arrays(data: str, notes: list[str]) -> NewRows:
    """For a run with no preprocessing: one on the digits, on IDX files or on arrays."""
    path = Path() if data == "digits" else existing_path(data, "--data")
    if data == "digits":
        (pixels, labels), white = idx_images.digits(), idx_images.DIGITS_WHITE
    elif path.suffix.lower() == ".npy":
        return NewRows({"features": as_features(map_array(path))}, {})
    elif (path / "features.npy").is_file():
        known = map_array(path / "target.npy") if (path / "target.npy").is_file() else None
        features = as_features(map_array(path / "features.npy"))
        if known is not None and known.ndim == 2 and known.shape[1] > 1:
            known = classes if (classes := one_hot_classes(known)) is not None else known
        if known is not None and known.size != len(features):
            notes.append(
                "target.npy does not hold one label for each row, so there are no metrics."
            )
            known = None
        return NewRows({"features": features}, {}, None if known is None else known.ravel())
    elif path.is_dir() and folders.kind_of(path) == "idx":
        paths = idx.pair_to_score(path)
        notes.append(f"Read {paths[0]}.")
        (pixels, labels), white = idx.read_pair(*paths), 255
    else:
        raise DataError(
            f"The run was trained on arrays, not on a table or image files, so it cannot read "
            f"{path}. Name an .npy file, or a folder with features.npy or IDX files."
        )
    return NewRows({"features": np.divide(pixels, white, dtype=np.float32)}, {}, labels)
