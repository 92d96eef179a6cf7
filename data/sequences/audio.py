"""`AudioReader`: folders of WAV files, with the labels in their names."""

import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..assembly import Examples, Part
from ..errors import DataError, counted, listing
from ..files import folders
from ..files.reading import read_bytes
from ..split import Batch
from .discovery import by_split, find_wavs
from .labelled_files import LabelledFileReader
from .options import SequenceOptions
from .preprocessing import SequencePreprocessing
from .series_arrays import Series, mono

HIGHEST_RATE = 1_000_000


class Recording(NamedTuple):
    samples: np.ndarray  # float32 [time], mono, with full scale at 1
    rate: int


class AudioReader(LabelledFileReader):
    """A split's source is `Examples` of file names, which `read` turns into `Recording`s."""

    noun = "recording"
    most_steps = 160_000

    def find_splits(self) -> dict[str, Examples]:
        folder, test_folder = self.request.path, self.request.test_path
        pattern = self.request.sequence_options.test_pattern
        if test_folder is not None and pattern is not None:
            raise DataError("--test-data and --test-pattern both choose the test files; give one.")
        names = self._wav_names(folder)
        given = {"train": {name: name for name in names}} if pattern else by_split(names)
        outside = sorted(set(names).difference(*given.values()))
        folders.note_skipped(folder, outside, "in no split's folder", self.notes)
        places = {split: (folder, files) for split, files in given.items()}
        if test_folder is not None:
            places["test"] = test_folder, [*by_split(self._wav_names(test_folder)).values()][-1]
        known = list(given["train"].values())
        splits = {
            split: self._labelled(*place, [] if split == "train" else known)
            for split, place in places.items()
        }
        if pattern is not None:
            held = np.array([bool(_search(pattern, name)) for name in known])
            if held.all() or not held.any():
                raise DataError(
                    f"--test-pattern {pattern!r} is found in {'all' if held.any() else 'none'} of "
                    f"the names in {folder}, such as {listing(known[:3])}. It must pick some of "
                    "them."
                )
            splits |= {"train": _take(splits["train"], ~held), "test": _take(splits["train"], held)}
        return splits

    def _wav_names(self, folder: Path) -> list[str]:
        if not folder.is_dir():
            raise DataError(f"{folder} is one file; name a folder of WAV files.")
        if not (names := find_wavs(folder, self.notes)):
            raise DataError(f"{folder} has no WAV files. Add some, or remove the folder.")
        return names

    def _labelled(self, folder: Path, files: dict[str, str], trained: list[str]) -> Examples:
        """Labels one split of `by_split`. Names in the folders of `trained` follow its rule."""
        options, names = self.request.sequence_options, list(files.values())
        parents = {Path(name).parent for name in trained}
        beside = trained if all(Path(name).parent in parents for name in names) else []
        labels, rule = _labels_of([*names, *beside], options.label_pattern)
        labels = labels[: len(names)]
        all_differ = len(set(labels)) == len(labels) > 20 and options.task != "regression"
        found_none = all_differ or not any(labels)
        if self.request.pool is not None and not trained and (found_none or len(set(labels)) == 1):
            self.notes.append(
                f"{folder.name}: Read {counted(len(names), 'WAV file')}, with no labels. Put each "
                "class in a sub-folder, or give a --label-pattern, to add some."
            )
            return Examples(folder, list(files), pd.Series("", names, dtype="str", name="label"))
        if found_none:
            raise DataError(
                f"{folder}: The label is {rule}, but that finds no classes in {listing(names, 3)}. "
                "Put each class in a sub-folder, or give a --label-pattern such as '^([a-z]+)'."
            )
        self.notes.append(
            f"{folder.name}: Read {counted(len(names), 'WAV file')}. The label is {rule} "
            "(--label-pattern overrides this)."
        )
        column = pd.Series(labels, names, dtype="str", name="label")
        return Examples(folder, list(files), column, _found_in_names(names, options))

    def _new_files(self, path: Path) -> Examples:
        """The files to predict for, labelled by the first rule that finds a class of training."""
        folder, pattern = path if path.is_dir() else path.parent, self.fitted.label_pattern
        names = find_wavs(folder, self.notes) if path.is_dir() else [path.name]
        short = {name: rest for files in by_split(names).values() for name, rest in files.items()}
        within = [short.get(name, name) for name in names]
        rules = [_labels_of(some, pattern) for some in (within, names)]
        if pattern is None:
            rules.append(([Path(name).parent.name for name in names], "the sub-folder"))
        for labels, rule in rules:
            if any(map(self.could_be_label, labels)):
                self.notes.append(f"The label is {rule}.")
                return Examples(folder, names, pd.Series(labels))
        return Examples(folder, names)

    def read(self, source: Any, split: str | None) -> Examples:
        folder, names, labels, columns, *_ = source if split else self._new_files(source)
        raw: list[Any] = [read_wav(folder / name, self.notes) for name in names]
        if split is None:
            raw = _at_rate(raw, self.fitted.sample_rate or raw[0].rate, self.notes)
        return Examples(folder, raw, labels, columns, identifiers={"file": np.array(names, object)})

    def read_unlabelled(self, train: Part) -> Iterator[Examples]:
        for folder in self.request.pool or ():
            names = self._wav_names(folder)
            columns = _found_in_names(names, self.request.sequence_options)
            yield self.read(Examples(folder, names, None, columns), "unlabelled")

    def fit_inputs(self, examples: list[Recording]) -> SequencePreprocessing:
        options, earlier = self.request.sequence_options, self.earlier
        counts = Counter(recording.rate for recording in examples)
        commonest = max(counts, key=lambda rate: (counts[rate], rate))  # the higher, in a tie
        rate = options.sample_rate or (earlier and earlier.sample_rate) or commonest
        # At another rate than the earlier run's, the same stretch of time is kept.
        length = -(-earlier.length * rate // (earlier.sample_rate or rate)) if earlier else 1
        return SequencePreprocessing(
            "audio",
            length,
            channels=1,
            target="label",
            ragged=True,
            sample_rate=rate,
            label_pattern=options.label_pattern,
        )

    def padded(self, raw: dict[str, Any]) -> dict[str, Batch]:
        rate = self.fitted.sample_rate or 0
        every = iter(_at_rate(list(itertools.chain(*raw.values())), rate, self.notes))
        self.notes.append(
            f"Each recording is mono at {rate:,} Hz, and scaled to the same loudness."
        )
        return super().padded({name: [next(every) for _ in rows] for name, rows in raw.items()})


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


def _take(files: Examples, rows: np.ndarray) -> Examples:
    """The files where `rows`, bool `[files]`, is true."""
    names = list(itertools.compress(files.raw, rows))
    columns = None if files.columns is None else files.columns[rows]
    return Examples(files.source, names, files.labels[rows], columns)


def _at_rate(recordings: Sequence[Recording], rate: int, notes: list[str]) -> list[Series]:
    """Each recording as a series `[time, 1]` of `rate` samples per second."""
    others = Counter(recording.rate for recording in recordings if recording.rate != rate)
    if others:
        from scipy.signal import resample_poly  # slow to import

        rates = ", ".join(f"{counted(n, 'file')} from {old:,} Hz" for old, n in others.items())
        notes.append(f"Resampled to {rate:,} Hz: {rates}.")
    waves = (wave if old == rate else resample_poly(wave, rate, old) for wave, old in recordings)
    return [Series(wave[:, None]) for wave in waves]


def _labels_of(names: Sequence[str], pattern: str | None) -> tuple[list[str], str]:
    """The label of each relative path, empty where it has none, and the rule in words."""
    if pattern is not None:
        matches = (_search(pattern, name) for name in names)
        labels = [match[min(1, match.re.groups)] or "" if match else "" for match in matches]
        return labels, f"what {pattern!r} finds in the name"
    parents = [Path(name).parent for name in names]
    if len(set(parents)) > 1:
        return [parent.name for parent in parents], "the sub-folder"
    stems = (Path(name).stem.partition("_") for name in names)
    return [start if mark else "" for start, mark, _ in stems], "the name up to its first '_'"


def _search(pattern: str, name: str) -> re.Match[str] | None:
    """A match in the file's own name, or else in its path below the folder."""
    return re.search(pattern, name.rpartition("/")[2]) or re.search(pattern, name)


def _found_in_names(names: list[str], options: SequenceOptions) -> pd.DataFrame | None:
    """Recordings have no columns, so --group-by and --time-by are patterns, as for the label."""
    if (pattern := options.group_by or options.time_by) is None:
        return None
    try:
        found = _labels_of(names, pattern)[0]
    except re.error:
        found = []
    if not any(found):
        raise DataError(
            f"For recordings, --group-by and --time-by take a regular expression, such as "
            f"'_([a-z]+)_', but {pattern!r} finds nothing in {listing(names, 3)}."
        )
    return pd.DataFrame({pattern: found}, names, dtype="str")
