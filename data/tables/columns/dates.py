"""Parses text as dates. Order, century and zone are settled for the column, not cell by cell."""

import re
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa

from .strings import distinct_cells, first_cells, matches, regex_groups, replace_patterns, to_floats

TIME = r"(?:[t ,]+[0-9]{1,2}(?::[0-9]{2}| ?[ap]m).*)?"
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
YEAR = "[12][0-9]{3}"
DAY = r"[0-9]{1,4}(?:[-/.][0-9]{1,2}[-/.]|[-/]?[a-z]{3}[-/]?)[0-9]{1,4}"
# The day or the month may come first, as in 01/02/2024.
EITHER_ORDER = (
    r"(?P<first>[0-9]{1,2})[-/.](?P<second>[0-9]{1,2})[-/.](?P<third>[0-9]{4}|[0-9]{2})" + TIME
)
COMPACT_MONTH = "(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])"
COMPACT = COMPACT_MONTH + "(?:0[1-9]|[12][0-9]|3[01])"
COMPACT_STAMP = COMPACT + r"(?:[t ]?[0-2][0-9](?::?[0-5][0-9]){0,2}(?:\.[0-9]+)?)?"
# A date needs a year and a month. pandas would also take "5" or "March", and make up the rest.
ONE_ORDER = (
    rf"[0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}}{TIME}|{YEAR}[-/][0-9]{{1,2}}|[0-9]{{1,2}}[-/]{YEAR}"
    rf"|{YEAR}-?q[1-4]|{COMPACT_STAMP}|(?:[a-z]+,? )?[-0-9a-z ./]{{0,8}}?{MONTH}[-0-9a-z ,./:]*"
)
NAMED_WITH_YEAR = rf".*{YEAR}.*|[^:]*[0-9][^0-9:]+[0-9]{{2}}(?:[^0-9:].*)?|[^a-z]*"
ZONED = (
    r"(?P<clock>.*?(?::[0-9]{2}|t[0-9]{4,6})(?:[.,][0-9]+)?(?: ?[ap]\.?m\.?)?) ?"
    r"(?:(?:utc|gmt)?(?P<sign>[+-])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-9]{2})?(?: [a-z]{3,4})?"
    rf"|(?P<name>z|[a-z]{{3,4}}))?(?P<year> {YEAR})?"
)
ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ t][0-9]{2}:[0-9:.+z-]+)?"
DAYS_OR_SECONDS = r"(?:[0-9]{5}|[0-9]{9,13})(?:[.,][0-9]+)?|[0-9]{8}t[0-9]{2}"
# Hours from UTC. The name of any other zone is ignored.
ZONES = {"z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "bst": 1, "jst": 9}
ZONES |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}
# Rewrites of the spellings that pandas does not parse, or parses wrongly.
RESPELLINGS = (
    (r"^([0-9]{8,14})\.0$", r"\1"),
    (rf"^({COMPACT})([0-2][0-9])$", r"\1t\2"),
    (rf"^({MONTH})(?:-| ?')([0-9]{{2}})$", r"1 \1 \2"),  # in Jan-23, 23 is the year
    (r"^([0-9]{1,4})[.年년] ?([0-9]{1,2})[.月월] ?([0-9]{1,4})[.日일]?( |$)", r"\1.\2.\3\4"),
    (rf"^({DAY})[ _t]([0-2][0-9])[-.]([0-5][0-9])[-.]([0-5][0-9])", r"\1 \2:\3:\4"),
    (rf"^({DAY})[ _:t]([0-2][0-9])[-.:h]([0-5][0-9])", r"\1 \2:\3"),
    (rf"^({DAY})[ t]([0-2][0-9])$", r"\1 \2:00"),
    (rf"^(?:(q[1-4])[- ]({YEAR})|({YEAR}) (q[1-4]))$", r"\2\1\3\4"),
    (r" ?\[?[a-z]+/[a-z_/]+\]?$", ""),  # Europe/Oslo
)
RESPELLINGS_SINCE_FORMAT_2 = (
    (r"^((?:19|20)[0-9]{2})(0[1-9]|1[0-2])(?:\.0)?$", r"\1-\2"),
    (rf"^({YEAR}):([0-9]{{2}}):([0-9]{{2}})\b", r"\1-\2-\3"),
    (r" ?\([^0-9]*\)$", ""),  # a remark, such as the zone's or the weekday's name
)
VERSION = r"(?:[0-9]|1[0-2])\.(?:[0-9]|[1-9][0-9])\.[1-9]?[0-9]"
TIME_NAME = re.compile(r"(?i)time|date|stamp|epoch|_at$|^ts$")
DATE_NAME = re.compile(
    r"(?i:(^|[^a-z])(date(time)?|datum|dob|birthday|created|joined)($|[^a-z]))|[a-z]Date$"
)
_ISO_WITHOUT_ZONE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[ T][0-9:.]+)?")
SERIAL_DAYS = (10_000, 60_000)  # as spreadsheets count them: 1927 to 2064
SERIAL_OF_1970 = 25_569
UNIX_SECONDS = (6e8, 2.2e9)  # 1989 to 2039
FEWEST_MONTHS = 3  # distinct numbers like 202401 that make a column dates
FEWEST_SWAPPED = 5  # dates of each form that show a spreadsheet's swap of day and month
LATEST_MIDDLE = 2045  # a column's two-digit years are centred on this year or earlier


def numbers_are_dates(name: str, values: np.ndarray) -> bool:
    """Whether `values` `[rows]` are dates such as 20240131 or 202401.

    Unix times and a spreadsheet's serial days count only if the column's `name` says so.
    """
    values = values[~np.isnan(values)]
    if values.size and DATE_NAME.search(name) and not np.isnan(_from_serial(values)).any():
        return True
    if not values.size or (least := values.min()) < 190001:
        return False
    if least < 19000101:
        months = np.unique(values)
        valid = months[-1] <= 209912 and np.isin(months % 100, range(1, 13)).all()
        return bool(valid and len(months) >= FEWEST_MONTHS and "week" not in name.lower())
    if TIME_NAME.search(name) and not np.isnan(_from_unix(values)).any():
        return True
    return bool(
        values.max() < 1e14 and not np.isnat(DateCells(pd.Series(values)).clock(None)).any()
    )


def iso_timestamps(column: pd.Series) -> np.ndarray | None:
    """`datetime64[us]` `[rows]` of a column like 2024-01-31 08:24 with no zone; otherwise None.

    This is a fast path: `DateCells` gives the same result, with far more time and memory.
    """
    if column.dtype.kind == "M" and not isinstance(column.dtype, pd.DatetimeTZDtype):
        return column.to_numpy("datetime64[us]", na_value=np.datetime64("NaT", "us"))
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    text = pa.array(column.mask(column == "").array)
    if not all(map(_ISO_WITHOUT_ZONE.fullmatch, filter(None, first_cells(text)))):
        return None  # the first cells spare a cast that would fail, which is slow
    try:
        return np.asarray(text.cast(pa.timestamp("us")))
    except pa.ArrowInvalid:
        return None


def _from_unix(values: np.ndarray) -> np.ndarray:
    """Microseconds since 1970, from Unix seconds or milliseconds; NaN for other numbers."""
    seconds = np.where(values > UNIX_SECONDS[1], values / 1000, values)
    inside = (seconds >= UNIX_SECONDS[0]) & (seconds <= UNIX_SECONDS[1])
    return np.where(inside, 1e6 * seconds, np.nan)


def _from_serial(values: np.ndarray) -> np.ndarray:
    """Microseconds since 1970, in whole seconds, from a spreadsheet's days; NaN for others."""
    inside = (values >= SERIAL_DAYS[0]) & (values <= SERIAL_DAYS[1])
    return np.where(inside, 1e6 * np.rint((values - SERIAL_OF_1970) * 86_400), np.nan)


class DateCells:
    """A column's distinct values, and which of them have the shape of a date.

    Attributes:
        codes: `[rows]`, each row's position among the distinct values. Other arrays are `[values]`.
        written, text: The values respelt for pandas, with and without their time zone.
        offsets: Minutes from UTC; NaN for a value that names no zone.
        shaped: Which values have the shape of a date.
        either: Which values have the shape 01/02/2024, where day or month may come first.
        day_first, month_first: Which of those have a number above 12 that shows the order.
    """

    def __init__(self, column: pd.Series, format_1: bool = False) -> None:
        self.codes, text, self.missing = distinct_cells(column)
        if not (self.missing | matches(text, ISO)).all():
            newer = () if format_1 else RESPELLINGS_SINCE_FORMAT_2
            text = replace_patterns(text, newer + RESPELLINGS)
        self.written = text
        zone = regex_groups(text, ZONED)
        hours, minutes = to_floats(zone["hours"]), to_floats(zone["minutes"])
        stated = np.where(zone["sign"] == "-", -1, 1) * (60 * hours + np.nan_to_num(minutes))
        named = 60 * zone["name"].map(ZONES).astype(float)
        self.offsets = np.where(np.isnan(stated), named, stated)
        self.text = text = text.mask(zone["clock"] != "", zone["clock"] + zone["year"])

        fields = regex_groups(text, EITHER_ORDER)
        self.either = (fields["first"] != "").to_numpy()
        self._fields = [to_floats(fields[name], self.either) for name in fields.columns]
        first, second, _ = self._fields
        self.day_first = (first > 12) & (second <= 12)
        self.month_first = (second > 12) & (first <= 12)
        self.shaped = self.either | (matches(text, ONE_ORDER) & matches(text, NAMED_WITH_YEAR))

    def are_versions(self) -> bool:
        """Whether all values could be version numbers like 3.4.15, with no sign of a date."""
        return bool(matches(self.written, VERSION)[~self.missing].all())

    def half_converted(self, stamps: np.ndarray) -> np.ndarray:
        """Which of `stamps` a spreadsheet seems to have made with day and month swapped.

        A spreadsheet converts the dates that fit its order, and leaves those past the 12th as text.
        """
        converted = matches(self.written, ISO) & ~np.isnat(stamps)
        days = stamps[converted].astype("datetime64[D]")
        early = (days - days.astype("datetime64[M]")).astype(int) < 12
        left = (self.day_first | self.month_first)[self.either]
        enough = min(len(np.unique(days)), len(left)) >= FEWEST_SWAPPED
        return converted & bool(enough and early.all() and left.all())

    def year_first(self) -> bool:
        """Whether the dates are like 23/01/31: a few years first, and days up to 28-31 last."""
        first, second, third = (field[self.either] for field in self._fields)
        if not first.size or first.min() <= 12 or first.max() >= 28 or second.max() > 12:
            return False
        return bool(third.min() >= 1 and 28 <= third.max() <= 31 and np.ptp(third) > np.ptp(first))

    def clock(self, order: str | None) -> np.ndarray:
        """Each value in its own local time: `datetime64[us]` `[values]`, NaT if it is no date."""
        stamps = np.full(len(self.text), np.datetime64("NaT", "us"))
        for chosen, leading in (self.either, order), (self.shaped & ~self.either, None):
            if chosen.any():
                stamps[chosen] = _to_datetime(self.text[chosen].str.upper(), leading)
        return stamps

    def clock_or_serial(self, order: str | None) -> np.ndarray:
        """`clock`, but a plain number is read as Unix time or as a spreadsheet's serial day."""
        stamps = self.clock(order)
        numbers = matches(self.written, DAYS_OR_SECONDS)
        if np.isnat(stamps[numbers]).any():
            counts = to_floats(self.written.str.replace("t", "").str.replace(",", "."), numbers)
            since = np.fmax(_from_unix(counts), _from_serial(counts))
            known = ~np.isnan(since)
            stamps[known] = np.rint(since[known]).astype("int64").astype("datetime64[us]")
        return stamps

    def in_century(self, stamps: np.ndarray, first_year: int | None) -> np.ndarray:
        """`stamps` with two-digit years moved into the hundred years from `first_year`.

        Without `first_year`, the century is centred on the four-digit years, if there are any, or
        else is the one in which the dates span the least time.
        """
        known = ~np.isnat(stamps)
        short = known & ~matches(self.written, "[^:]*[0-9]{4}.*|.* [0-9]{4}")
        if not short.any():
            return stamps
        years = stamps.astype("datetime64[Y]").astype(int) + 1970
        if first_year is None:
            first_year = _first_year(years[known & ~short], years[short])
        moves = np.where(short, first_year + (years - first_year) % 100 - years, 0)
        for move in np.unique(moves[moves != 0]).tolist():
            moved = pd.DatetimeIndex(stamps[moves == move]) + pd.DateOffset(years=move)
            stamps[moves == move] = moved.to_numpy("datetime64[us]")
        return stamps


def _first_year(full: np.ndarray, short: np.ndarray) -> int:
    """The start of the century for the two-digit years `short`, beside the four-digit `full`."""
    if full.size:
        return (int(full.min()) + int(full.max())) // 2 - 49
    endings = np.unique(short % 100)
    gaps = np.diff(endings, prepend=endings[-1] - 100)
    start, span = int(endings[gaps.argmax()]), 100 - int(gaps.max())
    return start + 100 * ((LATEST_MIDDLE - start - span // 2) // 100)


def _to_datetime(text: pd.Series, order: str | None) -> np.ndarray:
    leading = {"dayfirst": order == "day-first", "yearfirst": order == "year-first"}

    def parse(cells: pd.Series, layout: str) -> np.ndarray:
        stamps = pd.to_datetime(cells, format=layout, errors="coerce", utc=True, **leading)  # type: ignore[call-overload]
        return stamps.dt.tz_localize(None).to_numpy("datetime64[us]", copy=True)

    with warnings.catch_warnings(action="ignore"):  # values that fail are reported as unreadable
        # The first value's layout is tried on all, which is many times faster than "mixed".
        layout = pd.tseries.api.guess_datetime_format(text.iloc[0], leading["dayfirst"]) or ""
        starts = {"day-first": "%d", "month-first": "%m", None: ""}.get(order, "?")
        if not (layout.startswith(starts) and "%Y" in layout and not re.match("%Y.?%d", layout)):
            return parse(text, "mixed")
        stamps = parse(text, layout)
        if (failed := np.isnat(stamps)).any():
            stamps[failed] = parse(text[failed], "mixed")
    return stamps


def as_days(stamps: np.ndarray, minutes: np.ndarray) -> np.ndarray:
    """Days since 1970 in UTC, NaN for NaT. `minutes` are the offsets from UTC, NaN for none."""
    moved = stamps - np.nan_to_num(minutes).astype("timedelta64[m]")
    return (moved - np.datetime64(0, "s")) / np.timedelta64(1, "D")
