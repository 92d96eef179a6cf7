"""`GeneratedReader`: the tasks whose examples are made from a seed, and files of such examples."""

from pathlib import Path
from typing import Any

import numpy as np

from ..assembly import Examples, NewRows, Part, Parts, Selection
from ..errors import DataError, counted
from ..labels import Labels
from ..split import SPLIT_ORDER, Batch
from ..splitting import check_seed
from .options import KINDS
from .preprocessing import SequencePreprocessing, check_size
from .reader import GENERATORS, SequenceReader


class GeneratedReader(SequenceReader):
    """A split's source is its number of rows, and its examples are finished arrays."""

    def find_splits(self) -> dict[str, int]:
        kind, options, earlier = self.request.kind, self.request.sequence_options, self.earlier
        check_seed(self.request.seed)
        task = GENERATORS[kind]
        length = options.length or (earlier.length if earlier else task.LENGTH)
        if earlier is not None and length != earlier.length:
            raise DataError(
                f"--length is {length}, but the earlier run had {earlier.length}; omit it."
            )
        if length < task.LEAST_LENGTH:
            raise DataError(f"--length is {length}, but {kind} needs at least {task.LEAST_LENGTH}.")
        examples = options.examples or task.EXAMPLES
        check_size(examples, length, "--examples or --length")
        self.fitted = SequencePreprocessing(
            kind,
            length,
            vocabulary=task.VOCABULARY,
            special_tokens=task.SPECIAL_TOKENS,
            target="label",
            classes=task.CLASSES,
            ragged=task.RAGGED,
        )
        size = "up to " * task.RAGGED + counted(length, "token")
        self.notes.append(f"Generated {KINDS[kind].noun} of {size}.")
        held_out = min(task.HELD_OUT, -(-examples // 10))
        return {"train": examples, "validation": held_out, "test": held_out}

    def read(self, source: Any, split: str | None) -> Examples:
        if split is None:
            return self._read_file(source)
        kind, stream = self.request.kind, [self.request.seed, SPLIT_ORDER.index(split)]
        arrays = GENERATORS[kind].generate(
            source, self.fitted.length, np.random.default_rng(stream)
        )
        return Examples(Path(kind), arrays, arrays.pop("target"))

    def _read_file(self, path: Path) -> Examples:
        """A ListOps expression or a parity vector on each line, and perhaps a tab and its label."""
        from .labelled_files import read_lines  # imports pandas, which is slow

        fitted, examples, labels = self.fitted, list[Any](), list[str]()
        for number, line in read_lines(path, self.options, self.notes)[0].items():
            source, _, label = line.partition("\t")
            if not examples and source.isalpha():
                self.notes.append(f"{path.name}: Line {number} is the header.")
                continue
            try:
                examples.append(GENERATORS[fitted.kind].parse(source))
                fitted.encode(fitted.prepare(examples[-1:]), [])  # so that an error has its line
            except ValueError as error:
                cause = str(error).replace("Example 0", "It")
                raise DataError(f"{path}: line {number} cannot be read. {cause}") from None
            labels.append(label)
        return Examples(path, examples, labels)

    def fit_labels(self, train: Examples) -> Labels:
        return Labels.of_all(train.labels, self.fitted.classes)

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels:
        return self.fit_labels(examples)

    def examples_of(self, some: Selection) -> Batch:
        return some.part.examples.raw  # every split is generated whole, so none is drawn

    def fit_inputs(self, examples: Batch) -> SequencePreprocessing:
        return self.fitted

    def padded(self, raw: dict[str, Batch]) -> dict[str, Batch]:
        self._truncated = dict.fromkeys(raw, 0)
        return raw

    def given_sources(self, parts: Parts) -> dict[str, object]:
        return {}

    def read_new(self) -> list[NewRows]:
        if not self.request.built_in:
            return super().read_new()
        new = self.read(GENERATORS[self.request.kind].HELD_OUT, "test")
        rows = counted(len(new.labels), "example")
        self.notes.append(f"Generated {rows}, as for the test split of seed 0.")
        return [NewRows(new.raw, {}, new.labels.astype(str).astype(object))]
