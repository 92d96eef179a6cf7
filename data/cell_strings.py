"""Operations on a whole column of strings, run by Arrow."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trainalgo.data.spelling import tidy


def distinct_text(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each row's position, `[rows]`, in the column's distinct values, given as strings."""
    codes, values = pd.factorize(column.astype("str").fillna(""))
    return codes, pd.Series(values, dtype="str")


def matches(text: pd.Series, pattern: str) -> np.ndarray:
    """Which of the strings `text` match `pattern` whole: bool `[rows]`."""
    # Series.str.fullmatch parses the pattern in Python on each call, which slows wide tables.
    return np.asarray(pc.match_substring_regex(pa.array(text), f"^(?:{pattern})$"), bool)


def parts(text: pd.Series, pattern: str) -> pd.DataFrame:
    """A column for each named group of `pattern`; all empty where it does not match whole."""
    found = pc.extract_regex(pa.array(text), f"^(?:{pattern})$")
    names = [field.name for field in found.type]
    groups = {name: pd.array(pc.struct_field(found, name).fill_null(""), "str") for name in names}
    return pd.DataFrame(groups, text.index)


def lowered(text: pd.Series) -> pd.Series:
    """In lower case, without stray spaces or typographic variants."""
    text = text.str.strip()
    odd = ~matches(text, "[ -~€£₹°]*")
    if odd.any():  # these steps run in Python, so plain text skips them
        text = text.mask(odd, text[odd].str.normalize("NFKC").map(tidy))
    return text.str.lower()


def floats(text: pd.Series, numbers: np.ndarray) -> np.ndarray:
    """NaN except where `numbers` `[rows]`. Arrow rounds correctly, unlike `pandas.to_numeric`."""
    typed = text.where(numbers, "nan").astype("float64[pyarrow]")
    return typed.to_numpy(np.float64, na_value=np.nan, copy=True)
