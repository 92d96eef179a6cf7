"""`ReadOptions` and its parts: the choices that override what the readers would guess."""

import codecs
from collections.abc import Callable, Container
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from .errors import DataError, listing
from .splitting import check_shares

SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class Options:
    """The base of all options. It checks the fields whose type is a `Literal`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if get_origin(field.type) is Literal and value not in choices:
                raise DataError(f"{flag(field.name)} is {value!r}; choose from {listing(choices)}.")

    def values_of(self, part: type["Options"]) -> dict[str, Any]:
        """The fields that these options inherit from `part`."""
        return {field.name: getattr(self, field.name) for field in fields(part)}

    def _reject_others(self, usable: Container[str], fact: str, use: Callable[[str], str]) -> None:
        """Raises if a field that is not `usable` is set. `use` says what a field is meant for."""
        for field in fields(self):
            if (name := field.name) not in usable and getattr(self, name) != field.default:
                raise DataError(f"{flag(name)} is for {use(name)}, but {fact}; leave it out.")

    def _make_tuples(self, *names: str) -> None:
        """Converts fields that were given as a list, as JSON has it, or as one bare name."""
        for name in names:
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))


@dataclass(frozen=True)
class SplitOptions(Options):
    """What is learnt, and which rows are held out."""

    task: Literal["auto", "classification", "regression", "multilabel"] = "auto"
    """What the target is. By default, names and a few whole numbers are classes, and in a table
    lists such as a|b are several labels a row."""
    validation_share: float = 0.1
    """Share of the rows held out for validation."""
    test_share: float = 0.15
    """Share of the rows held out for the test, when there is no test file."""
    split: Literal["auto", "random"] = "auto"
    """By default, a file in the order of its dates is held out by time, and the rows of a patient,
    a machine or the like that has one target stay together."""
    group_by: str | None = None
    """A column, such as a patient's number. Rows that share a value stay in one split."""
    time_by: str | None = None
    """A column of dates or numbers. The latest rows are the test, and the next the validation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.time_by is not None and (self.group_by is not None or self.split == "random"):
            other = "--split random" if self.group_by is None else "--group-by"
            raise DataError(f"{other} and --time-by divide the rows differently; give one.")
        for name in ("group_by", "time_by"):
            if (value := getattr(self, name)) is not None:  # perhaps a number, from Python
                object.__setattr__(self, name, str(value))
        check_shares(**{"--validation-share": self.validation_share})
        check_shares(**{"--test-share": self.test_share})

    def check_total_share(self) -> None:
        """Raises unless rows are left to train on when both splits are drawn."""
        check_shares(
            **{"--validation-share": self.validation_share, "--test-share": self.test_share}
        )

    def sets_share(self, split: str) -> bool:
        """Whether the user asked for a share of the rows for `split`."""
        return getattr(self, f"{split}_share") not in (0, getattr(SplitOptions, f"{split}_share"))

    def task_if_classes(self) -> tuple[str, ...]:
        """For `reject_unused` on data that always has classes: allows any --task but regression."""
        return () if self.task == "regression" else ("task",)


@dataclass(frozen=True)
class FileOptions(Options):
    """How a file is cut into cells."""

    separator: str | None = None
    """The character between cells, or 'tab' or 'space'. Detected by default."""
    encoding: str | None = None
    """The text encoding, such as cp1251. Unicode and Western European text is detected."""
    header: Literal["auto", "yes", "no"] = "auto"
    """Whether a row names the columns. Without one they are column_1, column_2 and so on."""
    sheet: str | None = None
    """A workbook's sheet, by name or by position from 1. Default: the first with the table."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sheet is not None:  # perhaps a number, from Python
            object.__setattr__(self, "sheet", str(self.sheet))
        if self.separator is not None:
            separator = SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator) != 1 or separator in '"\r\n':
                raise DataError(
                    f"--separator is {self.separator!r}; give one character, 'tab' or 'space'."
                )
            object.__setattr__(self, "separator", separator)
        if self.encoding is not None:
            try:
                "a".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise DataError(
                    f"--encoding {self.encoding!r} is not a text encoding; use a name such as "
                    "utf-8, cp1252 or shift_jis."
                ) from None


@dataclass(frozen=True)
class CellOptions(FileOptions):
    """How a table's cells are read."""

    decimal: Literal["auto", "point", "comma"] = "auto"
    """The decimal mark of columns whose values, like 1,234, could be read either way."""
    date_order: Literal["auto", "day-first", "month-first"] = "auto"
    """The order of columns whose dates, like 01/02/2024, could be read either way."""
    extrapolate: bool = False
    """Go on although a column of new rows lies mostly far outside its range in training."""


@dataclass(frozen=True)
class ReadOptions(CellOptions, SplitOptions):
    """How to read and split the data."""

    numeric: tuple[str, ...] = ()
    """Columns to read as numbers, even if they look like identifiers."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, even if they look like numbers, identifiers or free text."""
    ignore: tuple[str, ...] = ()
    """Columns to leave out."""
    weight: str | None = None
    """A column that says how much each row counts, in training and in the scores."""
    numeric_bins: int = 64
    """The most quantile bins per numeric column; 0 for none. Short and wide tables get fewer."""
    image_size: int | None = None
    """The side that a folder's images are resized to. Default: their usual one, at most 64; or
    the encoder's, with --pretrained."""
    not_missing: tuple[str, ...] = ()
    """Spellings, such as NA, that are real labels or categories and not missing values."""
    text: tuple[str, ...] = ()
    """Columns for --pretrained to encode, even if they look like categories or identifiers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.numeric_bins, int) or self.numeric_bins < 0:
            raise DataError(f"--numeric-bins is {self.numeric_bins!r}; use a whole number from 0.")
        self._make_tuples("numeric", "categorical", "ignore", "not_missing", "text")
        if self.weight is not None:  # perhaps a number, from Python
            object.__setattr__(self, "weight", str(self.weight))

    def reject_unused(self, fact: str, *usable: str) -> None:
        """Raises if any field is set but the shares and `usable`. `fact` says what the data is."""
        self._reject_others(
            (*usable, "validation_share", "test_share"),
            fact,
            lambda name: "folders of image files" if name == "image_size" else "tables",
        )


def flag(field: str) -> str:
    """The command-line spelling of an option."""
    return "--" + field.replace("_", "-")
