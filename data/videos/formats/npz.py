"""Clips in NumPy's .npz and .npy files, read a frame at a time and never unpickled."""

import io
import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ...array_checks import FLOAT32_MAX
from ...errors import DataError, listing
from ...files.levels import OVERSHOOT, SIGNED, Levels
from ...files.reading import decoding
from ..clip import Clip, Frame, Notes, check_frames, check_pixels

# The keys that are recognised for each role, best first, without case, separators or a final s.
KEYS_BY_ROLE = {
    "features": "video frame clip feature rgb image img x data",
    "segmentations": "segmentation seg segmentationmask instancemask mask label annotation",
    "boxes": "boxe box bboxe bbox",
    "flow": "backwardflow flow opticalflow",
    "depth": "depth depthmap",
    "padding_mask": "paddingmask",
    "lengths": "length",
    "fps": "fp framerate",
}
CHANNELS = (1, 3, 4)
BLOCK_VALUES = 1 << 20
MAX_FORTRAN_BYTES = 1 << 30


class _StoredArray:
    """An array in a file, read part by part so that it need not fit in memory."""

    def __init__(self, stream: IO[bytes], key: str, path: Path) -> None:
        self.key, self.where, self._stream = key, f"{key!r} in {path}", stream
        first_version = npy.read_magic(stream) == (1, 0)
        header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
        self.shape, self._fortran, self.dtype = header(stream)
        self.size, self._start = math.prod(self.shape), stream.tell()

    def prepare(self) -> None:
        """Checks the dtype, and makes the array readable in C order."""
        if self.dtype.kind not in "biuf":
            raise DataError(
                f"{self.where} holds {self.dtype} values, not numbers; pickled objects are never "
                "loaded. Save numeric arrays, and clips of different shapes in a file each."
            )
        if self._fortran:  # Fortran order interleaves the frames, so all are read at once
            if self.size * self.dtype.itemsize > MAX_FORTRAN_BYTES:
                raise DataError(
                    f"{self.where} is in Fortran order and over 1 GiB; save its "
                    "np.ascontiguousarray."
                )
            whole = self.read(self.shape[::-1]).T
            self._stream, self._start = io.BytesIO(whole.tobytes()), 0

    def read(self, shape: tuple[int, ...]) -> np.ndarray:
        wanted = math.prod(shape) * self.dtype.itemsize
        content = self._stream.read(wanted)
        if len(content) < wanted:
            raise EOFError(f"{self.key!r} ends early")
        return np.frombuffer(content, self.dtype).reshape(shape)

    def value_range(self) -> tuple[float, float]:
        low, high = np.inf, -np.inf
        for start in range(0, self.size, BLOCK_VALUES):
            block = self.read((min(BLOCK_VALUES, self.size - start),)).astype(np.float64)
            low, high = np.minimum(low, block.min()), np.maximum(high, block.max())
        self._stream.seek(self._start)
        return float(low), float(high)


def read_arrays(path: Path, levels: Levels | None, notes: Notes) -> Iterator[Clip]:
    """The clips, or stills, of one file. `levels` are the data set's, if they are known."""
    with decoding(path, "NumPy arrays"), ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        streams: dict[str, IO[bytes]] = {"array": file}
        if file.peek(2).startswith(b"PK"):
            archive = stack.enter_context(zipfile.ZipFile(file))
            names = [n for n in archive.namelist() if n.endswith(".npy") and "__MACOSX" not in n]
            streams = {n.removesuffix(".npy"): stack.enter_context(archive.open(n)) for n in names}
        found = [_StoredArray(stream, key, path) for key, stream in streams.items()]
        reader = _ClipReader(path, _arrays_by_role(found, path), levels, notes)
        if unused := [array.key for array in found if array not in reader.arrays.values()]:
            notes.setdefault("unused", f"Ignored {listing(unused)} in {path.name}.")
        yield from reader.clips()


def _arrays_by_role(found: list[_StoredArray], path: Path) -> dict[str, _StoredArray]:
    plain = {re.sub(r"[\W_]|s$", "", array.key.lower()): array for array in found}
    arrays = {}
    for key, spellings in KEYS_BY_ROLE.items():
        matches = [plain[word] for word in spellings.split() if word in plain]
        if key in ("features", "segmentations"):  # "frames" may be a count, "labels" classes
            matches = [array for array in matches if len(array.shape) >= 2]
        if matches:
            arrays[key] = matches[0]
    if len(found) == 1 and not arrays:
        arrays["features"] = found[0]
    if "features" not in arrays:
        raise DataError(
            f"{path} has no array of frames; its keys are {listing(a.key for a in found) or 'none'}"
            ". Save the frames as 'video', or stills as 'images'."
        )
    for array in arrays.values():
        array.prepare()
    return arrays


class _ClipReader:
    """Works out what the axes and values of a file's arrays mean, and reads them in step."""

    def __init__(
        self, path: Path, arrays: dict[str, _StoredArray], levels: Levels | None, notes: Notes
    ) -> None:
        self.path, self.arrays = path, arrays
        video = arrays["features"]
        self.channel_axis = _channel_axis(video.shape)
        axes = 2 if self.channel_axis is None else 3
        self.lead, pixels = video.shape[:-axes], video.shape[-axes:]  # lead: [clips, frames]
        if len(self.lead) > 2 or not video.size:
            raise DataError(
                f"{video.where} has shape {video.shape}; save [clips, frames, height, width, 3], "
                "or [frames, height, width, 3] for one clip."
            )
        self.sides = pixels[1:] if self.channel_axis == 0 else pixels[:2]
        stills = len(self.lead) == 1 and video.key.lower().startswith(("image", "img"))
        self.count, self.length = (*self.lead, 1) if stills else (1, 1, *self.lead)[-2:]
        check_pixels(video.where, *self.sides)
        check_frames(video.where, self.length)

        annotations = [key for key in arrays if key not in ("features", "lengths", "fps")]
        self.shapes = {"features": pixels, **{key: self._frame_shape(key) for key in annotations}}
        self.range = _pixel_range(video, levels)
        roles = "".join(f", {arrays[key].key!r} as {key}" for key in annotations)
        notes.setdefault(
            "axes",
            f"In {path.name}, read {video.key!r} {list(video.shape)} as "
            + ("stills" if stills else "clips" if len(self.lead) == 2 else "one clip")
            + (" with values from {} to {}".format(*self.range) if self.range else "")
            + f"{roles}.",
        )

    def _frame_shape(self, key: str) -> tuple[int, ...]:
        array, sides = self.arrays[key], self.sides
        shape = array.shape[len(self.lead) :]
        allowed = [sides, (*sides, 1), (1, *sides)]
        hint = ""
        if key == "boxes":
            allowed = [(min(array.shape[-2], 255) if len(array.shape) > 1 else 1, 4)]
            hint = " The axis before the last counts the objects, 255 at most."
        elif key == "flow":
            allowed = [(*sides, 2), (2, *sides), *[(*sides, 3)] * (array.dtype == np.uint8)]
        elif key == "padding_mask":
            allowed.append(())
        elif key == "segmentations":
            hint = " Turn one mask per object into labels with argmax, the background first."
        if array.shape[: len(self.lead)] != self.lead or shape not in allowed:
            raise DataError(
                f"{array.where} has shape {array.shape}, but as {key} of these frames it must have "
                f"shape {self.lead + allowed[0]}. Reshape it, or rename it to leave it out.{hint}"
            )
        return shape

    def clips(self) -> Iterator[Clip]:
        rate, lengths = None, None
        if (fps := self.arrays.get("fps")) and fps.size == 1:
            rate = float(fps.read(()))
            rate = rate if 0 < rate < math.inf else None
        if given := self.arrays.get("lengths"):
            lengths = given.read((self.count,)) if given.size == self.count else np.zeros(1)
            if not ((lengths >= 1) & (lengths <= self.length)).all():
                raise DataError(
                    f"{given.where} must give each of {self.count:,} clips from 1 to "
                    f"{self.length:,} frames. Correct it, or rename it to leave it out."
                )
        for index in range(self.count):
            name = str(self.path) if self.count == 1 else f"Clip {index} of {self.path}"
            length = self.length if lengths is None else int(lengths[index])
            yield Clip(name, self._frames(name, length), rate)

    def _frames(self, name: str, length: int) -> Iterator[Frame]:
        with decoding(self.path, "NumPy arrays"):
            for index in range(self.length):
                raw = {key: self.arrays[key].read(shape) for key, shape in self.shapes.items()}
                if index < length:
                    yield {key: self._convert(key, raw[key], name, index) for key in raw}

    def _convert(self, key: str, array: np.ndarray, name: str, index: int) -> np.ndarray:
        def require(good: object, fault: str) -> None:
            if not good:
                raise DataError(f"{name}: frame {index} of {self.arrays[key].key!r} {fault}.")

        if key == "features":
            return self._colours(array)
        if key == "padding_mask":
            return (array.reshape(self.sides) if array.ndim else np.full(self.sides, array)) != 0
        if key == "flow" and array.shape == (*self.sides, 3):
            return array
        if array.dtype.kind == "f":
            finite = np.abs(array.astype(np.float64)) <= FLOAT32_MAX
            require(finite.all(), "has values that are not finite; replace them")
        if key == "segmentations":
            labels = array.astype(np.int64)
            require((labels == array).all(), "has fractions; labels are whole numbers")
            return labels.reshape(self.sides)
        array = array.astype(np.float32)
        if key == "boxes":
            require(
                (abs(array - 0.5) <= 1).all() and (array[:, 2:] >= array[:, :2]).all(),
                "is not (ymin, xmin, ymax, xmax) from 0 to 1; convert the boxes to that",
            )
            return array
        if key == "flow":
            return array if array.shape == (*self.sides, 2) else np.moveaxis(array, 0, -1)
        require(array.min() >= 0, "is negative; give distances from the camera")
        return array.reshape(self.sides)

    def _colours(self, array: np.ndarray) -> np.ndarray:
        if self.range is None:
            array = array.astype(np.float32)
        elif array.dtype != np.uint8:
            black, white = self.range
            scaled = (array.astype(np.float32) - black) * (255 / (white - black))
            array = np.rint(scaled.clip(0, 255)).astype(np.uint8)
        if self.channel_axis != -1:
            array = array[..., None] if self.channel_axis is None else np.moveaxis(array, 0, -1)
        return array.repeat(3, -1) if array.shape[-1] == 1 else array[..., :3]


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    """The channel axis of one frame: -1, 0, or None if the frames are grey and have none."""
    if len(shape) >= 3 and shape[-1] in CHANNELS:
        return -1
    return 0 if len(shape) >= 4 and shape[-3] in CHANNELS else None


def _pixel_range(video: _StoredArray, levels: Levels | None) -> tuple[int, int] | None:
    """The values that stand for black and white, or None if the whole data set must tell."""
    if video.dtype.kind in "iu":
        return (0, 255) if video.dtype == np.uint8 else None
    low, high = video.value_range()
    # The data set's levels come first: a bright clip from -1 to 1 has no negative value to show it.
    for black, white in (SIGNED if levels == SIGNED else (0, 1), SIGNED, (0, 255)):
        slack = OVERSHOOT * white
        # Standardised pixels, around -3 to 3, must not pass for very dark ones from 0 to 255.
        plausible = white != 255 or low >= 0 or high > 16
        if black - slack <= low and high <= white + slack and plausible:
            return None if (black, white) == SIGNED and not levels else (black, white)
    raise DataError(
        f"{video.where} has values from {low:.4g} to {high:.4g}. Save finite pixels as uint8, or "
        "as floats from 0 to 1."
    )
