"""Relational ARFF, in which the UEA archive keeps series of several channels."""

from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import DataError, counted
from ..files.reading import about, decode, read_bytes
from ..spelling import category_key
from ..tables.formats import arff
from .series_arrays import Series, describe, trimmed
from .ts_format import TsFile, parse_numbers


def read_relational(path: Path, encoding: str | None, notes: list[str]) -> TsFile:
    """Each row's inner table has a line for each channel. The last attribute is the label."""
    content = read_bytes(path)
    with about(path, notes) as found:
        source = arff.content_lines(decode(content, encoding, found))
        attributes = list(arff.read_header(source, relational=True))
        kinds = [attribute.kind for attribute in attributes]
        if kinds.count("relational") != 1:
            raise DataError("it has several relational attributes. Keep the one with the series.")
        at, series, labels = kinds.index("relational"), list[Series](), {}
        label = max(set(range(len(kinds))) - {at}, default=None)
        for number, line in source:
            cells = arff.split_cells(line)
            try:
                if len(cells) != len(attributes):
                    raise DataError(
                        f"has {counted(len(cells), 'cell')} for {len(attributes)} attributes. Put "
                        "the series in quotes; if the file is cut short, download it again."
                    )
                series.append(_series(cells[at], series[0].values.shape[1] if series else None))
            except DataError as error:
                raise DataError(f"line {number} {error}") from None
            labels[number] = (
                cells[label] if label is not None and category_key(cells[label]) else ""
            )
        if not series:
            raise DataError("there is no series after @data. Download or export it again.")
        found.append(describe(series))
    task = label is not None and ("regression" if kinds[label] == "numeric" else "classification")
    column = pd.Series(labels, dtype="str", name="label").rename_axis("line")
    return TsFile(series, column, task or None)


def _series(cell: str, expected: int | None) -> Series:
    channels = [parse_numbers(row.split(",")) for row in cell.splitlines() if row.strip()]
    if len(set(map(len, channels))) != 1 or expected not in (None, len(channels)):
        raise DataError(
            "has channels that differ in length, or in number from the first row's. Separate them "
            "with \\n, and write ? for a missing value."
        )
    return trimmed(Series(np.stack(channels, 1)))
