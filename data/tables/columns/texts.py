"""A column of free text, as the embeddings of a frozen pretrained encoder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ...copies import digests_of
from ...encoder_inputs import TextEmbedder
from ...spelling import MISSING, tidy

if TYPE_CHECKING:
    import pandas as pd

# The length of a typical embedding once it is centred, where a standardised number's is 1.
TYPICAL_LENGTH = 4.0


def tidied(column: pd.Series) -> list[str]:
    """The texts with single spaces, and "" for those that spell a missing value."""
    cells = column.astype("str").fillna("")
    return ["" if text.lower() in MISSING else text for text in map(tidy, cells)]


@dataclass(frozen=True)
class TextColumn:
    """A text's embedding, less the training mean and scaled; then a flag for an empty cell."""

    name: str
    mean: tuple[float, ...]
    scale: float
    kind: str = "text"

    @classmethod
    def fit(cls, name: str, texts: Sequence[str], embedder: TextEmbedder) -> TextColumn:
        """Fits on the training cells, which are `tidied`."""
        embeddings = embedder([text for text in texts if text], cached=True).astype(float)
        mean = embeddings.mean(0)
        length = float(np.sqrt(np.square(embeddings - mean).sum(1).mean()))
        return cls(name, tuple(mean.tolist()), (length or 1.0) / TYPICAL_LENGTH)

    @property
    def width(self) -> int:
        return len(self.mean) + 1

    def read(
        self, texts: Sequence[str], embedder: TextEmbedder, cached: bool
    ) -> tuple[EmbeddedColumn, np.ndarray]:
        """The column with the embeddings of these `tidied` texts, and their values `[rows]`.

        A value is a digest in [0, 1), so that copies of a row can be told as for any column.
        """
        values = (digests_of(texts) >> np.uint64(11)) / 2.0**53
        known, first = np.unique(values, return_index=True)
        distinct, features = [texts[row] for row in first], np.zeros((len(known), self.width))
        features[:, -1] = empty = np.array([not text for text in distinct], bool)
        if not empty.all():
            embeddings = embedder([text for text in distinct if text], cached)
            features[~empty, :-1] = (embeddings - np.array(self.mean)) / self.scale
        return EmbeddedColumn(**vars(self), known=known, features=features.astype("f4")), values

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        raise NotImplementedError("Only the column that `read` returns has the embeddings.")


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddedColumn(TextColumn):
    """Holds one table's `features` `[texts, width]`, in the order of the `known` values."""

    known: np.ndarray = field(repr=False)
    features: np.ndarray = field(repr=False)

    def encode(self, values: np.ndarray, out: np.ndarray) -> None:
        """Writes the features of `values` `[rows]` into `out` `[rows, width]`."""
        out[:] = self.features[np.searchsorted(self.known, values)]
