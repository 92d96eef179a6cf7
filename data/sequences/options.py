"""`SequenceOptions`: how sequences are read, generated, cut and split."""

import re
from dataclasses import dataclass, fields
from typing import NamedTuple

from ..errors import DataError, listing
from ..options import CellOptions, ReadOptions, SplitOptions, flag
from .tokenizing import BYTE_VOCABULARY


class KindOfData(NamedTuple):
    noun: str  # what messages call the examples
    options: tuple[str, ...]  # the fields of `SequenceOptions` that apply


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
class SequenceOptions(CellOptions, SplitOptions):
    """How to read and split the sequences."""

    max_length: int | None = None
    """The most steps or tokens kept of an example. By default only outliers are cut."""
    text: tuple[str, ...] = ()
    """The column of text, or the two columns of a pair. Guessed by default."""
    tokenizer: str | None = None
    """A tokenizer.json, its folder, or 'bytes'. By default one is trained on the training rows."""
    vocabulary_size: int = 8000
    """The most token ids of a tokenizer that is trained here."""
    sample_rate: int | None = None
    """Samples per second that recordings are brought to. By default their commonest rate."""
    label_pattern: str | None = None
    """A regular expression whose first group finds the label in a WAV file's name. By default
    the label is the sub-folder, or else the name up to its first underscore."""
    test_pattern: str | None = None
    """A regular expression that is found in the names of the WAV files to test on."""
    examples: int | None = None
    """Training examples to generate: by default 96,000 of listops and 64,000 of parity."""
    length: int | None = None
    """The longest generated example: by default 128 for listops and 32 for parity."""
    series_by: tuple[str, ...] = ()
    """In a table with a row for each step, the columns that tell the series apart. Guessed."""
    step_by: str | None = None
    """In such a table, the column of dates or numbers that orders the steps. Guessed."""
    channels: tuple[str, ...] = ()
    """The columns of a series' values; with a row for each series, names such as 'x_#'. Guessed."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, least in LEAST.items():
            value = getattr(self, name)
            if value is None and name != "vocabulary_size":
                continue
            if isinstance(value, bool) or not isinstance(value, int) or value < least:
                raise DataError(f"{flag(name)} is {value!r}; use a whole number from {least}.")
        self._make_tuples("text", "series_by", "channels")
        if len(self.text) > 2:
            raise DataError(
                f"--text names {listing(self.text)}; name one column, or the two of a pair."
            )
        if self.tokenizer is not None and self.vocabulary_size != SequenceOptions.vocabulary_size:
            raise DataError(
                "--vocabulary-size is for a tokenizer that is trained here, but --tokenizer gives "
                "one; leave one of them out."
            )
        for name in ("label_pattern", "test_pattern"):
            try:
                re.compile(getattr(self, name) or "")
            except (re.error, TypeError) as error:
                raise DataError(
                    f"{flag(name)} {getattr(self, name)!r} is not a regular expression: {error}."
                ) from None

    def for_tables(self) -> ReadOptions:
        """The options that the readers of tables and targets share with these."""
        return ReadOptions(**self.values_of(SplitOptions), **self.values_of(CellOptions))

    def reject_unused(self, kind: str, fact: str) -> None:
        """Raises for an option that is set but means nothing to `kind`. `fact` words the error."""

        def takers(name: str) -> str:
            *others, last = (noun for noun, options in KINDS.values() if name in options)
            return f"{', '.join(others)} and {last}" if others else last

        self._reject_others((*KINDS[kind].options, *self.task_if_classes()), fact, takers)
