"""`SequenceReader`: what the readers of all kinds of sequences share, such as padding."""

import abc
import dataclasses
from typing import Any, Literal

import numpy as np

from ..assembly import Chosen, NewRows, Parts, Reader, Request, Selection
from ..errors import DataError
from ..files.reading import about
from ..split import Batch
from ..splitting import RowsBySplit
from . import listops, parity
from .options import KINDS, SequenceOptions
from .preprocessing import Kind, SequencePreprocessing
from .series_arrays import Layout

BUILT_IN: dict[str, Kind] = {"digits": "pixels", "listops": "listops", "parity": "parity"}
GENERATORS = {"listops": listops, "parity": parity}
OUTLIER = 1.5  # an example is cut if it is this many times as long as 99% of them
SHORT = 64  # no example of up to this length is an outlier


@dataclasses.dataclass(frozen=True)
class SequenceRequest(Request):
    """A `Request` with the further arguments of `load_sequences`."""

    kind: Kind = "text"
    sequence_options: SequenceOptions = SequenceOptions()  # noqa: RUF009 (frozen)
    pairs: Literal["joined", "apart"] = "joined"
    gaps: Literal["timesteps", "channel"] = "timesteps"
    table: Any = None  # the training table, as a `labelled_files.FirstTable`, if it was read


class SequenceReader(Reader):
    """A subclass's `read` and `fit_inputs` set `fitted`. This class adds its classes and length.

    Attributes:
        most_steps: The longest default length; None if the kind of data fixes the length.
    """

    preprocessing = SequencePreprocessing
    most_steps: int | None = None
    request: SequenceRequest
    fitted: SequencePreprocessing
    _truncated: dict[str, int]

    def check_request(self) -> None:
        request, earlier = self.request, self.request.earlier
        holds = f"holds {KINDS[request.kind].noun}"
        request.sequence_options.reject_unused(request.kind, f"{request.path} {holds}")
        if request.table is None:
            self.reject_target(holds)
        if earlier is not None and (self.earlier is None or self.earlier.kind != request.kind):
            was = KINDS[self.earlier.kind].noun if self.earlier else "other data"
            raise DataError(
                f"The earlier run was trained on {was}, but {request.path} {holds}; use one kind."
            )

    def shares(self, parts: Parts) -> dict[str, float]:
        if "test" not in parts:
            self.options.check_total_share()
        elif self.options.sets_share("test"):
            raise DataError("--test-share is for data without test files; leave it out.")
        return super().shares(parts)

    def examples_of(self, some: Selection) -> Any:
        raw = some.part.examples.raw
        return [raw[r] for r in some.positions] if isinstance(raw, list) else raw[some.positions]

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:
        train = Selection(parts["train"], drawn["train"])
        examples = self.examples_of(train)
        for part in self.pool.values():
            examples += self.examples_of(part.every_row())
        fitted = self.fit_inputs(examples)
        self.fitted = dataclasses.replace(fitted, classes=train.part.labels.classes)

    @abc.abstractmethod
    def fit_inputs(self, examples: Any) -> SequencePreprocessing:
        """The preprocessing with what the training `examples` decide: scales or a tokenizer."""

    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        try:
            return self.padded({name: self.examples_of(some) for name, some in chosen.items()})
        except DataError as error:
            why = " The data is encoded as in the earlier run (--warm-start), so it must be alike."
            raise DataError(f"{error}{why if self.earlier else ''}") from None

    def padded(self, raw: dict[str, Any]) -> dict[str, Batch]:
        """The arrays of each split's `raw` examples, all cut or padded to one length."""
        prepared = {name: self.fitted.prepare(examples) for name, examples in raw.items()}
        lengths = {name: self.fitted.encoder.measure(rows) for name, rows in prepared.items()}
        every = np.concatenate(list(lengths.values()))
        self.fitted = fitted = self._with_length(every)
        splits = {}
        for name, rows in prepared.items():
            splits[name] = fitted.encode(rows, found := list[str]())
            self.notes.extend(f"{name}: {note}" for note in found)
            if name == "test" and not (self.earlier or self.options.extrapolate):
                fitted.encoder.check_ranges(rows)
        if every.max() > fitted.length and not (fitted.marks and every.max() > self.most_steps):
            self.notes.append(f"--max-length {every.max()} would keep every example whole.")
        self._truncated = {name: int((n > fitted.length).sum()) for name, n in lengths.items()}
        return splits

    def _with_length(self, lengths: np.ndarray) -> SequencePreprocessing:
        """`fitted` for examples of the `lengths` `[rows]`."""
        fitted, asked = self.fitted, self.request.sequence_options.max_length
        longest = int(lengths.max())
        if self.most_steps is not None:
            length = fitted.length
            if asked or not self.earlier:
                usual = int(np.quantile(lengths, 0.99, method="lower"))
                default = usual if longest > max(OUTLIER * usual, SHORT) else longest
                length = min(longest, asked or min(default, self.most_steps))
            ragged = fitted.ragged or bool(lengths.min() < length)
            fitted = dataclasses.replace(fitted, length=length, ragged=ragged)
        if self.earlier:
            self.notes.append(f"Encoded as in the earlier run, to a length of {fitted.length:,}.")
        least = 2 if fitted.apart else 2 * len(fitted.text) + bool(fitted.marks)
        if fitted.length < min(least, longest):
            raise DataError(
                f"A length of {fitted.length} leaves no room for text beside the special tokens; "
                f"give a --max-length of at least {least}."
            )
        return fitted

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        fitted, layout = self.fitted, self.fitted.layout or Layout()
        used = (*fitted.text, fitted.target, *layout.value_columns, layout.time)
        wide = fitted.layout is not None and not layout.unit
        return super().describe(parts, chosen) | {
            "rows": sum(len(some.rows) for some in chosen.values()),
            "ignored": [name for name in fitted.columns if name not in used] * (not wide),
            "text": list(fitted.text),
            "sequence": fitted.kind,
            "length": fitted.length,
            "truncated": self._truncated,
        }

    def read_new(self) -> list[NewRows]:
        """All examples in one piece, with labels that are strings, empty where unknown."""
        new = self.read(self.request.path, None)
        with about(self.request.path, self.notes) as found:
            extrapolate = self.options.extrapolate
            inputs = self.fitted.transform(new.raw, notes=found, extrapolate=extrapolate)
        known = [] if new.labels is None else [str(label).strip() for label in new.labels]
        labels = np.array(known, object) if any(known) else None
        return [NewRows(inputs, new.identifiers or {}, labels, new.readable)]
