"""Data sets, and reading them from files. Importing it loads no JAX.

A `Dataset` (`dataset.py`) holds named splits (`split.py`) of arrays, of rows on disk
(`lazy_rows.py`), or of other libraries' data (`loaders/`). To read files, `loading.py` picks a
`Reader` from `arrays/`, `images/`, `tables/` or `sequences/`, and `assembly.py` runs it: labels
(`labels.py`), copies (`copies.py`), holding out (`splitting.py`), and a fitted `Preprocessing`
(`preprocessing.py`). The same reader later reads the files to predict for. `videos/` has its own
steps, and `files/` serves them all.
"""

from .dataset import Dataset
from .errors import DataError
from .images.preprocessing import ImagePreprocessing
from .loading import load_dataset, load_pool, load_sequences, load_videos
from .options import ReadOptions
from .sequences.options import PoolOptions, SequenceOptions
from .sequences.preprocessing import SequencePreprocessing
from .tables.preprocessing import TablePreprocessing
from .videos.options import VideoOptions

__all__ = [
    "DataError",
    "Dataset",
    "ImagePreprocessing",
    "PoolOptions",
    "ReadOptions",
    "SequenceOptions",
    "SequencePreprocessing",
    "TablePreprocessing",
    "VideoOptions",
    "load_dataset",
    "load_pool",
    "load_sequences",
    "load_videos",
]
