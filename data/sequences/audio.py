"""Folders of WAV files, and the labels in their names."""

import io
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DataError, counted, listing
from ..files.reading import read_bytes
from .series import Series, mono

SUFFIXES = (".wav", ".wave")
OTHER_AUDIO = (".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma")
HIGHEST_RATE = 1_000_000


class Recording(NamedTuple):
    samples: np.ndarray  # float32 [time], mono, with full scale at 1
    rate: int


def find_wavs(folder: Path, notes: list[str]) -> list[str]:
    """The WAV files at any depth, as sorted paths relative to `folder`. Hidden ones are not."""

    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error

    names: list[str] = []
    others: list[str] = []
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in (Path(parent, name) for name in files if not name.startswith(".")):
            name = path.relative_to(folder).as_posix()
            (names if path.suffix.lower() in SUFFIXES else others).append(name)
    audio = sorted(name for name in others if name.lower().endswith(OTHER_AUDIO))
    if audio and not names:
        raise DataError(f"{folder} has {listing(audio, 3)}, but only WAV is read; convert them.")
    if others and names:
        passed = f"{counted(len(others), 'file')} not in WAV format"
        notes.append(f"{folder.name}: Passed over {passed}: {listing(sorted(others), 4)}.")
    return sorted(names)


def read_wav(path: Path, notes: list[str]) -> Recording:
    """One file of 8- to 64-bit integers or floats, in mono."""
    from scipy.io import wavfile

    content = read_bytes(path)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", wavfile.WavFileWarning)
            rate, samples = wavfile.read(io.BytesIO(content))
    except Exception as error:  # a damaged header raises anything from struct.error to NameError
        cause = str(error).rstrip(".") if isinstance(error, ValueError) else "it is damaged"
        raise DataError(
            f"{path} cannot be read as WAV ({cause if content else 'it is empty'}). Save it again "
            "as PCM or float WAV, or remove it."
        ) from error
    if not samples.size or not 0 < rate <= HIGHEST_RATE or not np.isfinite(samples).all():
        fault = "samples that are not finite" if samples.size else "no samples"
        fault = fault if 0 < rate <= HIGHEST_RATE else f"a sample rate of {rate:,}"
        raise DataError(f"{path} has {fault}. Save it again, or remove it.")
    if any("EOF" in str(warning.message) for warning in caught):
        notes.append(f"{path.name}: It ends before its header says; read {len(samples):,} samples.")
    channels = samples.reshape(len(samples), -1).astype(np.float64)
    if samples.dtype.kind != "f":
        channels = channels / 2.0 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return Recording(mono(channels).astype(np.float32), int(rate))


def commonest_rate(recordings: Sequence[Recording]) -> int:
    """Of two rates that are as common, the higher."""
    counts = Counter(recording.rate for recording in recordings)
    return max(counts, key=lambda rate: (counts[rate], rate))


def at_rate(recordings: Sequence[Recording], rate: int, notes: list[str]) -> list[Series]:
    """Each recording as a series `[time, 1]` of `rate` samples per second."""
    others = Counter(recording.rate for recording in recordings if recording.rate != rate)
    if others:
        rates = ", ".join(f"{counted(n, 'file')} from {old:,} Hz" for old, n in others.items())
        notes.append(f"Resampled to {rate:,} Hz: {rates}.")
    return [Series(_resampled(recording, rate)[:, None]) for recording in recordings]


def _resampled(recording: Recording, rate: int) -> np.ndarray:
    if recording.rate == rate:
        return recording.samples
    from scipy.signal import resample_poly  # slow to import

    common = math.gcd(rate, recording.rate)
    return resample_poly(recording.samples, rate // common, recording.rate // common)


def labels_of(names: Sequence[str], pattern: str | None) -> tuple[list[str], str]:
    """The label of each relative path, empty where it has none, and the rule in words."""
    if pattern is not None:
        matches = (search(pattern, name) for name in names)
        labels = [match[min(1, match.re.groups)] or "" if match else "" for match in matches]
        return labels, f"what {pattern!r} finds in the name"
    parents = [Path(name).parent for name in names]
    if len(set(parents)) > 1:
        return [parent.name for parent in parents], "the sub-folder"
    stems = (Path(name).stem.partition("_") for name in names)
    return [start if mark else "" for start, mark, _ in stems], "the name up to its first '_'"


def search(pattern: str, name: str) -> re.Match[str] | None:
    """A match in the file's own name, or else in its path below the folder."""
    return re.search(pattern, name.rpartition("/")[2]) or re.search(pattern, name)
