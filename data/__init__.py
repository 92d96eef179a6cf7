"""Data sets, file readers and table preprocessing. Nothing here imports JAX."""

from trainalgo.data.dataset import Dataset
from trainalgo.data.errors import DataError
from trainalgo.data.loading import load_dataset, load_pool
from trainalgo.data.options import ReadOptions
from trainalgo.data.preprocessing import TablePreprocessing

__all__ = ["DataError", "Dataset", "ReadOptions", "TablePreprocessing", "load_dataset", "load_pool"]
