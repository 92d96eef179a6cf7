"""What was understood of a table, for the user to check before training."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from trainalgo.data.encoders import CategoricalColumn, DateColumn, NumericColumn
from trainalgo.data.errors import counted, listed, listing
from trainalgo.data.preprocessing import TablePreprocessing
from trainalgo.data.spelling import MISSING, real_spellings

MOST_DATES = 8


def description(fitted: TablePreprocessing, rows: int) -> dict[str, Any]:
    """The `data` entry of summary.json."""
    return {
        "rows": rows,
        "classes": None if fitted.classes is None else list(fitted.classes),
        "numeric": [column.name for column in fitted.columns if column.kind != "categorical"],
        "categorical": [column.name for column in fitted.columns if column.kind == "categorical"],
        "ignored": list(fitted.ignored),
    }


def describe_columns(fitted: TablePreprocessing, frame: pd.DataFrame) -> Iterator[str]:
    titles = {"numeric": "Numeric", "date": "Dates", "categorical": "Categorical"}
    for kind, title in titles.items():
        if names := [column.name for column in fitted.columns if column.kind == kind]:
            yield f"{title}: {listing(names, 30)}."
    for reason in dict.fromkeys(fitted.ignored.values()):
        names = [name for name, why in fitted.ignored.items() if why == reason]
        fix = "" if reason == "as asked" else "; --numeric or --categorical keeps a column"
        yield f"Ignored ({reason}{fix}): {listing(names, 30)}."

    numeric = [column for column in fitted.columns if isinstance(column, NumericColumn)]
    styles = {"comma": "a decimal comma", "day-first": "day first", "month-first": "month first"}
    styles["year-first"] = "year first"
    for style, wording in styles.items():
        if names := [column.name for column in numeric if column.style == style]:
            yield f"Read with {wording}: {listing(names)}."
    if units := [f"{name!r} in {unit!r}" for name, unit in fitted.units.items()]:
        hundredths = "; 5% is read as 0.05" * ("%" in fitted.units.values())
        yield f"Units: {listed(units)}{hundredths}."
    for dates in [column for column in numeric if isinstance(column, DateColumn)][:MOST_DATES]:
        first, last = (np.datetime64(int(day // 1), "D") for day in dates.span)
        cycles = f", and gives the {', '.join(dates.cycles)}" if dates.cycles else ""
        yield f"Column {dates.name!r} runs from {first} to {last} in training{cycles}."

    gaps: dict[str, None] = dict.fromkeys(column.name for column in numeric if column.flag_missing)
    spellings: set[str] = set()
    for column in fitted.columns:
        if isinstance(column, NumericColumn) and not column.flag_missing:
            continue
        real = real_spellings(column.categories if isinstance(column, CategoricalColumn) else ())
        cells = frame[column.name].drop_duplicates().astype("str").fillna("").str.strip()
        if (blank := cells.str.lower().isin(MISSING - real)).any():
            gaps[column.name] = None
            spellings.update(cells[blank])
    if gaps:
        written = f", written {listing(sorted(spellings))}," if spellings else ""
        yield f"Missing values{written} are kept and marked in {listing(gaps)}."


def describe_overlap(test: np.ndarray, unlabelled: np.ndarray) -> Iterator[str]:
    """They are not dropped: where rows repeat by nature, that would remove whole patterns."""
    waiting = Counter(row.tobytes() for row in test)
    if shared := sum(waiting.pop(row.tobytes(), 0) for row in unlabelled):
        yield (
            f"{shared:,} of the {counted(len(test), 'test row')} also occur in the unlabelled "
            "file. Pre-training sees their features, not their labels, and may score a little high."
        )
