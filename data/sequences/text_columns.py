"""Tables of text: which columns are the text, the target and the identifiers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ..errors import DataError, listing
from ..files.reading import about, decode, read_bytes
from ..options import ReadOptions
from ..spelling import IDENTIFIER_NAME, find_column, match_column
from .discovery import by_split, text_names
from .options import SequenceOptions

SAMPLE_ROWS = 2000
PROSE_ROWS, PROSE_CHARACTERS = 50, 20
TARGET_NAME = re.compile(r"(?i)(^|[^a-z])(label|class|target|category|sentiment)")


class ColumnProfile(NamedTuple):
    """What a sample of one column's cells is like."""

    distinct: int
    filled: int
    characters: float  # per filled cell
    worded: float  # the share of cells with letters
    spaced: float  # the share of cells with a space, or in a script that has none

    @property
    def few(self) -> bool:
        """Whether the values repeat, as labels do."""
        return self.distinct <= max(2, self.filled / 2)

    @property
    def prose(self) -> bool:
        return self.worded > 0.5 and self.spaced > 0.3


def choose_columns(
    frame: pd.DataFrame, options: SequenceOptions, target: str | None, notes: list[str]
) -> tuple[tuple[str, ...], str, tuple[str, ...]]:
    """The columns of text, the target and the identifiers: as named, or else guessed."""
    held_by = match_column(options.group_by or options.time_by or "", frame.columns)
    text = tuple(find_column(name, frame.columns, "--text") for name in options.text)
    target = None if target is None else find_column(target, frame.columns, "--target")
    if len({*text, target}) <= len(text):
        raise DataError("--text and --target name one column twice; name different ones.")
    if not text:
        text = _guess_text(_profiles(frame, (target, held_by)))
        what = "The text is" if len(text) == 1 else "The texts are the pair"
        notes.append(f"{what} {listing(text)} (--text overrides this).")
    unused = [name for name in frame if name in text or name == held_by != target]
    return text, *choose_target(frame.drop(columns=unused), target, notes)


def choose_target(
    frame: pd.DataFrame, target: str | None, notes: list[str]
) -> tuple[str, tuple[str, ...]]:
    """Among the columns beside the sequences: the target, and those that name a row."""
    rest = _profiles(frame, (target,))
    identifiers = tuple(name for name, profile in rest.items() if _identifies(name, profile))
    if target is None:
        target = _guess_target(rest, identifiers, notes)
    if unused := [name for name in rest if name != target]:
        notes.append(f"Not used: {listing(unused, 30)}.")
    return target, tuple(name for name in identifiers if name != target)


def holds_prose(frame: pd.DataFrame) -> bool:
    """Whether a column has varied sentences, which no table of series would be read for."""
    worded = (p for p in _profiles(frame.head(PROSE_ROWS), ()).values() if p.prose and not p.few)
    return any(profile.characters >= PROSE_CHARACTERS for profile in worded)


def _profiles(frame: pd.DataFrame, but: Collection[str | None]) -> dict[str, ColumnProfile]:
    sample = frame.iloc[:: max(1, len(frame) // SAMPLE_ROWS)]
    return {str(name): _profile(sample[name]) for name in frame if name not in but}


def read_text_folder(folder: Path, options: ReadOptions, notes: list[str]) -> pd.DataFrame:
    """The `.txt` files in sub-folders, as a table whose `label` is the sub-folder."""
    names = list(by_split(text_names(folder))["train"])  # other splits may lie beside the classes
    contents = []
    for name in names:
        content = read_bytes(folder / name)
        with about(folder / name, []) as found:
            contents.append(decode(content, options.encoding, found))
    notes.append(f"{folder.name}: Each .txt file is a text, and its sub-folder the label.")
    columns = {"file_id": names, "text": contents, "label": [n.split("/")[-2] for n in names]}
    return pd.DataFrame(columns, range(1, len(names) + 1), dtype="str")


def as_text(column: pd.Series) -> pd.Series:
    """`column` as strings, empty where missing, since some formats hold numbers or categories."""
    return column.astype("str").fillna("")


def _profile(column: pd.Series) -> ColumnProfile:
    cells = [cell for cell in map(str.strip, as_text(column).tolist()) if cell]
    count = max(1, len(cells))
    worded = sum(re.search(r"[^\W\d_]{2}", cell) is not None for cell in cells)
    spaced = sum(re.search(r"[\s\u0e00-\u0eff\u3040-\u9fff]", cell) is not None for cell in cells)
    size = sum(map(len, cells)) / count
    return ColumnProfile(len(set(cells)), len(cells), size, worded / count, spaced / count)


def _identifies(name: str, profile: ColumnProfile) -> bool:
    numbering = name == "column_1" and 1 < profile.distinct == profile.filled
    return bool(IDENTIFIER_NAME.search(name)) or (numbering and not profile.prose)


def _guess_text(profiles: dict[str, ColumnProfile]) -> tuple[str, ...]:
    worded = {n: p for n, p in profiles.items() if p.worded > 0.5 and not IDENTIFIER_NAME.search(n)}
    # Varied sentences are the surest sign. Failing those, words, names and DNA are text too.
    found = (
        [name for name, p in worded.items() if p.prose and not p.few]
        or [name for name, p in worded.items() if not p.few]
        or [name for name, p in worded.items() if p.prose]
    )
    if not found:
        raise DataError(
            f"None of the columns {listing(profiles, 30)} looks like text, or tells series apart. "
            "Name one with --text or --series-by; with a row for each series, number the steps' "
            "columns."
        )
    longest = max(profiles[name].characters for name in found)
    found = [name for name in found if profiles[name].characters >= longest / 4]
    if len(found) > 2:
        raise DataError(f"{listing(found)} all look like text. Name one or two with --text.")
    return tuple(found)


def _guess_target(
    rest: dict[str, ColumnProfile], identifiers: tuple[str, ...], notes: list[str]
) -> str:
    others = [name for name in rest if name not in identifiers] or list(rest) * (len(rest) == 1)
    few = [name for name in others if rest[name].few and rest[name].distinct > 1]
    named = [name for name in others if TARGET_NAME.search(name)]
    for reason, names in (
        ("the column of few values", few),
        ("the only one so named", named),
        ("the only other column", others),
    ):
        if len(names) == 1:
            notes.append(f"No --target was given, so it is {reason}, {names[0]!r}.")
            return names[0]
    if not others:
        raise DataError(
            "It has no column of labels beside the sequences. Add one, or check --text."
        )
    raise DataError(f"The target could be any of {listing(few or others)}; name it with --target.")
