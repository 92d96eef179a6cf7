"""Parses text as quantities: a number, perhaps with a unit or a currency, or a duration."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...spelling import NO_NUMBER, tidy
from .strings import (
    distinct_cells,
    distinct_strings,
    first_cells,
    matches,
    regex_groups,
    replace_patterns,
    to_floats,
)

PLAIN = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"
# G stands for the thousands mark and D for the decimal mark. Pairs are Indian style, 12,34,567.
GROUPED = r"[+-]?[1-9][0-9]{0,2}(?:[G ][0-9]{2,3})*[G ][0-9]{3}(?:D[0-9]*)?"
WITH_MARK = {
    "point": PLAIN + "|" + GROUPED.replace("G", ",").replace("D", r"\."),
    "comma": PLAIN.replace(r"\.", ",") + "|" + GROUPED.replace("G", ".").replace("D", ","),
}
EITHER_MARK = r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}"  # 1,234 may have decimals or thousands
DASHES = "[\N{MINUS SIGN}\N{EN DASH}]"
# Rewrites that drop currency and percent signs, and respell (5), 5- and the Swiss 1'000.
REWRITES = (
    (r"^([(+-]?)[$€£¥] ?", r"\1"),
    (r" ?[%$€£]$", ""),
    (r"^\(([0-9.,' ]+)\)$", r"-\1"),
    (r"^([0-9.,' ]+)-$", r"-\1"),
    ("([0-9])['\N{RIGHT SINGLE QUOTATION MARK}]([0-9])", r"\1 \2"),
)

# Only a currency may stand before a number. Other letters there make it a code, such as C85.
CURRENCY = (
    r"[a-z]{0,3}\p{Sc}|(?:rs|rp|kr|rm)\.?"
    "|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|nzd|brl|mxn|rub|sek|nok|dkk|pln|czk|zar|aed|sgd|hkd"
)
UNIT = r'[\pL\p{Sc}°%‰/"][\pL\p{Sc}°%./]*(?:[23]|100 ?km)?(?: [\pL./]+)?'
FIGURE = (
    "[(+-]?[.,]?[0-9](?:[0-9.,'\N{RIGHT SINGLE QUOTATION MARK} ]*[0-9])?"
    r"\.?(?:e[+-]?[0-9]+)?[)-]?"
)
QUANTITY = (
    rf"(?P<sign>[(+-]?)(?P<before>{CURRENCY})? ?(?P<figure>{FIGURE}) ?(?P<after>{UNIT})?"
    r"(?P<end>\)?)"
)
SYNONYMS = {"usd": "$", "us$": "$", "eur": "€", "euro": "€", "gbp": "£", "inr": "₹", "rs": "₹"}
SYNONYMS |= {"dollar": "$", "kilometre": "km", "kilometer": "km", "mile": "mi", "kilogram": "kg"}
# In accounts a dash stands for no money, or for no cents.
DASH_FOR_ZERO = (
    (rf"^({CURRENCY}) *-+$|^-+ *({CURRENCY})$", r"\1\2 0"),
    (r"([0-9][.,])-+( ?[^0-9]*)$", r"\100\2"),
)
OPPOSITES = (("n", "s"), ("e", "w"), ("cr", "dr"))  # suffixes that give a number its sign
POINT_CURRENCIES = {"$", "£", "¥", "₹"}
MULTIPLES = {"k": 1e3, "thousand": 1e3, "lakh": 1e5, "m": 1e6, "mn": 1e6, "million": 1e6}
MULTIPLES |= {"cr": 1e7, "crore": 1e7, "b": 1e9, "bn": 1e9, "billion": 1e9}

CLOCK = (
    r"(?P<first>[0-9]{1,4}):(?P<second>[0-5][0-9])(?::(?P<third>[0-5][0-9]))?"
    r"(?:[.,](?P<fraction>[0-9]+))?(?: ?(?P<half>[ap])\.?m\.?)?"
)
SPAN = r"[0-9.]+ ?(?:d|days?|h|hrs?|hours?|m|min|minutes?|s|sec|seconds?)"
LONG_DURATION = rf"-?[0-9]+ days?,? \+?[0-9:.]+|pt?[0-9][0-9.dthms]*[dhms]|{SPAN}(?:,? ?{SPAN})+"
HOURS, MINUTES = "h:mm", "m:ss"  # the two units of durations: the ways to read 08:24

_PLAIN = re.compile(PLAIN, re.IGNORECASE)
_NO_THOUSANDS = re.compile(rf"(?!{EITHER_MARK}$).*\.")
_SIMPLE = re.compile(r"[+-]?([^-+.,()0-9]*)[0-9]+(?:[.,][0-9]+)?([^-+.,()0-9]*)")
_NO_THOUSANDS_BY_COMMA = re.compile(r".*(?:,(?![0-9]{3}(?![0-9]))|(?<![0-9])0,)")
_GAPS = pa.array(["", "?", "NA", "N/A", "null", "NULL"], pa.large_string())
_NULL = pa.scalar(None, pa.large_string())
_MAY_BE_NUMBER = re.compile(r"(?i)\d|inf|[^ -~]")
_MOST_WORDS = 1000


def plain_numbers(column: pd.Series) -> tuple[np.ndarray, str | None] | None:
    """The values `[rows]` and decimal mark of a column as programs write it; otherwise None.

    The mark is "either" if every point could mark thousands. This is a fast path: `NumberCells`
    gives the same result at many times the cost.
    """
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan), None
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    text = pa.array(column.array)
    first = first_cells(text)
    if not any(map(_PLAIN.fullmatch, first)):  # a cast that fails is slow
        return None
    values = None if "" in first else _cast(text)
    if values is None and (values := _cast(_gaps_as_null(text))) is None:
        return None
    return values, _point_mark(text, first)


def _gaps_as_null(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(text, _GAPS), _NULL, text)


def _point_mark(text: pa.Array, first: list[str]) -> str | None:
    """Returns "point", "either" if every point could mark thousands, or None with no point."""
    if any(map(_NO_THOUSANDS.match, first)):
        return "point"
    if not (dotted := pc.sum(pc.match_substring(text, ".")).as_py()):
        return None
    either = pc.sum(pc.match_substring_regex(text, f"^{EITHER_MARK}$")).as_py()
    return "either" if either == dotted else "point"


class UniformNumbers(NamedTuple):
    values: np.ndarray  # float64 [rows], without the unit's factor
    mark: str | None
    before: str  # the text on each side of every number
    after: str


def uniform_numbers(column: pd.Series) -> UniformNumbers | None:
    """The fast path for a column like 1,5 or 13.4% whose cells are all written one way, or None."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    first = first_cells(text := pa.array(column.array))
    if not (shape := next(filter(None, map(_SIMPLE.fullmatch, first)), None)):
        return None
    before, after = shape.groups()
    comma = any(map(_NO_THOUSANDS_BY_COMMA.match, first))
    if not (comma or before or after) or unit_beside(before, after, None) is None:
        return None
    if "" in first or not _all_match(text, before, after, comma):
        text = _gaps_as_null(text)
        if not _all_match(text, before, after, comma):
            return None
    for written, plain in (before, ""), (after, ""), ("," * comma, "."):
        text = pc.replace_substring(text, written, plain) if written else text
    if (values := _cast(text)) is None:
        return None
    mark = "comma" if comma else _point_mark(text, first_cells(text))
    return None if mark == "either" else UniformNumbers(values, mark, before, after)


def _all_match(text: pa.Array, before: str, after: str, comma: bool) -> bool:
    pattern = rf"^[+-]?\Q{before}\E[0-9]+(?:[{',' if comma else '.'}][0-9]+)?\Q{after}\E$"
    return bool(pc.all(pc.match_substring_regex(text, pattern)).as_py())


@lru_cache(256)
def unit_beside(before: str, after: str, trained: str | None) -> tuple[str, float] | None:
    """The unit and factor of a number between `before` and `after`; None if it is unreadable."""
    if "\\" in before + after:
        return None
    figures = NumberCells(pd.Series([f"{before}1{after}"], dtype="str"), trained)
    unit = "" if figures.units is None else figures.units[0]
    return (unit, float(figures.values("point")[0])) if figures.numbers[0] else None


def _cast(text: pa.Array) -> np.ndarray | None:
    try:
        return np.asarray(text.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def filled_if_only_words(column: pd.Series) -> np.ndarray | None:
    """The fast path for a column with no digits: which rows, `[rows]`, are filled; else None."""
    codes, text = distinct_strings(column)
    if len(text) > _MOST_WORDS or any(map(_MAY_BE_NUMBER.search, text)):
        return None
    return np.array([tidy(cell).lower() not in NO_NUMBER for cell in text], bool)[codes]


class NumberCells:
    """A column's distinct values, and which of them are numbers under each decimal mark.

    Args:
        unit: The column's unit in training, empty if it had none; None if this is training.
        format_1: Parses as a run of release 0.1 did, which drops `$€£¥%` and no other unit.

    Attributes:
        codes: `[rows]`, each row's position among the distinct values. Other arrays are `[values]`.
        units: The unit that each value is written in, or empty; None if no value has a unit.
        fits: For "point" and for "comma", which values are numbers with that decimal mark.
        numbers, ambiguous: Which values fit either mark, and which mean something else with each.
    """

    def __init__(self, column: pd.Series, unit: str | None = None, format_1: bool = False):
        self.codes, text, self.missing = distinct_cells(column)
        self.units: np.ndarray | None = None
        self._factors = np.ones(len(text))
        if not (self.missing | (plain := matches(text, PLAIN))).all():
            text = text.str.replace(DASHES, "-", regex=True)
            if not format_1:
                timed = matches(text, f"{CLOCK}|{LONG_DURATION}")
                if unit in (HOURS, MINUTES) or self._are_most(timed):
                    text = self._in_seconds(text, unit)
                else:
                    text = self._without_units(replace_patterns(text, DASH_FOR_ZERO), plain, unit)
            text = replace_patterns(text, REWRITES)
        elif unit == HOURS:
            text = self._in_seconds(text, unit)
        self.text = text
        self.fits = {mark: matches(text, pattern) for mark, pattern in WITH_MARK.items()}
        self.ambiguous = matches(text, EITHER_MARK)
        self.numbers = self.fits["point"] | self.fits["comma"]

    def _are_most(self, chosen: np.ndarray) -> bool:
        return bool(2 * chosen.sum() > (~self.missing).sum())

    def _in_seconds(self, text: pd.Series, unit: str | None) -> pd.Series:
        """Rewrites times of day and durations as numbers, and sets their units and factors."""
        clock = regex_groups(text, CLOCK)
        first, second, third = (to_floats(clock[part]) for part in ("first", "second", "third"))
        short, fraction = ~np.isnan(first) & np.isnan(third), (clock["fraction"] != "").to_numpy()
        if unit not in (HOURS, MINUTES):
            # 08:24 is hours, except among race times (59:30, 1:02:10) or lap times (1:23.456).
            most = first[short].max(initial=0)
            raced = 24 < most < 60 or (most >= 24 and not np.isnan(third).all())
            unit = MINUTES if raced or fraction[short].any() else HOURS
        first = np.where(clock["half"] == "", first, first % 12 + 12 * (clock["half"] == "p"))
        minutes = 60 * first + second
        seconds = np.where(short, minutes * (60 if unit == HOURS else 1), 60 * minutes + third)
        seconds += np.nan_to_num(to_floats("0." + clock["fraction"], fraction))
        if (worded := matches(text, f"{LONG_DURATION}|{SPAN}")).any():
            spans = text[worded].str.replace(",", "").str.replace(r"d\b", "days", regex=True)
            spans = spans.mask(spans.str.startswith("p"), text[worded].str.upper())
            seconds[worded] = pd.to_timedelta(spans, errors="coerce").dt.total_seconds()
        known = ~np.isnan(seconds)
        self.units = np.where(known, unit, "").astype(object)
        if unit == HOURS:  # 13.30 and 1330 are made unreadable, since their unit is unknown
            text = text.mask(~known & ~self.missing & ~matches(text, "0|[+-].*"), "no time")
        # Durations are written as whole microseconds, so that they show no decimal mark.
        self._factors[known] = 1e-6
        return text.mask(known, np.rint(1e6 * np.nan_to_num(seconds)).astype(int).astype(str))

    def _without_units(self, text: pd.Series, plain: np.ndarray, trained: str | None) -> pd.Series:
        """Drops currencies, percent signs, and the unit that most values or training have."""
        found = regex_groups(text.mask(plain, ""), QUANTITY)
        before, after = (_unit_names(found[side]) for side in ("before", "after"))
        suffixes = set(after.tolist()) - {""}
        if not suffixes and (before == "").all():
            return text
        if pair := _opposites(suffixes, found["figure"], trained):
            self._factors = np.where(np.isin(after, [pair[1], "°" + pair[1]]), -1.0, 1.0)
            after[after != ""] = "/".join(pair)
        # On its own, "m" is a unit. Beside a currency or "k" it is a million.
        multiples = set(MULTIPLES) - ({"cr"} if pair or set(before) - {"", "₹"} else set())
        if trained is not None:
            may_multiply = trained not in suffixes
        else:
            k_among_plain = "k" in suffixes and matches(text, FIGURE).any()  # 950 and 1.2k
            may_multiply = (before != "").any() or len(suffixes) > 1 or bool(k_among_plain)
        if suffixes <= multiples and may_multiply:
            self._factors = np.array([MULTIPLES.get(ending, 1.0) for ending in after.tolist()])
            after[:] = ""
        self.units = units = before + after
        codes, names = pd.factorize(units)
        counts = np.bincount(codes)
        signs = matches(pd.Series(names, dtype="str"), f"|%|{CURRENCY}")
        taken = signs | (names == trained) | (2 * counts > (~self.missing).sum())
        bare = found["sign"] + found["figure"] + found["end"]
        return text.mask(taken[codes] & (found["figure"] != "").to_numpy(), bare)

    def mostly_numbers(self) -> bool:
        return 2 * self.numbers.sum() >= (~self.missing).sum()

    def mark_beside_thousands(self) -> str | None:
        """The decimal mark, if the other mark in numbers like 25.000 is evidently for thousands."""
        either = self.text[self.ambiguous]
        dotted = either.str.contains(".", regex=False)
        if dotted.any() != dotted.all():
            return None
        # 950 beside 25.000 shows thousands: with three decimals it would be written 950.000.
        evident = len(either) >= 10 and matches(self.text, "-?[1-9][0-9]{0,2}").sum() >= 3
        if not evident and self.units is not None:
            # Money seldom has three decimals. Small prices, as of fuel, and dollar shares may.
            units = set(self.units[self.ambiguous])
            evident = (
                matches(pd.Series(list(units), dtype="str"), CURRENCY).all()
                and not (dotted.any() and units <= POINT_CURRENCIES)
                and matches(self.text, "[+-]?(?:[0-9]{2}.*|.*000)").any()
            )
        return None if not evident else "comma" if dotted.any() else "point"

    def is_point_currency(self) -> bool:
        """Whether the ambiguous values are like $45,000, in a currency with a decimal point."""
        if self.units is None or self.text[self.ambiguous].str.contains(".", regex=False).any():
            return False
        return set(self.units[self.ambiguous]) <= POINT_CURRENCIES

    def evident_mark(self) -> str | None:
        """The decimal mark under which more values are numbers, if there is one."""
        lead = int(self.fits["point"].sum()) - int(self.fits["comma"].sum())
        return None if not lead or not self.mostly_numbers() else "point" if lead > 0 else "comma"

    def values(self, mark: str) -> np.ndarray:
        comma = self.fits["comma"] if mark == "comma" else self.fits["comma"] & ~self.fits["point"]
        text = self.text
        if comma.any():
            text = text.mask(comma, text.str.replace(".", "").str.replace(",", "."))
        values = to_floats(text.str.replace(",", "").str.replace(" ", ""), self.numbers)
        if self.units is None:
            return values
        return _with_percent(values * self._factors, self.units == "%")


def _opposites(
    endings: set[str], figures: pd.Series, trained: str | None
) -> tuple[str, str] | None:
    """The pair of `OPPOSITES` that all `endings` belong to; None for codes like apartment 4N."""
    letters = {ending.lstrip("°") for ending in endings} - {""}
    for pair in OPPOSITES:
        if letters and letters <= set(pair):
            known = (trained or "").endswith("/".join(pair)) or "°" in "".join(endings)
            both = len(letters) == 2 and ("cr" in pair or figures.str.contains("[.,]").any())
            return pair if known or both else None
    return None


def _unit_names(written: pd.Series) -> np.ndarray:
    """One name for `month` and `months`, or `USD` and `$`: object `[rows]`."""
    codes, units = pd.factorize(written.str.replace("[. ]", "", regex=True))
    singular = (unit.removesuffix("s") if len(unit) > 2 else unit for unit in units)
    return np.array([SYNONYMS.get(unit, unit) for unit in singular], object)[codes]


def _with_percent(values: np.ndarray, has_sign: np.ndarray) -> np.ndarray:
    """Divides percentages by 100, and values without a % sign too if they are of similar size."""
    sizes = np.abs(values)
    with_sign, without = sizes[has_sign & (sizes > 0)], sizes[~has_sign & (sizes > 0)]
    if with_sign.size and without.size and np.median(without) > np.median(with_sign) / 10:
        return values / 100
    return np.where(has_sign, values / 100, values)
