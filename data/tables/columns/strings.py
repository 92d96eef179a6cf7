"""Operations on a whole column of strings, run by Arrow."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ...spelling import NO_NUMBER, tidy

FIRST_CELLS = 16


def as_text(column: pd.Series) -> pd.Series:
    return column if isinstance(column.dtype, pd.StringDtype) else column.astype("str")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pa.Array]:
    text = pa.array(as_text(column).array)
    text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    encoded = (text.fill_null("") if text.null_count else text).dictionary_encode()
    return np.asarray(encoded.indices, np.intp), encoded.dictionary


def distinct_text(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Dictionary-encodes a column: each row's code `[rows]`, and the distinct values as text."""
    codes, values = _distinct(column)
    return codes, pd.Series(values, dtype="str")


def distinct_strings(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """`distinct_text`, with the values in a list for work in Python."""
    codes, values = _distinct(column)
    return codes, values.to_pylist()


def first_cells(text: pa.Array) -> list[str]:
    """The first few cells, which often show that a test of the whole column is needless."""
    return [cell or "" for cell in text[:FIRST_CELLS].to_pylist()]


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Which strings match the whole of `pattern`: bool `[rows]`."""
    # Series.str.fullmatch parses the pattern in Python on each call, which slows wide tables.
    found = pc.match_substring_regex(pa.array(text.array), f"^(?:{pattern})$")
    return np.asarray(found.fill_null(False) if found.null_count else found, bool)


def regex_groups(text: pd.Series, pattern: str) -> pd.DataFrame:
    """A column for each named group of `pattern`. Rows that do not match in full are empty."""
    found = pc.extract_regex(pa.array(text), f"^(?:{pattern})$")
    names = [field.name for field in found.type]
    groups = {name: pd.array(pc.struct_field(found, name).fill_null(""), "str") for name in names}
    return pd.DataFrame(groups, text.index)


def replace_patterns(text: pd.Series, replacements: Iterable[tuple[str, str]]) -> pd.Series:
    """Applies each `(pattern, replacement)` to `text` in turn."""
    cells = pa.array(text.array)
    for pattern, replacement in replacements:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return pd.Series(pd.array(cells, "str"), text.index)


def distinct_cells(column: pd.Series) -> tuple[np.ndarray, pd.Series, np.ndarray]:
    """`distinct_text` ready for parsing, and which of the values are missing: bool `[values]`.

    The text is in lower case, without stray spaces or typographic variants.
    """
    codes, text = distinct_text(column)
    text = text.str.strip()
    odd = ~matches(text, "[ -~€£₹°]*")
    if odd.any():  # normalising runs in Python, so plain text skips it
        text = text.mask(odd, text[odd].str.normalize("NFKC").map(tidy))
    text = text.str.lower()
    return codes, text, text.isin(NO_NUMBER).to_numpy(bool)


def to_floats(text: pd.Series, numbers: np.ndarray | None = None) -> np.ndarray:
    """Parses the cells where `numbers` `[rows]`, by default the filled ones. The rest are NaN."""
    # Arrow rounds correctly, unlike `pandas.to_numeric`.
    typed = text.where(text != "" if numbers is None else numbers, "nan").astype("float64[pyarrow]")
    return typed.to_numpy(np.float64, na_value=np.nan, copy=True)
