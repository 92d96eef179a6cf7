"""Labelled files of series, recordings or text, read and divided into splits of raw examples."""

import dataclasses
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .. import tokens
from ..dataset import Holdout
from ..errors import DataError, counted, listing
from ..files import folders
from ..spelling import match_column
from ..tables.formats.detect import about, name_columns, read_table
from . import audio, series, series_files
from . import text as texts
from .discovery import by_split, file_to_score, split_files, split_of
from .options import SequenceOptions
from .preprocessing import Kind, SequencePreprocessing
from .series_layouts import find_layout
from .splits import Labelled, Splits, divide_examples

Read = tuple[Splits, SequencePreprocessing, Holdout]


class Request(NamedTuple):
    """The arguments of `load_sequences`, and the notes that it will return."""

    path: Path
    test_path: Path | None
    target: str | None
    seed: int
    options: SequenceOptions
    earlier: SequencePreprocessing | None
    notes: list[str]


class FirstTable(NamedTuple):
    frame: pd.DataFrame
    layout: series.Layout | None  # None for a table of texts
    target: str | None
    named: bool

    @property
    def kind(self) -> Kind:
        return "text" if self.layout is None else "series"


def _files(request: Request) -> dict[str, Path]:
    """The file of each split that is given."""
    path, files = request.path, split_files(request.path)
    if "train" not in files:
        raise DataError(
            f"{path} has only {listing(f.name for f in files.values())}; add its _TRAIN file."
        )
    if request.test_path is not None:
        files["test"] = file_to_score(request.test_path)
    elif path.is_file():
        sibling = path.with_name(re.sub("_train", "_test", path.name.replace("_TRAIN", "_TEST")))
        note = f"{sibling.name} is not used. To test on it, give --data {path.parent}."
        if sibling != path and sibling.is_file() and note not in request.notes:
            request.notes.append(note)
    return files


def read_first_table(request: Request) -> FirstTable:
    """The training table, and whether it holds texts or series."""
    _, _, target, _, options, earlier, notes = request
    path = _files(request)["train"]
    if path.is_dir():
        return FirstTable(
            texts.read_text_folder(path, options.for_tables(), notes), None, target or "label", True
        )
    known = [*options.text, *options.series_by, *([] if target is None else [target])]
    frame = read_table(path, options.for_tables(), known, notes)
    with about(path, notes) as found:
        named = name_columns(frame, found)
        found.append(f"Read {counted(len(frame), 'row')} of {counted(frame.shape[1], 'column')}.")
        asked = options.series_by or options.step_by or options.channels
        if earlier is not None and getattr(earlier, "layout", None) and not asked:
            return FirstTable(frame, earlier.layout, target or earlier.target, named)
        worded = options.text or options.tokenizer or (not asked and texts.holds_prose(frame))
        layout, target = (not worded and find_layout(frame, named, target, options)) or (
            None,
            target,
        )
    return FirstTable(frame, layout, target, named)


def read_series(request: Request, table: FirstTable | None) -> Read:
    _, test_path, _, seed, options, earlier, notes = request
    files, layout = _files(request), None
    columns: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()
    if table is not None and table.layout is not None:
        whole, layout, identifiers = series_files.read_first_table(
            files["train"], table.frame, table.layout, table.target, options, notes
        )
        columns = tuple(table.frame.columns)
        options = series_files.with_group(whole, layout, options, notes)
        archived = not table.named and split_of(files["train"].name.partition(".")[0])
        numbered = not table.named and series_files.numbers_classes(whole.labels)
        whole_numbers = whole.labels.astype("str").str.fullmatch(r"\s*-?\d+(\.0*)?\s*").all()
        task: Any = "classification" if numbered or (archived and whole_numbers) else "auto"
    else:
        file = series_files.read_archived(files["train"], options.encoding, notes)
        assert file is not None
        whole, task = Labelled(files["train"], file.series, file.labels), file.task
    target, read = str(whole.labels.name), {"train": whole}
    for split, path in list(files.items())[1:]:
        read[split] = series_files.read_like(
            path, layout, columns, target, options.for_tables(), notes
        )
    for part in read.values():
        if part is whole and (part.labels == "").all():
            fix = f"add the column {target!r}" if layout else "name a file with '@classLabel true'"
            raise DataError(f"{part.path} has no labels; {fix}.")
        if _form(part.examples[0]) != _form(whole.examples[0]):
            raise DataError(
                f"{part.path} has {_form(part.examples[0])}, but {whole.path} has "
                f"{_form(whole.examples[0])}. Use files from the same data set."
            )
    options = dataclasses.replace(options, task=task) if options.task == "auto" else options
    splits, classes, holdout = divide_examples(
        read, bool(test_path), seed, options, "sequence", notes
    )
    if earlier is None:
        train = splits["train"][0]
        mean, scale = series.fit_scales(train)
        earlier = SequencePreprocessing(
            "series",
            1,
            len(mean),
            mean=mean,
            scale=scale,
            time_unit=series.median_gap(train),
            ranges=series.fit_ranges(train),
        )
    fitted = dataclasses.replace(
        earlier,
        target=target,
        classes=classes,
        layout=layout,
        columns=columns,
        identifiers=identifiers,
    )
    return splits, fitted, holdout


def _form(example: series.Series) -> str:
    stamps = "without" if example.times is None else "with"
    return f"{counted(example.values.shape[1], 'channel')} {stamps} timestamps"


def read_audio(request: Request) -> Read:
    path, test_path, _, seed, options, earlier, notes = request
    if test_path is not None and options.test_pattern is not None:
        raise DataError("--test-data and --test-pattern both choose the test files; give one.")
    names = _wav_names(path, notes)
    given = {"train": {name: name for name in names}} if options.test_pattern else by_split(names)
    outside = sorted(set(names).difference(*given.values()))
    folders.note_skipped(path, outside, "in no split's folder", notes)
    places = {split: (path, files) for split, files in given.items()}
    if test_path is not None:
        places["test"] = test_path, [*by_split(_wav_names(test_path, notes)).values()][-1]
    known = list(given["train"].values())
    read = {
        split: _read_recordings(*place, [] if split == "train" else known, options, notes)
        for split, place in places.items()
    }
    if options.test_pattern is not None:
        whole = read["train"]
        held = np.array([bool(audio.search(options.test_pattern, name)) for name in known])
        if held.all() or not held.any():
            raise DataError(
                f"--test-pattern {options.test_pattern!r} is found in "
                f"{'all' if held.any() else 'none'} of the names in {path}, such as "
                f"{listing(known[:3])}. It must pick some of them."
            )
        for split, rows in (("train", ~held), ("test", held)):
            examples = [whole.examples[row] for row in np.flatnonzero(rows)]
            columns = None if whole.columns is None else whole.columns[rows]
            read[split] = Labelled(path, examples, whole.labels[rows], columns)
    splits, classes, holdout = divide_examples(
        read, bool(test_path), seed, options, "recording", notes
    )
    rate = options.sample_rate or (earlier and earlier.sample_rate)
    rate = rate or audio.commonest_rate(splits["train"][0])
    every = iter(audio.at_rate([r for rows, _ in splits.values() for r in rows], rate, notes))
    splits = {name: ([next(every) for _ in rows], y) for name, (rows, y) in splits.items()}
    notes.append(f"Each recording is mono at {rate:,} Hz, and scaled to the same loudness.")
    # At another rate than the earlier run's, the same stretch of time is kept.
    length = -(-earlier.length * rate // (earlier.sample_rate or rate)) if earlier else 1
    fitted = SequencePreprocessing(
        "audio",
        length,
        channels=1,
        target="label",
        classes=classes,
        ragged=True,
        sample_rate=rate,
        label_pattern=options.label_pattern,
    )
    return splits, fitted, holdout


def _wav_names(folder: Path, notes: list[str]) -> list[str]:
    if not folder.is_dir():
        raise DataError(f"{folder} is one file; name a folder of WAV files.")
    if not (names := audio.find_wavs(folder, notes)):
        raise DataError(f"{folder} has no WAV files. Add some, or remove the folder.")
    return names


def _read_recordings(
    folder: Path,
    files: dict[str, str],
    trained: list[str],
    options: SequenceOptions,
    notes: list[str],
) -> Labelled:
    """`files` are a split of `by_split`. The names that are `trained` on may show the rule."""
    names = list(files.values())
    parents = {Path(name).parent for name in trained}
    beside = trained if all(Path(name).parent in parents for name in names) else []
    labels, rule = audio.labels_of([*names, *beside], options.label_pattern)
    labels = labels[: len(names)]
    if not any(labels) or (len(set(labels)) == len(labels) > 20 and options.task != "regression"):
        raise DataError(
            f"{folder}: The label is {rule}, but that finds no classes in {listing(names, 3)}. "
            "Put each class in a sub-folder, or give a --label-pattern such as '^([a-z]+)'."
        )
    notes.append(
        f"{folder.name}: Read {counted(len(names), 'WAV file')}. The label is {rule} "
        "(--label-pattern overrides this)."
    )
    recordings = [audio.read_wav(folder / name, notes) for name in files]
    column = pd.Series(labels, names, dtype="str", name="label")
    return Labelled(folder, recordings, column, _found_in_names(names, options))


def _found_in_names(names: list[str], options: SequenceOptions) -> pd.DataFrame | None:
    """Recordings have no columns, so --group-by and --time-by are patterns, as for the label."""
    if (pattern := options.group_by or options.time_by) is None:
        return None
    try:
        found = audio.labels_of(names, pattern)[0]
    except re.error:
        found = []
    if not any(found):
        raise DataError(
            f"For recordings, --group-by and --time-by take a regular expression, such as "
            f"'_([a-z]+)_', but {pattern!r} finds nothing in {listing(names, 3)}."
        )
    return pd.DataFrame({pattern: found}, names, dtype="str")


def read_text(request: Request, table: FirstTable) -> Read:
    _, test_path, _, seed, options, earlier, notes = request
    files, frame = _files(request), table.frame
    with about(files["train"], notes) as found:
        text, target, identifiers = texts.choose_columns(frame, options, table.target, found)
        examples = texts.text_rows(frame, text, found)
    read = {"train": Labelled(files["train"], examples, frame[target], frame.drop(columns=[*text]))}
    columns = tuple(frame.columns)
    for split, path in list(files.items())[1:]:
        frame = texts.read_like(path, columns, text, target, options.for_tables(), notes)
        with about(path, notes) as found:
            if match_column(target, frame.columns) is None:
                raise DataError(
                    f"It has no column {target!r}, and a {split} needs the target. Add it, or "
                    "name only the training file, to hold out a share of that."
                )
            found.append(f"Read {counted(len(frame), 'row')} for the {split} split.")
            read[split] = Labelled(path, texts.text_rows(frame, text, found), frame[target], frame)
    splits, classes, holdout = divide_examples(read, bool(test_path), seed, options, "text", notes)

    if earlier is not None:
        tokenizer, origin = str(earlier.tokenizer), "the earlier run's"
        if options.tokenizer and tokens.read_tokenizer(options.tokenizer) != tokenizer:
            raise DataError("--tokenizer is not the earlier run's, whose ids must stay; omit it.")
    elif options.tokenizer is not None:
        tokenizer, origin = tokens.read_tokenizer(options.tokenizer), options.tokenizer
    else:
        corpus = [cell.strip() for row in splits["train"][0] for cell in row]
        tokenizer = tokens.train_tokenizer(corpus, options.vocabulary_size)
        origin = "trained on the training rows (--tokenizer gives another)"
    vocabulary = tokens.vocabulary_of(tokenizer)
    notes.append(f"The tokenizer, of {vocabulary:,} ids, is {origin}.")
    fitted = SequencePreprocessing(
        "text",
        earlier.length if earlier else 1,
        vocabulary=vocabulary,
        special_tokens=tokens.SPECIAL_TOKENS,
        target=target,
        classes=classes,
        ragged=True,
        tokenizer=tokenizer,
        text=text,
        columns=columns,
        identifiers=identifiers,
    )
    return splits, fitted, holdout
