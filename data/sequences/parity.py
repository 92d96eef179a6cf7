"""The parity task: is the number of +1s in a vector of -1, 0 and +1 odd?"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError

LENGTH = 32
LEAST_LENGTH = 1
EXAMPLES = 64_000
HELD_OUT = 6_400
RAGGED = False
CLASSES = ("0", "1")
VOCABULARY = 3  # a token is its value plus one
SPECIAL_TOKENS = 0


def generate(rows: int, length: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """`features`, int32 `[rows, length]`, and `target`, int32 `[rows]`."""
    features = rng.integers(VOCABULARY, size=(rows, length), dtype=np.int32)
    return {"features": features, "target": ((features == 2).sum(1) % 2).astype(np.int32)}


def parse(line: str) -> list[float]:
    """The example on a line of a file: numbers, with commas or spaces between them."""
    return [float(cell) for cell in line.replace(",", " ").split()]


def encode(vectors: Sequence[Any], length: int) -> np.ndarray:
    """The tokens, int32 `[rows, length]`, of vectors of -1, 0 and +1."""
    features = np.empty((len(vectors), length), np.int32)
    for row, vector in enumerate(vectors):
        if np.shape(vector) != (length,) or not np.isin(vector, (-1, 0, 1)).all():
            raise DataError(f"Example {row} must be {length} values, each -1, 0 or 1.")
        features[row] = np.add(vector, 1)
    return features
