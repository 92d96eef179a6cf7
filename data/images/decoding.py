"""Decoding a set of image files into the cache, and telling which of them are copies."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..copies import digests_of, mixed
from ..errors import DataError
from ..files.cache import Cache, cache_folder, check_room, fingerprint, mapped
from . import discovery
from .layout import ImageFiles
from .preprocessing import ImagePreprocessing

DEFAULT_SIZE = 64
CACHE_ADVICE = "Set XDG_CACHE_HOME to another folder, or need less room with --image-size."
FACTS = np.dtype([("digest", "<u8"), ("area", "<u8"), ("jpeg", "?")])


class Decoded(NamedTuple):
    """Images as `fitted` prepares them: `pixels` `[rows, size, size, channels]` and `FACTS`."""

    files: ImageFiles
    entry: Path
    fitted: ImagePreprocessing
    pixels: np.ndarray
    facts: np.ndarray


def _cache() -> Cache:
    return Cache(cache_folder(None, "images"), "images", CACHE_ADVICE)


def _images(
    folder: Path, names: Sequence[str], fitted: ImagePreprocessing, draft: bool = True
) -> Iterator[np.ndarray]:
    """The pixels of each image that can be read. The others are refused at the end, all at once."""
    damaged = {}
    images = fitted.decode([f"{folder}/{name}" for name in names], draft)
    bar = tqdm(names, "Decoding", unit=" images", delay=2, leave=False, disable=None)
    for name, pixels in zip(bar, images, strict=True):
        if isinstance(pixels, DataError):
            damaged[name] = str(pixels)
        else:
            yield pixels
    discovery.refuse_damaged(damaged)


def decode(
    files: ImageFiles, fitted: ImagePreprocessing | None, size: int | None, notes: list[str]
) -> Decoded:
    """The pixels, from the cache if it has them. Without `fitted`, the images decide their form."""
    folder, names = files

    def write(entry: Path) -> dict[str, Any]:
        seen = discovery.survey(folder, names)
        used = fitted or ImagePreprocessing(
            size or min(seen.usual_side, DEFAULT_SIZE),
            1 if seen.grey else 3,
            levels=discovery.common_levels(folder, seen.deep),
        )
        check_room(entry, len(names) * int(np.prod(used.shape)) * used.dtype.itemsize)
        facts = np.zeros(len(names), FACTS)
        facts["area"], facts["jpeg"] = seen.areas, seen.jpegs
        with (entry / "pixels").open("wb") as file:  # a full disk would crash a write to a map
            for row, pixels in enumerate(_images(folder, names, used)):
                file.write(pixels.tobytes())
                facts["digest"][row] = digests_of([pixels])[0]
        facts.tofile(entry / "facts")
        return {"fitted": used.to_dict(), "notes": seen.notes}

    content = fingerprint(lambda: (folder / name for name in names))
    key = [content, names[0], [fitted.shape, fitted.levels, fitted.format] if fitted else size]
    entry, found = _cache().entry(key, write)
    used = ImagePreprocessing.from_dict(found["fitted"])
    pixels = mapped(entry / "pixels", used.dtype, (len(names), *used.shape))
    notes.extend(found["notes"])
    notes.append(f"Decoded images are kept in {entry} ({pixels.nbytes / 1e6:,.1f} MB).")
    return Decoded(files, entry, used, pixels, np.fromfile(entry / "facts", FACTS))


def copy_keys(parts: Mapping[str, Decoded]) -> dict[str, np.ndarray]:
    """For each part, uint64 `[rows]` that are equal for images with the same size and pixels."""
    lossless = np.concatenate([part.facts["area"][~part.facts["jpeg"]] for part in parts.values()])
    keys = {}
    for name, part in parts.items():
        digests, areas = part.facts["digest"].copy(), part.facts["area"]
        # A large JPEG was decoded at a reduced size, and so differs from a copy in another format.
        drafted = part.facts["jpeg"] & (areas >= (8 * part.fitted.size) ** 2)
        if rows := np.flatnonzero(drafted & np.isin(areas, lossless)).tolist():
            digests[rows] = _exact_digests(part, rows)
        keys[name] = mixed(digests ^ areas)
    return keys


def _exact_digests(part: Decoded, rows: list[int]) -> np.ndarray:
    """uint64 `[rows]` of those images, decoded at their full size before they are resized."""
    folder, names = part.files
    images = _images(folder, [names[row] for row in rows], part.fitted, draft=False)
    key, shape = [part.entry.name, rows], (len(rows),)
    return _cache().array(key, "digests", "<u8", shape, lambda _: [digests_of(images)]).array
