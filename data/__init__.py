"""Data sets, file readers and table preprocessing. Nothing here imports JAX."""

from trainalgo.data.dataset import Dataset
from trainalgo.data.errors import DataError

__all__ = ["DataError", "Dataset"]
