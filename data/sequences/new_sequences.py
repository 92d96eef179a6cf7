"""New sequences to predict for, with or without labels, read as the training ones were."""

import csv
import dataclasses
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import idx_images
from ..errors import DataError, counted, lines
from ..files import idx
from ..files.reading import decode, existing_path, read_bytes
from ..new_rows import NewRows
from ..options import ReadOptions
from ..spelling import category_key, match_column, name_key
from ..tables.formats.delimited import text_lines
from ..tables.formats.detect import COMPRESSED, about
from . import audio, series_files, text
from . import pixels as sequence_pixels
from .discovery import by_split, file_to_score, kind_of
from .options import KINDS
from .preprocessing import Arrays, SequencePreprocessing
from .reader import BUILT_IN, GENERATORS, generate_split

Rows = tuple[Any, ...]  # the fields of `NewRows`, with raw examples in place of the inputs


def read_new_sequences(
    data: str, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> NewRows:
    """Every example of a file, a folder or a built-in data set, in its own order.

    The labels are strings, empty where unknown.
    """
    path = None if data in BUILT_IN else existing_path(data, "--data", BUILT_IN)
    kind = BUILT_IN[data] if path is None else kind_of(path)
    if path is not None and kind == "text" and (fitted.kind in GENERATORS or fitted.layout):
        kind = fitted.kind
    if kind != fitted.kind:
        raise DataError(
            f"The run was trained on {KINDS[fitted.kind][0]}, but {data} is read as "
            f"{KINDS[kind][0]}. Name data of the same kind."
        )
    if path is None and kind in GENERATORS:
        return NewRows(*_generated(fitted, notes))
    if path is None or kind == "pixels":
        raw = NewRows(*_read_pixels(path, notes))
        fitted = dataclasses.replace(fitted, white=255 if path else idx_images.DIGITS_WHITE)
    else:
        readers = {"series": _read_series, "audio": _read_audio, "text": _read_texts}
        raw = NewRows(*readers.get(kind, _read_task)(path, fitted, options, notes))
    with about(path or Path(data), notes) as found:
        inputs = fitted.transform(raw.inputs, notes=found, extrapolate=options.extrapolate)
    known = [] if raw.labels is None else [str(label).strip() for label in raw.labels]
    return raw._replace(inputs=inputs, labels=np.array(known, object) if any(known) else None)


def _generated(
    fitted: SequencePreprocessing, notes: list[str]
) -> tuple[Arrays, Arrays, np.ndarray]:
    split = generate_split(fitted.kind, "test", GENERATORS[fitted.kind].HELD_OUT, fitted.length, 0)
    target = split.pop("target")
    notes.append(f"Generated {counted(len(target), 'example')}, as for the test split of seed 0.")
    return split, {}, target.astype(str).astype(object)


def _read_pixels(folder: Path | None, notes: list[str]) -> Rows:
    if folder is None:
        pixels, labels = sequence_pixels.digits()
    else:
        paths = idx.pair_to_score(folder)
        notes.append(f"Read {paths[0]}.")
        pixels, labels = idx.read_pair(*paths)
    return pixels, {}, labels


def _read_series(
    path: Path, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> Rows:
    file = series_files.read_like(
        file_to_score(path), fitted.layout, fitted.columns, str(fitted.target), options, notes
    )
    frame = pd.DataFrame() if file.columns is None else file.columns
    return file.examples, _identifiers(frame, fitted), text.as_text(file.labels)


def _identifiers(frame: pd.DataFrame, fitted: SequencePreprocessing) -> dict[str, np.ndarray]:
    found = {name: match_column(name, frame.columns) for name in fitted.identifiers}
    return {
        n: text.as_text(frame[source]).to_numpy(object) for n, source in found.items() if source
    }


def _read_audio(
    path: Path, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> Rows:
    folder = path if path.is_dir() else path.parent
    names = audio.find_wavs(folder, notes) if path.is_dir() else [path.name]
    recordings = [audio.read_wav(folder / name, notes) for name in names]
    examples = audio.at_rate(recordings, fitted.sample_rate or recordings[0].rate, notes)
    # Any name gives some label, so a rule counts only if it finds one that training could have.
    short = {name: rest for files in by_split(names).values() for name, rest in files.items()}
    within = [short.get(name, name) for name in names]
    rules = [audio.labels_of(some, fitted.label_pattern) for some in (within, names)]
    if fitted.label_pattern is None:
        rules.append(([Path(name).parent.name for name in names], "the sub-folder"))
    for labels, rule in rules:
        if any(_could_be_label(label, fitted) for label in labels):
            notes.append(f"The label is {rule}.")
            return examples, {"file": np.array(names, object)}, labels
    return examples, {"file": np.array(names, object)}, None


def _could_be_label(cell: str, fitted: SequencePreprocessing) -> bool:
    if fitted.classes is None:
        return re.fullmatch(r"[-+]?\d*\.?\d+", cell.strip()) is not None
    return category_key(cell) in map(category_key, fitted.classes)


def _read_texts(
    path: Path, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> Rows:
    path = file_to_score(path)
    if not path.is_dir() and (plain := _one_text_a_line(path, fitted, options, notes)) is not None:
        kept = [name for name in fitted.identifiers if match_column(name, fitted.text)]
        return plain, dict.fromkeys(kept, plain), None
    target = str(fitted.target)
    frame = text.read_like(
        path, fitted.columns, fitted.text, target, options, notes, keep_ragged=True
    )
    readable = ~frame.index.isin(frame.attrs.pop("ragged", ()))
    with about(path, notes) as found:
        examples = text.text_rows(frame[readable], fitted.text, found)
    labels = text.as_text(frame[target][readable]) if target in frame else None
    return examples, _identifiers(frame, fitted), labels, readable


def _one_text_a_line(
    path: Path, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> list[str] | None:
    """The texts of a file that holds nothing else, whose commas would mislead the table reader."""
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    if len(fitted.text) > 1 or options.separator or suffix not in ("", ".txt", ".csv", ".tsv"):
        return None
    found: list[str] = []
    rows, blank = _lines(path, options, found)
    first = [cell.strip('" ') for cell in re.split("[\t,;|]", rows.iloc[0])]
    named = name_key(fitted.text[0]) in map(name_key, first)
    labelled = any(_could_be_label(cell, fitted) for cell in first)
    marked = rows.str.contains("[\t;|]" if suffix == ".csv" else "\t").mean() > 0.5
    if marked or (len(first) > 1 and (named or labelled)):
        return None
    examples = rows.tolist()
    if suffix == ".csv":
        try:
            records = list(csv.reader((f"{row}\n" for row in examples), strict=True))
        except csv.Error:
            return None
        if not named and any(len(record) > 1 for record in records):
            return None
        examples = [",".join(record) for record in records]  # under one name, a comma is text
    skip = options.header == "yes" or (named and options.header == "auto")
    header = "line 1 is the header" if skip else "there is no header (--header overrides this)"
    notes += found
    notes.append(
        f"{path.name}: Read {counted(len(examples) - skip, 'text')}, one a line; {header}."
    )
    if blank:
        notes.append(f"{path.name}: Skipped the empty {lines(blank)}.")
    return examples[skip:]


def _read_task(
    path: Path, fitted: SequencePreprocessing, options: ReadOptions, notes: list[str]
) -> Rows:
    """A ListOps expression or a parity vector on each line, and perhaps a tab and its label."""
    examples: list[Any] = []
    labels = []
    for number, line in _lines(path, options, notes)[0].items():
        source, _, label = line.partition("\t")
        if not examples and source.isalpha():
            notes.append(f"{path.name}: Line {number} is the header.")
            continue
        try:
            example: Any = source
            if fitted.kind == "parity":
                example = [float(cell) for cell in source.replace(",", " ").split()]
            fitted.encode(fitted.prepare([example]), [])  # here, so that an error has its line
        except ValueError as error:
            cause = str(error).replace("Example 0", "It")
            raise DataError(f"{path}: line {number} cannot be read. {cause}") from None
        examples.append(example)
        labels.append(label)
    return examples, {}, labels


def _lines(path: Path, options: ReadOptions, notes: list[str]) -> tuple[pd.Series, list[int]]:
    """The lines that hold anything, by number, and the numbers of the empty ones among them."""
    content = read_bytes(path)
    with about(path, notes) as found:
        numbered = enumerate(text_lines(decode(content, options.encoding, found)), 1)
        rows = {number: line.rstrip("\r\n") for number, line in numbered if line.strip()}
        if not rows:
            raise DataError("the file is empty. Export or download it again.")
    return pd.Series(rows, dtype="str"), [n for n in range(1, max(rows)) if n not in rows]
