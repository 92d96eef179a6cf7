"""`SequencePreprocessing`: the fitted map from raw sequences to padded arrays."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from .. import tokens
from ..errors import DataError, counted, listing, shorten
from ..preprocessing import restoring
from ..spelling import match_column
from ..split import Batch
from ..tables.preprocessing import MAX_VALUES
from . import listops, parity, series
from .options import KINDS

FORMAT = 2
SINCE_FORMAT_2 = ("layout", "ranges", "gap_channel")
# The saved fields that have no bearing on what a feature means.
NOT_ENCODING = {"target", "classes", "length", "ragged", "text", "columns", "identifiers"}
NOT_ENCODING |= {"label_pattern", "layout", "ranges"}
IMPLIED_RANGE = 3  # standard deviations, for format 1, which holds no ranges
Kind = Literal["series", "audio", "text", "pixels", "listops", "parity"]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, repr=False)
class SequencePreprocessing:
    """The padded length, and the scales or the tokenizer that were learnt from training rows.

    Attributes:
        kind: What the examples are.
        length: The steps or tokens that every example is cut or padded to.
        channels: The values per step; None for tokens.
        vocabulary: The number of token ids, specials included; None for float inputs.
        special_tokens: How many of the first ids are PAD, START, SEPARATOR and MASK: 4 or 0.
        target: The name of what is predicted.
        classes: The label that each class number stands for; None for regression.
        ragged: Whether the arrays include `lengths`.
        mean, scale: Of each channel, for series and pixels.
        time_unit: The median gap between timestamps; None for series without them.
        sample_rate: Of audio, in samples per second.
        label_pattern: What finds the label in a WAV file's name, if not the default.
        image_shape: `(height, width, channels)`.
        white: The value of a white pixel in the source.
        tokenizer: The JSON of a Hugging Face tokenizer, or `"bytes"`.
        text: The one or two columns of text.
        pairs: Whether two texts are `"joined"` in one sequence or kept `"apart"`.
        columns: All columns of the training table, to match a file without a header.
        identifiers: Those of them that name a row.
        layout: Where a table of series has them.
        ranges: The least and greatest training value of each channel of a series.
        gap_channel: Whether the logarithm of `timesteps` is one more channel of `features`.
    """

    kind: Kind
    length: int
    channels: int | None = None
    vocabulary: int | None = None
    special_tokens: int = 0
    target: str | None = None
    classes: tuple[str, ...] | None = None
    ragged: bool = False
    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    time_unit: float | None = None
    sample_rate: int | None = None
    label_pattern: str | None = None
    image_shape: tuple[int, ...] = ()
    white: int = 255
    tokenizer: str | None = None
    text: tuple[str, ...] = ()
    pairs: Literal["joined", "apart"] = "joined"
    columns: tuple[str, ...] = ()
    identifiers: tuple[str, ...] = ()
    layout: series.Layout | None = None
    ranges: tuple[tuple[float, float], ...] = ()
    gap_channel: bool = False

    @property
    def apart(self) -> bool:
        """Whether an example is two sequences."""
        return self.pairs == "apart" and len(self.text) == 2

    def transform(
        self, examples: Any, *, notes: list[str] | None = None, extrapolate: bool = False
    ) -> Arrays:
        """The arrays of a split, less `target`, in the order of `examples`.

        `examples` is, by `kind`:
        - series: arrays `[time]` or `[time, channels]`, or tuples `(times, values)`;
        - audio: such arrays at `sample_rate`, in any unit;
        - text: strings, pairs of strings, or a DataFrame with the `text` columns;
        - pixels: `[rows, height, width(, channels)]`, from 0 to `white` or as floats up to 1;
        - listops: strings; parity: `[rows, length]` of -1, 0 and 1.

        What is cut or filled in is reported in `notes`, or as a warning if there is no such list.
        A channel that lies mostly far outside its training range is refused, unless `extrapolate`.
        """
        found: list[str] = []
        arrays = self.encode(prepared := self.prepare(examples), found)
        if not extrapolate:
            self.check_ranges(prepared)
        if notes is not None:
            notes.extend(found)
        for note in found if notes is None else ():
            warnings.warn(note, stacklevel=2)
        return arrays

    def check_ranges(self, prepared: Any) -> None:
        """Raises if a channel of series that `encode` accepts is far from its training values."""
        if self.kind != "series":
            return
        import pandas as pd

        from ..tables.columns.ranges import check_range

        implied = np.array(self.mean)[:, None] + np.outer(self.scale, [-1, 1]) * IMPLIED_RANGE
        names = self.layout.channels if self.layout else ()
        values = np.concatenate([example.values for example in prepared])
        numbers = np.repeat(np.arange(len(prepared)) + 1, self.measure(prepared))
        for index, (low, high) in enumerate(self.ranges or implied.tolist()):
            name = names[index] if names else f"channel {index + 1}"
            check_range(
                pd.Series(values[:, index], numbers, name=name), values[:, index], (low, high)
            )

    def prepare(self, examples: Any) -> Any:
        """The first half of `transform`: each example checked and tokenized, at its full length."""
        if self.kind == "text" and hasattr(examples, "columns"):
            examples = self._from_frame(examples)
        elif hasattr(examples, "to_numpy"):
            examples = examples.to_numpy()
        alone = isinstance(examples, str | bytes | Mapping) or getattr(examples, "ndim", 1) == 0
        if alone or not isinstance(examples, Iterable):
            raise DataError(
                f"Expected a list of {KINDS[self.kind][0]}, not one {type(examples).__name__}. "
                "Put a single example in a list."
            )
        rows = examples if isinstance(examples, np.ndarray) else list(examples)
        if not len(rows):
            raise DataError("There are no examples; pass at least one.")
        if self.kind in ("series", "audio"):
            return [series.as_series(example, row) for row, example in enumerate(rows)]
        if self.kind in ("pixels", "parity"):
            return rows
        width = max(1, len(self.text))
        texts = [text for row, example in enumerate(rows) for text in _texts(example, width, row)]
        if self.kind == "listops":
            return [(listops.tokenize(text),) for text in texts]
        ids = tokens.tokenize(str(self.tokenizer), texts)
        return [ids[start : start + width] for start in range(0, len(ids), width)]

    def measure(self, prepared: Any) -> np.ndarray:
        """The length of each prepared example before it is cut, `[rows]`."""
        if self.kind in ("series", "audio"):
            return np.array([len(example.values) for example in prepared])
        if self.kind in ("text", "listops"):
            return tokens.packed_lengths(prepared, self.apart)
        return np.full(len(prepared), self.length)

    def encode(self, prepared: Any, notes: list[str]) -> Arrays:
        """The second half of `transform`: prepared examples, scaled and cut or padded."""
        check_size(len(prepared), self.length * (self.channels or 1 + self.apart), "--max-length")
        if self.kind == "pixels":
            return {"features": self._pixels(prepared)}
        if self.kind == "parity":
            return {"features": parity.encode(prepared, self.length)}
        lengths = self.measure(prepared)
        if cut := int((lengths > self.length).sum()):
            unit = {"series": "step", "audio": "sample"}.get(self.kind, "token")
            notes.append(
                f"Truncated {cut:,} of {counted(len(lengths), 'example')} to "
                f"{counted(self.length, unit)}; the longest has {lengths.max():,}."
            )
        if self.vocabulary is not None:
            return tokens.pack(prepared, self.length, self.apart)
        return self._series(prepared, np.minimum(lengths, self.length), notes)

    def _series(self, rows: list[series.Series], lengths: np.ndarray, notes: list[str]) -> Arrays:
        features = np.zeros((len(rows), self.length, self.channels or 1), np.float32)
        for row, (example, length) in enumerate(zip(rows, lengths, strict=True)):
            if self.kind == "audio":
                features[row, :length] = series.levelled(example, length)
            elif example.values.shape[1] == self.channels:
                values = series.standardised(example, self.mean, self.scale)
                features[row, :length] = values[:length]
            else:
                raise DataError(
                    f"Example {row} has {counted(example.values.shape[1], 'channel')}, but "
                    f"training had {self.channels}. Each must be [time, {self.channels}]."
                )
        arrays: Arrays = {"features": features}
        if gaps := sum(int(np.isnan(example.values).sum()) for example in rows):
            how = "with silence" if self.kind == "audio" else "from their neighbours in time"
            notes.append(f"Filled in {counted(gaps, 'missing value')} {how}.")
        if self.ragged:
            arrays["lengths"] = lengths.astype(np.int32)
        elif short := int((lengths < self.length).sum()):
            notes.append(
                f"Padded {counted(short, 'example')} with the mean, since every training series "
                f"had {counted(self.length, 'step')}."
            )
        stamped = sum(example.times is not None for example in rows)
        if self.time_unit is not None:
            arrays["timesteps"] = series.timesteps(rows, self.length, self.time_unit)
            if self.gap_channel:
                arrays["features"] = np.dstack([features, np.log(arrays["timesteps"])])
            if stamped < len(rows):
                plain = counted(len(rows) - stamped, "example")
                notes.append(f"Took the median training gap for {plain} without timestamps.")
        elif stamped:
            notes.append("The timestamps are not used, since training had none.")
        return arrays

    def _pixels(self, images: Any) -> np.ndarray:
        try:
            given = np.asarray(images)
            pixels = given.astype(np.float32)
        except (TypeError, ValueError) as error:
            raise DataError(f"The images are not one array of numbers: {error}") from None
        if self.image_shape not in (given.shape[1:], (*given.shape[1:], 1)):
            raise DataError(
                f"The images have shape {given.shape}, but training had (rows, "
                f"{', '.join(map(str, self.image_shape))}). Resize them to that."
            )
        low, high = pixels.min(), pixels.max()
        if not 0 <= low <= high <= self.white:
            raise DataError(
                f"The pixels run from {low:g} to {high:g}; scale them to between 0 and "
                f"{self.white}, as in training, or to floats between 0 and 1."
            )
        pixels = pixels.reshape(len(pixels), self.length, -1)
        if given.dtype.kind in "iu" or high > 1:
            pixels /= self.white
        pixels -= np.array(self.mean, np.float32)
        pixels /= np.array(self.scale, np.float32)
        return pixels

    def _from_frame(self, frame: Any) -> list[tuple[str, ...]]:
        names = [str(name) for name in frame.columns]
        found = [match_column(name, names) for name in self.text]
        if None in found and len(names) == len(self.text) == 1:
            found = list(names)
        if None in found:
            raise DataError(
                f"Training read its text from {listing(self.text)}, but the table's columns are "
                f"{listing(names, 60)}. Rename them."
            )
        columns = (frame.iloc[:, names.index(str(name))].astype("str").fillna("") for name in found)
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def accepts(self, given: object) -> bool:
        return isinstance(given, list | tuple | str) or hasattr(given, "columns")

    def to_batch(self, raw: Any) -> Batch:
        return self.transform(raw)

    def encoding(self) -> object:
        kept = {name: value for name, value in self.to_dict().items() if name not in NOT_ENCODING}
        return kept | {"format": 1}  # later formats only add fields

    def to_dict(self) -> dict[str, Any]:
        """Everything that was fitted, as plain JSON values."""
        fitted = {k: v for k, v in asdict(self).items() if v or k not in SINCE_FORMAT_2}
        version = FORMAT if fitted.keys() & set(SINCE_FORMAT_2) else 1  # the oldest that holds it
        saved = {"format": version, "sequence": fitted.pop("kind"), **fitted}
        return json.loads(json.dumps(saved, allow_nan=False))

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> SequencePreprocessing:
        """The inverse of `to_dict`."""
        with restoring(saved, FORMAT):
            given = {name: _frozen(value) for name, value in saved.items() if name != "format"}
            if layout := given.get("layout"):
                given["layout"] = series.Layout(**{k: _frozen(v) for k, v in dict(layout).items()})
            fitted = cls(given.pop("sequence"), **given)
            if not fitted._is_whole():
                raise ValueError("its parts do not fit together")
        return fitted

    def _is_whole(self) -> bool:
        if self.kind in ("series", "pixels"):
            finite = np.isfinite([*self.mean, *self.scale]).all()
            whole = finite and len(self.mean) == self.channels == sum(s > 0 for s in self.scale)
        elif self.kind == "text":
            whole = isinstance(self.tokenizer, str) and len(self.text) in (1, 2)
        else:
            whole = self.kind in KINDS and bool(self.sample_rate or self.vocabulary)
        return bool(whole) and isinstance(self.length, int) and self.length > 0

    def __repr__(self) -> str:
        step = f"channels={self.channels}" if self.channels else f"vocabulary={self.vocabulary}"
        return f"SequencePreprocessing({self.kind!r}, length={self.length}, {step})"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def check_size(rows: int, values: int, flags: str) -> None:
    """Raises if `rows` examples of `values` numbers each are too many to hold."""
    if rows * values > MAX_VALUES:
        raise DataError(
            f"{rows:,} examples of {values:,} values are more than the {MAX_VALUES:,} that are "
            f"held in memory. Lower {flags}."
        )


def _texts(example: Any, width: int, row: int) -> list[str]:
    texts = list(example) if isinstance(example, tuple | list | np.ndarray) else [example]
    if len(texts) != width or not all(isinstance(text, str) for text in texts):
        wanted = "a string" if width == 1 else "a pair of strings"
        raise DataError(f"Example {row} is {shorten(repr(example))}, but must be {wanted}.")
    return [text.strip() for text in texts]
