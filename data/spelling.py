"""When two pieces of text mean the same column, category or missing value, or an identifier."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from .errors import DataError, listing, suggestion

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n"})
# NO_NUMBER is missing among numbers, but can be a real category: classes may be "+" and "-".
NO_NUMBER = MISSING | {"-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "none", "missing", "unknown"}

TRUTH = dict.fromkeys(["true", "yes", "t", "T", "y", "Y", "1"], True)
TRUTH |= dict.fromkeys(["false", "no", "f", "F", "n", "N", "0"], False)

Target = str | tuple[str, ...]  # the name of the column to predict, or of several

ROW_NAMES = "row_name"  # the name given to a first column that the header leaves out
ROW_WEIGHTS = "row weights"  # why the column that --weight names is no feature
IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[^a-z])(id|idx|index|uid|uuid|guid|qid)\d*$|^id[^a-z])|[a-z]I[dD]$"
)

CODE_NAME = re.compile(
    r"(?i:(^|[^a-z])((zip|post|postal|area)?code|zip|fips|plz|icd\d*|version)$)|[a-z]Code$"
)
QUANTITY_NAME = re.compile(r"(?i)(^|[^a-z])(amount|price|cost|age|weight|distance)($|[^a-z])|time$")

_WHOLE_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]0{1,2}|\.0{4,}|\.\d+e[+-]\d\d)?", re.ASCII)
PADDED = re.compile(r"0\d+", re.ASCII)
_LONG_CODE = re.compile(r"\d[-\d]{7,}", re.ASCII)
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\0\x1a\u200b\ufeff]")


def tidy(text: str) -> str:
    """`text` without stray spaces and invisible characters, with accents composed."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", text)).split())


def category_key(text: str, real: Container[str] = ()) -> str:
    """One spelling for `Yes`, ` yes` and `YES.`, or for `1` and `1.0`; empty if missing.

    `real`, from `real_spellings`, are not missing, and keep their leading zeros.
    """
    text = tidy(unicodedata.normalize("NFKC", text))
    if (folded := text.casefold()) in MISSING:
        return folded if folded in real else ""
    text = text.removesuffix(".") or text
    if text in real and PADDED.fullmatch(text):
        return text
    if _WHOLE_NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text.casefold() if len(text) > 1 else text  # as codes, "a" and "A" differ


def real_spellings(names: Iterable[str]) -> frozenset[str]:
    """Those of the labels or categories `names` that would be read as missing, or as numbers."""
    names = [tidy(name).casefold() for name in names]
    return (NO_NUMBER - {""}).intersection(names).union(filter(PADDED.fullmatch, names))


def padded_twins(cells: Iterable[str]) -> frozenset[str]:
    """Those of `cells` that only their leading zeros tell from another, as 0101 from 101."""
    digits = {cell for cell in map(str.strip, cells) if cell.isdecimal()}
    numbers = Counter(cell.lstrip("0") for cell in digits)
    return frozenset(c for c in digits if PADDED.fullmatch(c) and numbers[c.lstrip("0")] > 1)


def key_positions(keys: Sequence[str]) -> dict[str, int]:
    """The position of each of `keys`, under its own spelling and under any that means the same."""
    position = {key: index for index, key in enumerate(keys)}
    # A spreadsheet saves 02116 as 2116.
    bare = {category_key(key): position[key] for key in keys if PADDED.fullmatch(key)}
    return bare | position | {word: position[key] for word, key in truth_aliases(keys).items()}


def code_digits(key: str) -> str:
    """A long code such as 02116-1234 as the number that a workbook holds; any other as it is."""
    return key.replace("-", "").lstrip("0") if _LONG_CODE.fullmatch(key) else key


def truth_aliases(keys: Iterable[str]) -> dict[str, str]:
    """If `keys` are a word for true and one for false, the key that each other such word means."""
    keys = [key for key in keys if key]
    if len(keys) != 2 or {TRUTH.get(key) for key in keys} != {True, False}:
        return {}
    # Two different letters may be codes: F is not N.
    return {
        word: key
        for word in TRUTH
        for key in keys
        if TRUTH[word] == TRUTH[key] and (len(word + key) > 2 or word.lower() == key.lower())
    }


def distinct_meanings(keys: list[str]) -> list[str]:
    """`keys`, commonest first, less the rarer spellings if they are all true, false or missing."""
    if len(keys) > len(TRUTH) + 1:
        return keys
    usual = {TRUTH.get(key): key for key in reversed(keys) if key}
    aliases = truth_aliases(usual.values())
    if not all(key in aliases for key in keys if key):
        return keys
    return [key for key in keys if aliases.get(key, key) == key]


def in_label_order(names: Mapping[str, str]) -> tuple[str, ...]:
    """The labels `names`, sorted by their keys; by value if all those are whole numbers."""
    numbered = all(re.fullmatch("-?[0-9]{1,18}", key) for key in names)
    return tuple(names[key] for key in sorted(sorted(names), key=int if numbered else str))


def target_columns(target: Target | None) -> tuple[str, ...]:
    return (target,) if isinstance(target, str) else target or ()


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
