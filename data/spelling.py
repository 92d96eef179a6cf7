"""When two pieces of text mean the same column, category or missing value."""

import re
import unicodedata
from collections.abc import Iterable

from trainalgo.data.errors import DataError, listing, suggestion

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
# These stand for no number, but can be real categories: the classes may be "+" and "-".
NO_NUMBER = MISSING | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing", "unknown"}

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]0{1,2}|\.0{4,}|\.\d+e[+-]\d\d)?", re.ASCII)
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\x1a\u200b\ufeff]")


def tidy(text: str) -> str:
    """`text` without stray spaces and invisible characters, with accents composed."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def category_key(text: str) -> str:
    """One spelling for `Yes`, ` yes` and `YES.`, or for `1` and `1.0`; empty if missing."""
    text = tidy(unicodedata.normalize("NFKC", text))
    if text.casefold() in MISSING:
        return ""
    text = text.removesuffix(".") or text
    if _WHOLE_NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text.casefold() if len(text) > 1 else text  # as codes, "a" and "A" differ


def name_key(name: object) -> str:
    """One spelling for `PassengerId`, `Passenger ID` and `passenger_id`."""
    return re.sub(r"[\s_-]", "", tidy(unicodedata.normalize("NFKC", str(name))).casefold())


def match_column(name: str, columns: Iterable[str]) -> str | None:
    """The column called `name`, or else the only one that is so up to case and spacing."""
    columns = list(columns)
    if name in columns:
        return name
    key = name_key(name)
    matches = [column for column in columns if name_key(column) == key]
    return matches[0] if len(matches) == 1 else None


def find_column(name: str, columns: Iterable[str], flag: str) -> str:
    """As `match_column`, but a name that matches nothing is an error that blames `flag`."""
    columns = list(columns)
    if (column := match_column(name, columns)) is None:
        raise DataError(
            f"{flag} {name!r} is not a column.{suggestion(str(name), columns)} The columns are "
            f"{listing(columns, 60)}."
        )
    return column
