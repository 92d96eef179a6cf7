"""`load_dataset` and `load_pool`: they pick the reader for a name or a path."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .arrays import idx_images
from .arrays.reader import load_array_folder
from .dataset import Dataset
from .errors import DataError
from .files import folders
from .files.reading import is_frame, path_or_frame
from .images.preprocessing import ImagePreprocessing
from .options import ReadOptions
from .preprocessing import Preprocessing
from .sequences.preprocessing import SequencePreprocessing
from .splitting import check_other_file, check_shares
from .tables.preprocessing import TablePreprocessing

if TYPE_CHECKING:
    import pandas as pd

Source: TypeAlias = "str | os.PathLike[str] | pd.DataFrame"
BUILT_IN = {"digits": idx_images.load_digits}
POOL_OPTIONS = ReadOptions(validation_share=0.0, numeric_bins=0)


def preprocessing_from_dict(saved: Mapping[str, Any]) -> Preprocessing:
    """The inverse of `to_dict`, for a preprocessing of any kind."""
    if "image" in saved:
        return ImagePreprocessing.from_dict(saved)
    return (SequencePreprocessing if "sequence" in saved else TablePreprocessing).from_dict(saved)


def load_dataset(
    data: Source,
    test_data: "Source | None" = None,
    target: str | None = None,
    *,
    seed: int = 0,
    options: ReadOptions = ReadOptions(),  # noqa: B008 (frozen)
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """Reads a data set and divides it into `train`, `validation` and `test`.

    Args:
        data: `"digits"`, a table file, compressed or not, a DataFrame, or a folder. That holds
            a sub-folder of images per class, Parquet shards, `features.npy` and `target.npy`, or
            IDX files.
        test_data: A second table or folder for the test split. Without one, and without test
            files in the folder, a share of `data` is held out.
        target: The table's column to predict; by default the last.
        seed: Decides which rows are held out.
        options: Overrides for what the readers would guess.
        preprocessing: An earlier run's, to encode a table or images as its model expects. By
            default it is fitted on the training rows.

    Returns:
        A `Dataset` whose `notes` say what was understood. `features` is float32: `[rows, width]`
        for a table, `[rows, height, width, channels]` in [0, 1] for images. `target` is `[rows]`:
        int32 positions in `classes`, or for regression float32 in the file's own units. Above
        32 MiB, the features of image files, shards and arrays stay on disk, as `MappedRows`.

    Raises:
        DataError: For a file that is missing, damaged or ambiguous.
    """
    return _load(data, test_data, target, seed, options, preprocessing)


def load_pool(
    data: Source,
    test_data: "Source | None" = None,
    target: str | None = None,
    *,
    unlabelled: "Source | None" = None,
    needs_target: bool = False,
    seed: int = 0,
    options: ReadOptions = POOL_OPTIONS,
    preprocessing: Preprocessing | None = None,
) -> Dataset:
    """As `load_dataset`, for data with few labels or none.

    Rows with an empty target, and all rows of the table `unlabelled`, form a split of that name.
    The preprocessing is fitted on it and on `train`. Without `target`, every column is a feature
    and every row is in `train`; but with `test_data` or `needs_target` the last column is the
    target. The default `options` make no validation split and no bins.
    """
    pool = [] if unlabelled is None else [path_or_frame(unlabelled, "--unlabelled")]
    return _load(data, test_data, target, seed, options, preprocessing, pool, needs_target)


def _load(
    data: Source,
    test_data: "Source | None",
    target: str | None,
    seed: int,
    options: ReadOptions,
    preprocessing: Any,
    pool: list[Path] | None = None,
    needs_target: bool = False,
) -> Dataset:
    test_path = None if test_data is None else path_or_frame(test_data, "--test-data")
    if test_path is None:
        check_shares(
            **{"--validation-share": options.validation_share, "--test-share": options.test_share}
        )
    if isinstance(preprocessing, SequencePreprocessing):
        raise DataError("The earlier run was trained on sequences; use train-sequence with it.")
    built_in = isinstance(data, str) and data in BUILT_IN
    path = Path() if built_in else path_or_frame(data, "--data", BUILT_IN)
    check_other_file(path, test_path)
    folder = not is_frame(path) and path.is_dir()
    kind = "built-in" if built_in else folders.kind_of(path) if folder else "table"
    if pool is not None and kind == "shards":
        raise DataError(
            f"{path} is a folder of Parquet shards, but pre-training holds its table in memory. "
            "Name one file."
        )
    if kind in ("table", "shards"):
        if options.image_size is not None:
            raise DataError("--image-size is for folders of image files, not tables; leave it out.")
        if isinstance(preprocessing, ImagePreprocessing):
            raise DataError("The earlier run was trained on images, but --data is a table.")
    if pool is not None and (built_in or folder):
        if pool:
            raise DataError("--unlabelled is for tables; with images, hide labels with --labels.")
        if options.numeric_bins == POOL_OPTIONS.numeric_bins:  # or images would refuse it
            options = dataclasses.replace(options, numeric_bins=ReadOptions.numeric_bins)
    if built_in:
        if target is not None or test_path is not None:
            raise DataError(f"The built-in {data!r} takes no --target or --test-data; omit them.")
        dataset = BUILT_IN[str(data)](seed, options)
    elif folder:
        if is_frame(test_path):
            raise DataError(f"test_data is a DataFrame, but {path} is a folder; give a folder.")
        dataset = _load_folder(kind, path, test_path, target, seed, options, preprocessing)
    elif not is_frame(path) and ".ts" in path.suffixes:
        raise DataError(f"{path} holds time series; use train-sequence, or load_sequences.")
    else:
        from .tables.reader import load_table  # imports pandas, which is slow

        dataset = load_table(
            path, test_path, target, seed, options, preprocessing, pool, needs_target
        )

    noted = kind in ("images", "shards", "arrays")
    if (
        test_path is not None
        and not noted
        and options.test_share not in (0, ReadOptions.test_share)
    ):
        dataset.notes.append("Warning: --test-share has no effect, since --test-data is the test.")
    sizes = ", ".join(f"{dataset.rows(name):,} {name}" for name in dataset)
    dataset.notes.append(f"Rows per split, with seed {seed}: {sizes}.")
    return dataset


def _load_folder(
    kind: str,
    path: Path,
    test_path: Path | None,
    target: str | None,
    seed: int,
    options: ReadOptions,
    earlier: Any,
) -> Dataset:
    """Each reader is imported when it is needed, since pandas and Pillow are slow to."""
    if kind == "shards":
        from .tables.shards.reader import load_shards

        return load_shards(path, test_path, target, seed, options, earlier)
    if target is not None:
        raise DataError(f"--target names a table's column, but {path} is a folder; omit it.")
    if kind == "images":
        from .images.reader import load_image_folder

        earlier = earlier if isinstance(earlier, ImagePreprocessing) else None
        return load_image_folder(path, test_path, seed, options, earlier)
    if kind == "arrays":
        return load_array_folder(path, test_path, seed, options)
    return idx_images.load_idx(path, test_path, seed, options)
