"""How large a table may be. Each limit is checked before the memory for it is taken."""

from ...errors import DataError

MAX_COLUMNS = 100_000
MAX_CELL_CHARACTERS = 1_000_000
MAX_CELLS = 1 << 30  # a delimited file of `reading.MAX_BYTES` holds no more


def check_shape(rows: int, columns: int, most_cells: int = MAX_CELLS) -> None:
    if columns > MAX_COLUMNS:
        raise DataError(
            f"it has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. Check that each row "
            "is one example, keep fewer columns, or pass arrays to Dataset."
        )
    if rows * columns > most_cells:
        raise DataError(
            f"it has at least {rows * columns:,} cells, and the limit for its format is "
            f"{most_cells:,}. Use fewer rows or columns."
        )


def long_cell(where: str) -> DataError:
    return DataError(
        f"{where} has a cell of more than {MAX_CELL_CHARACTERS:,} characters, which is the limit. "
        "Shorten it or remove its column."
    )
