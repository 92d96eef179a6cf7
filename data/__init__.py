"""Data sets, file readers and table preprocessing. Nothing here imports JAX."""

from .dataset import Dataset
from .errors import DataError
from .images.preprocessing import ImagePreprocessing
from .loading import load_dataset, load_pool
from .options import ReadOptions
from .sequences.options import SequenceOptions
from .sequences.preprocessing import SequencePreprocessing
from .sequences.reader import load_sequences
from .tables.preprocessing import TablePreprocessing
from .videos.options import VideoOptions
from .videos.reader import load_videos

__all__ = [
    "DataError",
    "Dataset",
    "ImagePreprocessing",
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
