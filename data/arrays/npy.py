"""A folder with `features.npy` and `target.npy`, which are memory-mapped."""

from pathlib import Path

import numpy as np

from ..assembly import Examples
from ..errors import DataError, listing, shorten
from ..files import folders
from .reader import ArrayReader

FILES = ("features.npy", "target.npy")


class NpyReader(ArrayReader):
    """For prediction it also reads a single `.npy` file, or a folder without `target.npy`."""

    def find_splits(self) -> dict[str, Path]:
        folder, test_folder = self.request.path, self.request.test_path
        places = {"train": folder} | folders.split_folders(folder)
        if test_folder is not None:
            folders.check_test_folder(test_folder)
            places["test"] = folders.split_folders(test_folder).get("test", test_folder)
        used = {place / name for place in places.values() for name in FILES}
        others = [name for name in folders.walk(folder) if folder / name not in used]
        folders.note_skipped(folder, others, "not used", self.notes)
        return places

    def read(self, source: Path, split: str | None) -> Examples:
        if not source.is_dir():
            return Examples(source, map_array(source))
        missing = [name for name in FILES if not (source / name).is_file()]
        if missing and split is not None:
            held = listing(folders.walk(source), 5) or "no files"
            raise DataError(
                f"{source} has no {' or '.join(missing)}; it has {held}. Name the arrays "
                f"{listing(FILES)}."
            )
        features, target = (source / name for name in FILES)
        return Examples(
            source, map_array(features), None if missing else map_array(target), label_file=target
        )


def map_array(path: Path) -> np.ndarray:
    """The array `[rows, ...]` in an .npy file, memory-mapped. Nothing is ever unpickled."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # a damaged header raises nearly any type
        if "Python objects" in str(error):
            raise DataError(
                f"{path} holds Python objects, and reading those could run any code. Save it "
                "again as numbers or strings, such as with .astype('float32') or .astype(str)."
            ) from None
        raise DataError(
            f"{path} is not a whole .npy file ({shorten(str(error), 120)}). Write it again with "
            "numpy.save."
        ) from error
    if not array.ndim or not array.size:
        raise DataError(f"{path} has shape {array.shape}; save an array with a row per example.")
    return array
