"""The file that predictions go to."""

import csv
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainalgo.data.errors import DataError, listing
from trainalgo.data.spelling import IDENTIFIER_NAME

if TYPE_CHECKING:
    import pandas as pd

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
RESULT_NAME = re.compile(r"prediction(_\d+)?|embedding_\d+|probability_.*")
ROWS_PER_BLOCK = 4096


def check_output(out: Path, source: Any, columns: Collection[str] | None = None) -> None:
    """An earlier output may be replaced; a slip of the hand must not cost the user their labels.

    Once the new `columns` are known, a file is kept too if it has others beside identifiers.
    """
    if out.suffix.lower() not in (".csv", ".tsv"):
        raise DataError(f"--out {out} must end in .csv or .tsv.")
    if not out.is_file():
        return
    source = os.path.expanduser(source) if isinstance(source, str | os.PathLike) else ""
    if os.path.exists(source) and out.samefile(source):
        raise DataError(
            f"--out {out} is the data itself, which would be lost. Choose another name."
        )
    with out.open(encoding="utf-8-sig", errors="replace") as file:
        header = next(csv.reader([file.readline(1 << 17)], delimiter=_delimiter(out)), [])
    others = [name for name in header if not RESULT_NAME.fullmatch(name)]
    if columns is not None:
        ours = {*map(as_text, columns), "file"}
        others = [name for name in others if name not in ours and not IDENTIFIER_NAME.search(name)]
    if header and (others == header or (columns is not None and others)):
        raise DataError(
            f"--out {out} exists and holds no earlier output, but {listing(others, 3)}. Choose "
            "another name, or delete it."
        )


def _delimiter(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _figure(value: float) -> str:
    return f"{value:.0f}" if 1e7 <= abs(value) < 1e16 else f"{value:.7g}" if value == value else ""


def as_text(cell: str) -> str:
    """With a leading apostrophe if a spreadsheet would run it as a formula."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell.strip()) else cell


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields the path to write to, so that `path` appears whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error


def write_results(path: Path, results: "pd.DataFrame") -> None:
    """As UTF-8 CSV. Float32 columns are the model's, and get the digits that they have."""
    from trainalgo.data.table_frames import cell_text

    def cells(column: "pd.Series") -> list[str]:
        if column.dtype == "float32":
            return [_figure(value) for value in column.tolist()]
        return [as_text(cell_text(value)) for value in column.tolist()]

    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=_delimiter(path))
        writer.writerow(map(as_text, results.columns))
        for start in range(0, len(results), ROWS_PER_BLOCK):
            block = results.iloc[start : start + ROWS_PER_BLOCK]
            writer.writerows(zip(*(cells(column) for _, column in block.items()), strict=True))
