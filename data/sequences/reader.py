"""`load_sequences`: it picks the reader or generator, and pads what that gives."""

import dataclasses
import os
from numbers import Integral
from typing import Any, Literal

import numpy as np

from ..dataset import Dataset
from ..errors import DataError, counted
from ..files.reading import existing_path
from ..splitting import check_other_file
from . import listops, parity, series
from .discovery import kind_of
from .options import KINDS, SequenceOptions
from .pixels import read_pixels
from .preprocessing import Arrays, Kind, SequencePreprocessing, check_size

BUILT_IN: dict[str, Kind] = {"digits": "pixels", "listops": "listops", "parity": "parity"}
GENERATORS = {"listops": listops, "parity": parity}
MOST_STEPS = {"series": 32_768, "audio": 160_000, "text": 512}
OUTLIER = 1.5  # times the length that 99% of the examples stay within
SHORT = 64  # no example of up to this length is an outlier


def load_sequences(
    data: str | os.PathLike[str],
    test_data: str | os.PathLike[str] | None = None,
    target: str | None = None,
    *,
    seed: int = 0,
    options: SequenceOptions = SequenceOptions(),  # noqa: B008 (frozen)
    pairs: Literal["joined", "apart"] = "joined",
    gaps: Literal["timesteps", "channel"] = "timesteps",
    preprocessing: SequencePreprocessing | None = None,
) -> Dataset:
    """Reads or generates sequences, and divides them into `train`, `validation` and `test`.

    Args:
        data: A `.ts` or ARFF file, a table of series or of text, a folder of WAV or IDX files,
            a folder that names its splits, `"digits"`, `"listops"` or `"parity"`.
        test_data: More of the same kind, for the test split.
        target: The column to predict in a table; by default the one of few values.
        seed: Decides which rows are held out, and what is generated.
        options: Overrides for what the readers would guess.
        pairs: Whether two columns of text become one sequence or two.
        gaps: "channel" also puts uneven gaps in time into `features`, for a model that takes no
            `timesteps`.
        preprocessing: An earlier run's length, scales and tokenizer, to use in place of new ones.

    Returns:
        A `Dataset` with a `SequencePreprocessing`, padded to its `length`. `features` is float32
        `[rows, time, channels]` or int32 tokens `[rows, time]`, and `target` is `[rows]`. Where
        they apply there are `lengths` `[rows]`, and `timesteps` and `segments` `[rows, time]`.
        Pairs kept apart have `features` `[rows, 2, time]` and `lengths` `[rows, 2]`.

    Raises:
        DataError: For a file that is missing, damaged or ambiguous, or an option it cannot take.
    """
    if pairs not in ("joined", "apart"):
        raise DataError(f"pairs is {pairs!r}; choose 'joined' or 'apart'.")
    if gaps not in ("timesteps", "channel"):
        raise DataError(f"gaps is {gaps!r}; choose 'timesteps' or 'channel'.")
    built_in = isinstance(data, str) and data in BUILT_IN
    if built_in and (target is not None or test_data is not None):
        raise DataError(f"The built-in {data!r} takes no --target or --test-data; omit them.")
    path = None if built_in else existing_path(data, "--data", BUILT_IN)
    test_path = None if test_data is None else existing_path(test_data, "--test-data")
    check_other_file(path, test_path)
    kind = BUILT_IN[str(data)] if path is None else kind_of(path)
    notes: list[str] = []
    holdout = table = None
    if path is not None and kind != "pixels":
        from . import sources  # imports pandas, which is slow

        request = sources.Request(path, test_path, target, seed, options, preprocessing, notes)
        table = sources.read_first_table(request) if kind == "text" else None
    if test_path is not None and (other := kind_of(test_path)) != kind:
        ours, theirs = (KINDS[k][0] if k != "text" else "a table" for k in (kind, other))
        raise DataError(f"{data} holds {ours}, but {test_path} holds {theirs}; use one kind.")
    kind = kind if table is None else table.kind
    _check_request(kind, data, None if table else target, options, preprocessing)

    if kind in GENERATORS:
        splits, fitted = _generate(kind, seed, options, preprocessing, notes)
        truncated = dict.fromkeys(splits, 0)
    else:
        raw: dict[str, Any]
        if path is None or kind == "pixels":
            raw, fitted = read_pixels(path, test_path, seed, options, preprocessing, notes)
        elif kind == "audio":
            raw, fitted, holdout = sources.read_audio(request)
        elif table is not None and kind == "text":
            raw, fitted, holdout = sources.read_text(request, table)
        else:
            raw, fitted, holdout = sources.read_series(request, table)
        if gaps == "channel" and fitted.time_unit and preprocessing is None:
            even = series.evenly_spaced(list(raw["train"][0]), fitted.time_unit)
            fitted = dataclasses.replace(fitted, gap_channel=not even)
            notes += ["The gap before each step is one more channel."] * (not even)
        if len(fitted.text) == 2:
            fitted = dataclasses.replace(fitted, pairs=pairs)
        try:
            splits, fitted, truncated = _pad(raw, fitted, options, preprocessing is None, notes)
        except DataError as error:
            why = " The data is encoded as in the earlier run (--warm-start), so it must be alike."
            raise DataError(f"{error}{why if preprocessing else ''}") from None

    dataset = Dataset(**splits, classes=fitted.classes)
    dataset.preprocessing, dataset.holdout = fitted, holdout
    sizes = ", ".join(f"{dataset.rows(name):,} {name}" for name in dataset)
    dataset.notes = [*notes, f"Rows per split, with seed {seed}: {sizes}."]
    layout = fitted.layout or series.Layout()
    used = (*fitted.text, fitted.target, *layout.value_columns, layout.time)
    wide = fitted.layout is not None and not layout.unit
    dataset.description = {
        "rows": sum(map(dataset.rows, dataset)),
        "classes": None if fitted.classes is None else list(fitted.classes),
        "numeric": [],
        "categorical": [],
        "ignored": [name for name in fitted.columns if name not in used] * (not wide),
        "text": list(fitted.text),
        "sequence": kind,
        "length": fitted.length,
        "truncated": truncated,
    }
    return dataset


def _check_request(
    kind: Kind,
    data: object,
    target: str | None,
    options: SequenceOptions,
    earlier: SequencePreprocessing | None,
) -> None:
    options.check_applies(kind, data)
    holds = f"{data} holds {KINDS[kind][0]}"
    if target is not None:
        raise DataError(f"--target names a table's column, but {holds}; omit it.")
    if earlier is not None and getattr(earlier, "kind", None) != kind:
        was = KINDS[earlier.kind][0] if isinstance(earlier, SequencePreprocessing) else "other data"
        raise DataError(f"The earlier run was trained on {was}, but {holds}; use one kind.")


def _generate(
    kind: Kind,
    seed: int,
    options: SequenceOptions,
    earlier: SequencePreprocessing | None,
    notes: list[str],
) -> tuple[dict[str, Arrays], SequencePreprocessing]:
    if not isinstance(seed, Integral) or seed < 0:
        raise DataError(f"seed is {seed!r}, but must be a whole number, 0 or above.")
    task = GENERATORS[kind]
    length = options.length or (earlier.length if earlier else task.LENGTH)
    if earlier is not None and length != earlier.length:
        raise DataError(f"--length is {length}, but the earlier run had {earlier.length}; omit it.")
    if length < task.LEAST_LENGTH:
        raise DataError(f"--length is {length}, but {kind} needs at least {task.LEAST_LENGTH}.")
    examples = options.examples or task.EXAMPLES
    check_size(examples, length, "--examples or --length")
    held_out = min(task.HELD_OUT, -(-examples // 10))
    sizes = {"train": examples, "validation": held_out, "test": held_out}
    splits = {name: generate_split(kind, name, rows, length, seed) for name, rows in sizes.items()}
    ragged = "lengths" in splits["train"]
    notes.append(f"Generated {KINDS[kind][0]} of {'up to ' * ragged}{counted(length, 'token')}.")
    return splits, SequencePreprocessing(
        kind,
        length,
        vocabulary=task.VOCABULARY,
        special_tokens=task.SPECIAL_TOKENS,
        target="label",
        classes=task.CLASSES,
        ragged=ragged,
    )


def generate_split(kind: Kind, name: str, rows: int, length: int, seed: int) -> Arrays:
    """`rows` examples of a generated task. Each split has a random stream of its own."""
    stream = ("train", "validation", "test").index(name)
    return GENERATORS[kind].generate(rows, length, np.random.default_rng([seed, stream]))


def _pad(
    raw: dict[str, tuple[Any, np.ndarray]],
    fitted: SequencePreprocessing,
    options: SequenceOptions,
    fresh: bool,
    notes: list[str],
) -> tuple[dict[str, Arrays], SequencePreprocessing, dict[str, int]]:
    """The arrays of each split, `fitted` with its length settled, and how many were cut."""
    prepared = {name: fitted.prepare(examples) for name, (examples, _) in raw.items()}
    lengths = {name: fitted.measure(rows) for name, rows in prepared.items()}
    every = np.concatenate(list(lengths.values()))
    if fitted.kind in MOST_STEPS:
        length = fitted.length
        if fresh or options.max_length:
            length = min(
                int(every.max()), options.max_length or _default_length(every, fitted.kind)
            )
        ragged = fitted.ragged or bool(every.min() < length)
        fitted = dataclasses.replace(fitted, length=length, ragged=ragged)
    if not fresh:
        notes.append(f"Encoded as in the earlier run, to a length of {fitted.length:,}.")
    least = 2 if fitted.apart else 2 * len(fitted.text)
    if fitted.length < min(least, every.max()):
        raise DataError(
            f"A length of {fitted.length} leaves no room for text beside the special tokens; "
            f"give a --max-length of at least {least}."
        )
    splits = {}
    for name, rows in prepared.items():
        found: list[str] = []
        splits[name] = {**fitted.encode(rows, found), "target": raw[name][1]}
        notes.extend(f"{name}: {note}" for note in found)
        if name == "test" and fresh and not options.extrapolate:
            fitted.check_ranges(rows)
    if every.max() > fitted.length:
        notes.append(f"--max-length {every.max()} would keep every example whole.")
    return splits, fitted, {name: int((n > fitted.length).sum()) for name, n in lengths.items()}


def _default_length(lengths: np.ndarray, kind: str) -> int:
    usual = int(np.quantile(lengths, 0.99, method="lower"))
    longest = int(lengths.max())
    return min(usual if longest > max(OUTLIER * usual, SHORT) else longest, MOST_STEPS[kind])
