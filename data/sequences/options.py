"""How sequences are read, generated, cut and split, alone or among data of any kind."""

import re
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from ..errors import DataError, listing
from ..options import CellOptions, Options, ReadOptions, SplitOptions, flag
from .tokenizing import BYTE_VOCABULARY


class KindOfData(NamedTuple):
    noun: str  # what messages call the examples
    options: tuple[str, ...]  # the fields of `SequenceOptions` that apply


NO_LABEL = "(no label)"  # the target of a table of series that has none
SHARES = ("validation_share", "test_share", "split")
LABELLED = (*SHARES, "max_length", "task", "group_by", "time_by")
TABLE = tuple(field.name for field in fields(CellOptions))
KINDS = {
    "series": KindOfData("time series", (*LABELLED, *TABLE, "series_by", "step_by", "channels")),
    "audio": KindOfData("recordings", (*LABELLED, "sample_rate", "label_pattern", "test_pattern")),
    "text": KindOfData("texts", (*LABELLED, *TABLE, "text", "tokenizer", "vocabulary_size")),
    "pixels": KindOfData("images", SHARES),
    "listops": KindOfData("ListOps expressions", ("examples", "length")),
    "parity": KindOfData("parity vectors", ("examples", "length")),
}
LEAST = {
    "max_length": 1,
    "vocabulary_size": BYTE_VOCABULARY,
    "sample_rate": 1,
    "examples": 1,
    "length": 1,
}


@dataclass(frozen=True)
class SeriesOptions(Options):
    """How series and recordings are read."""

    max_length: int | None = None
    """The most steps or tokens kept of an example. By default only outliers are cut."""
    sample_rate: int | None = None
    """Samples per second that recordings are brought to. By default their commonest rate."""
    label_pattern: str | None = None
    """A regular expression whose first group finds the label in a WAV file's name. By default
    the label is the sub-folder, or else the name up to its first underscore."""
    test_pattern: str | None = None
    """A regular expression that is found in the names of the WAV files to test on."""
    series_by: tuple[str, ...] = ()
    """In a table with a row for each step, the columns that tell the series apart. Guessed."""
    step_by: str | None = None
    """In such a table, the column of dates or numbers that orders the steps. Guessed."""
    channels: tuple[str, ...] = ()
    """The columns of a series' values; with a row for each series, names such as 'x_#'. Guessed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in LEAST.items():
            value = getattr(self, name, None)
            if value is None and not (name == "vocabulary_size" and hasattr(self, name)):
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise DataError(f"{flag(name)} is {value!r}; use a whole number from {least}.")
        self._make_tuples("series_by", "channels")
        for name in ("label_pattern", "test_pattern"):
            try:
                re.compile(getattr(self, name) or "")
            except (re.error, TypeError) as error:
                raise DataError(
                    f"{flag(name)} {getattr(self, name)!r} is not a regular expression: {error}."
                ) from None


@dataclass(frozen=True)
class PoolOptions(SeriesOptions, ReadOptions):
    """How to read and split the data, of whichever kind it is."""

    kind: Literal["auto", "table", "series"] = "auto"
    """What a table holds. By default it holds series if a row is a step, and the target is the
    same throughout each."""

    @property
    def asks_for_series(self) -> bool:
        return bool(self.kind == "series" or self.series_by or self.step_by or self.channels)

    def for_rows(self, fact: str) -> ReadOptions:
        """The options for tables, images and arrays. `fact` says that the data is of these."""
        usable = (*self.values_of(ReadOptions), "kind")
        self._reject_others(usable, fact, lambda _: "series and recordings")
        return ReadOptions(**self.values_of(ReadOptions))

    def for_series(self, fact: str) -> "SequenceOptions":
        """The options for series and recordings. `fact` says that the data is of these."""
        parts = (SplitOptions, CellOptions, SeriesOptions)
        values = {name: value for part in parts for name, value in self.values_of(part).items()}
        usable = (*values, "numeric_bins", "kind")
        self._reject_others(usable, fact, lambda _: "tables or images")
        return SequenceOptions(**values)


@dataclass(frozen=True)
class SequenceOptions(SeriesOptions, CellOptions, SplitOptions):
    """How to read and split the sequences."""

    text: tuple[str, ...] = ()
    """The column of text, or the two columns of a pair. Guessed by default."""
    tokenizer: str | None = None
    """A tokenizer.json, its folder, or 'bytes'. By default one is trained on the training rows."""
    vocabulary_size: int = 8000
    """The most token ids of a tokenizer that is trained here."""
    examples: int | None = None
    """Training examples to generate: by default 96,000 of listops and 64,000 of parity."""
    length: int | None = None
    """The longest generated example: by default 128 for listops and 32 for parity."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._make_tuples("text")
        if len(self.text) > 2:
            raise DataError(
                f"--text names {listing(self.text)}; name one column, or the two of a pair."
            )
        if self.tokenizer is not None and self.vocabulary_size != SequenceOptions.vocabulary_size:
            raise DataError(
                "--vocabulary-size is for a tokenizer that is trained here, but --tokenizer gives "
                "one; leave one of them out."
            )

    def for_tables(self) -> ReadOptions:
        """The options that the readers of tables and targets share with these."""
        return ReadOptions(**self.values_of(SplitOptions), **self.values_of(CellOptions))

    def reject_unused(self, kind: str, fact: str) -> None:
        """Raises for an option that is set but means nothing to `kind`. `fact` words the error."""

        def takers(name: str) -> str:
            *others, last = (noun for noun, options in KINDS.values() if name in options)
            return f"{', '.join(others)} and {last}" if others else last

        self._reject_others((*KINDS[kind].options, *self.task_if_classes()), fact, takers)
