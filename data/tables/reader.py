"""`TableReader`: a table file or a DataFrame, and perhaps further ones to test or pre-train on."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..assembly import Chosen, Examples, NewRows, Part, Parts
from ..encoder_inputs import TextEmbedder
from ..errors import DataError, counted, listing
from ..files.reading import about
from ..labels import Labels
from ..spelling import (
    IDENTIFIER_NAME,
    ROW_WEIGHTS,
    Target,
    find_column,
    match_column,
    real_spellings,
    target_columns,
)
from ..split import Batch
from ..splitting import SAME_DATA, RowsBySplit
from . import row_weights, sources, targets
from .column_reader import ColumnReader, Rule, first_in_group
from .columns.cell_parsing import category_keys, locate
from .copies import column_digests, joined, key_columns
from .features import EncodedTable
from .formats.frames import cell_text
from .formats.rows import Table
from .label_lists import refuse_lists
from .leaks import without_leaks
from .notes import describe_columns
from .preprocessing import TablePreprocessing
from .target_column import fit_target, note_skipped
from .units import is_identifier


class TableReader(ColumnReader):
    """Reads tables as DataFrames. A request with a `pool` also keeps the unlabelled rows."""

    preprocessing = TablePreprocessing
    has_own_pool = True
    fitted: TablePreprocessing
    target: Target | None
    weight: str | None  # the training table's column of row weights
    _first: Table
    _labelled: pd.DataFrame  # the rows of the first table that have a label
    _unlabelled: list[Table]
    _encoded: dict[str, EncodedTable]  # the labelled rows of each part

    def check_request(self) -> None:
        path = self.request.path
        if self.options.image_size is not None:
            raise DataError("--image-size is for folders of image files, not tables; leave it out.")
        if self.request.earlier is not self.earlier:
            raise DataError("The earlier run was trained on images, but --data is a table.")
        if isinstance(path, Path) and ".ts" in path.suffixes and not path.is_dir():
            raise DataError(f"{path} holds time series; use train-sequence, or load_sequences.")
        if self.request.pool is not None and self.options.weight is not None:
            raise DataError(
                "Pre-training and its comparison count all rows alike, so --weight is for "
                f"train-supervised. To leave the column out, use --ignore {self.options.weight}."
            )
        if self.earlier is not None and self._embedder is not None:
            if (self.fitted.encoder or {}).get("digest") != self._embedder.record["digest"]:
                raise DataError(
                    "The table is encoded as in the earlier run, which had not this --pretrained "
                    "encoder. Leave it out."
                )
            self.earlier = self.fitted = dataclasses.replace(self.fitted, embedder=self._embedder)
        if self.earlier is not None:
            self._not_missing(*real_spellings(self.fitted.classes or self.fitted.labels or ()))

    @functools.cached_property
    def _embedder(self) -> TextEmbedder | None:
        return self.request.pretrained.text_embedder() if self.request.pretrained else None

    def _not_missing(self, *spellings: str) -> None:
        real = (*self.options.not_missing, *spellings)
        self.options = dataclasses.replace(self.options, not_missing=real)

    def find_splits(self) -> dict[str, Any]:
        """Only `train`. To save memory, `find_copies` reads a test file after the fit."""
        return {"train": self.request.path}

    def read(self, source: Any, split: str | None) -> Examples:
        if split == "train":
            return self._read_first(source)
        table = sources.read_another(source, "test_data", self._first, self.options, self.notes)
        with about(table.source, self.notes) as found:
            fix = "Add it, or leave out --test-data to hold out a share of the training file."
            target = targets.matched(self.target or (), list(table.frame.columns), "a test", fix)
            found.append(f"Read {counted(len(table.frame), 'row')} to test on.")
        return Examples(
            table.source, table.frame, targets.cells_of(table.frame, target), table.frame
        )

    def _read_first(self, source: sources.Source) -> Examples:
        request = self.request
        self._first = table = sources.read_first(source, request.target, self.options, self.notes)
        self._not_missing(*table.not_missing)
        frame, self.target, self.weight, self._unlabelled = table.frame, None, None, []
        is_given = request.target is not None or request.test_path is not None
        if is_given or request.pool is None or request.needs_target:
            with about(table.source, self.notes) as found:
                hint = "" if table.named else " If the first row names them, add --header yes."
                self.find_target(list(frame.columns), frame.shape[1], found, hint)
        labels = None if self.target is None else targets.cells_of(frame, self.target)
        return Examples(table.source, frame, labels, frame)

    def find_target(self, columns: list[str], own: int, notes: list[str], hint: str = "") -> None:
        """Sets `weight` and `target`, which by default is the last of the first `own` columns."""
        given = self.request.target
        try:
            self.weight = row_weights.find_weight(columns, self.options)
            if given is not None:
                self.target = targets.find_target(given, columns)
        except DataError as error:
            raise DataError(f"{error}{hint}") from None
        if given is None:
            self.target = [columns[0], *(name for name in columns[:own] if name != self.weight)][-1]
            but = " but the weight" * (columns[own - 1] == self.weight)
            notes.append(f"No --target was given, so it is the last column{but}, {self.target!r}.")
        if self.weight in target_columns(self.target):
            raise DataError(f"--weight names the target, {self.weight!r}; name another column.")

    def weight_among(self, columns: Iterable[str], notes: list[str]) -> str | None:
        """A table's name for the weight. A held-out table may lack it, and is then unweighted."""
        if self.weight is None:
            return None
        if (name := match_column(self.weight, columns)) is None:
            notes.append(f"Warning: it has no column {self.weight!r}, so its rows count alike.")
        return name

    def _weighted(self, labels: Labels, examples: Examples, notes: list[str]) -> Labels:
        note_skipped(examples.labels, labels.keep, notes)
        if (name := self.weight_among(examples.raw.columns, notes)) is None:
            return (
                labels._replace(weights=np.ones(len(labels.values), np.float32))
                if self.weight
                else labels
            )
        weights = row_weights.read_weights(examples.raw, name, labels.keep, self.options, notes)
        return row_weights.described(labels._replace(weights=weights), name, notes)

    def encode_labels(self, examples: Examples, split: str, train: Part) -> Labels | None:
        with about(examples.source, self.notes) as found:
            frame, target = examples.raw, examples.labels.name
            labels = targets.read(frame, target, train.labels, self.options, found)
            return self._weighted(labels, examples, found)

    def fit_labels(self, train: Examples) -> Labels:
        if (pool := self.request.pool) is None:
            with about(train.source, self.notes) as found:
                labels = targets.fit(train.raw, train.labels.name, self.options, found)
                labels = self._weighted(labels, train, found)
        else:
            labels = self._pool_labels(train)
        for source in pool or ():
            table = sources.read_another(
                source, "unlabelled", self._first, self.options, self.notes, self.target
            )
            self._unlabelled.append(table)
            rows = counted(len(table.frame), "row")
            self.notes.append(f"{table.source.name}: Read {rows} as unlabelled.")
        self._labelled = train.raw if labels.keep.all() else train.raw[labels.keep]
        return labels

    def _pool_labels(self, train: Examples) -> Labels:
        """For pre-training, where rows without a label are kept, and there may be no labels."""
        if self.target is None:
            return Labels.absent(len(train.raw))
        with about(train.source, self.notes) as found:
            if not isinstance(self.target, str):
                raise DataError(
                    f"Pre-training takes one target, not {listing(self.target)}. Name one with "
                    "--target, and --ignore the others."
                )
            refuse_lists(train.labels, self.options, "pre-training")
            if (category_keys(train.labels, real_spellings(self.options.not_missing)) == "").all():
                found.append(f"The target {self.target!r} is empty, so all rows are unlabelled.")
                return Labels.absent(len(train.raw))
            labels = fit_target(train.raw, self.target, self.options, found)
            if not labels.keep.all():
                found.append(f"Unlabelled: {locate(train.labels, ~labels.keep)}.")
                self._unlabelled.append(self._first._replace(frame=train.raw[~labels.keep]))
        return labels

    def columns_of(self, part: Part) -> pd.DataFrame:
        return self._labelled if part.split == "train" else super().columns_of(part)

    def split_and_fit(self, parts: Parts) -> RowsBySplit:
        """Splits and fits; and if that reveals copies, does both again with the copies together.

        Copies cannot be found sooner: they are equal in the columns in use, which the fit decides.
        """

        def attempt(copies: np.ndarray | None) -> tuple[RowsBySplit, list[str]]:
            notes: list[str] = []
            drawn = self.request.rows or self.divide(parts, copies, notes)
            self.fit(parts, drawn, notes)
            return drawn, notes

        drawn, notes = attempt(None)
        if (keys := parts["train"].keys) is not None and len(pd.unique(keys)) < len(keys):
            by_order = self.rule.guessed and self.rule.times is not None
            if by_order and _holds_out_only_copies(keys, drawn):
                self.rule = Rule()
                self.notes.append(
                    f"{parts['train'].examples.source.name}: The latest rows only repeat earlier "
                    "ones, so the split is random after all."
                )
            if self.rule.columns is None:
                drawn, notes = attempt(keys)
        self.notes += notes
        self.find_copies(parts)
        return drawn

    def fit(self, parts: Parts, drawn: RowsBySplit, notes: list[str]) -> None:
        """Fits the preprocessing, encodes the training file, and sets the `keys` of its rows."""
        train, later = parts["train"], list[str]()
        frame, labels = self.columns_of(train), train.labels
        with about(train.examples.source, notes) as found:
            if self.earlier is None:
                others = [table.frame for table in self._unlabelled]
                rows = sources.stacked(frame.iloc[drawn["train"]], others)
                self.fitted = self.fit_afresh(rows, labels, found)
                del rows
            else:
                self.fitted = self.reuse_earlier(labels, found)
            table = self.fitted.encode(frame, notes=later)
            if labels.present:
                # Leaking columns are dropped, and the test rows must have no say in that.
                seen = np.concatenate([rows for name, rows in drawn.items() if name != "test"])
                options = None if self.earlier else self.options
                self.fitted, table = without_leaks(
                    self.fitted, table, seen, labels.values, options, later, self.rule.units
                )
                train.keys = _copy_keys([table], labels.values, later)
            found += [*(() if self.earlier else describe_columns(self.fitted, frame)), *later]
        self._encoded = {"train": table}

    def fit_afresh(
        self, rows: pd.DataFrame, labels: Labels, notes: list[str]
    ) -> TablePreprocessing:
        options, (unit, groups, *_) = self.options, self.rule
        if unit is not None and groups is not None and is_identifier(unit):
            options = dataclasses.replace(options, group_by=unit.columns[0])  # so it is no feature
        fitted = TablePreprocessing.fit(
            rows,
            target_columns(self.target) or None,
            classes=labels.classes,
            options=options,
            notes=notes,
            embedder=self._embedder,
        )
        return dataclasses.replace(fitted, labels=labels.names)

    def reuse_earlier(self, labels: Labels, notes: list[str]) -> TablePreprocessing:
        earlier, roles = self.earlier, dict.fromkeys(target_columns(self.target), "target")
        for name, role in (roles | ({self.weight: "weight"} if self.weight else {})).items():
            if match_column(name, earlier.column_slices):
                raise DataError(
                    f"The {role} {name!r} is an input of the earlier run. Name another, or make "
                    f"that run again with --ignore {name}."
                )
        notes.append(f"Encoded as in the earlier run: {listing(earlier.column_slices)}.")
        ignored = earlier.ignored | ({earlier.weight: "as asked"} if earlier.weight else {})
        if self.weight:
            ignored[self.weight] = ROW_WEIGHTS
        elif earlier.weight and self.request.pool is None:
            notes.append(f"That run had --weight {earlier.weight}, but here all rows count alike.")
        return dataclasses.replace(
            earlier,
            ignored=ignored,
            target=self.target,
            classes=labels.classes,
            labels=labels.names,
        )

    def find_copies(self, parts: Parts) -> None:
        """Reads and encodes a test file, and sets `keys` that compare across both files."""
        if self.request.test_path is None or not parts["train"].labels.present:
            return
        examples = self.read(self.request.test_path, "test")
        labels = self.encode_labels(examples, "test", parts["train"])
        assert labels is not None
        parts["test"] = test = Part("test", examples, labels)
        self.keep_apart(test)
        with about(test.examples.source, self.notes) as found:
            rows, check = self.columns_of(test), not self.options.extrapolate
            self._encoded["test"] = self.fitted.encode(rows, notes=found, check=check)
        keys = _copy_keys([*self._encoded.values()], _targets(parts.values()), [])
        own = len(self._encoded["train"])
        parts["train"].keys, test.keys = (None, None) if keys is None else (keys[:own], keys[own:])

    def encode(self, chosen: Chosen) -> dict[str, Batch]:
        splits = {
            name: {"features": self._encoded[part.split].take(rows)}
            for name, (part, rows) in chosen.items()
        }
        pooled = []
        for table in self._unlabelled:
            with about(table.source, self.notes) as found:
                frame = table.frame
                if "test" in chosen:
                    frame = frame[~self._shares_with_test(frame, chosen, found)]
                if len(frame):
                    pooled.append(self.fitted.encode(frame, notes=found).widen())
        return splits | ({"unlabelled": {"features": np.concatenate(pooled)}} if pooled else {})

    def _shares_with_test(
        self, frame: pd.DataFrame, chosen: Chosen, notes: list[str]
    ) -> np.ndarray:
        """Bool `[rows]`: which unlabelled rows copy a test row, or are in its group."""
        train, (part, test) = chosen["train"].part, chosen["test"]
        own, is_drawn = len(train.labels.values), part is train
        whole = joined([*self._encoded.values(), self.fitted.encode(frame, notes=[])])
        shared = np.zeros(len(frame), bool)
        target = _targets([train] if is_drawn else [train, part])
        if (told := key_columns(whole, own, target, [])) is not None:
            keys = told[1]
            shared = np.isin(keys[len(keys) - len(frame) :], keys[test if is_drawn else own + test])
        if self.rule.columns is not None and self.rule.groups is not None and is_drawn:
            shared |= first_in_group(self.rule.columns.iloc[test], frame) >= 0
        if shared.any():
            count = counted(int(shared.sum()), "unlabelled row")
            notes.append(f"Left out {count} that copy a test row or share its group.")
        return shared

    def describe(self, parts: Parts, chosen: Chosen) -> dict[str, Any]:
        columns = self.fitted.columns
        entries = super().describe(parts, chosen) | {
            "numeric": [column.name for column in columns if column.kind in ("numeric", "date")],
            "categorical": [column.name for column in columns if column.kind == "categorical"],
            "ignored": list(self.fitted.ignored),
        }
        if self.fitted.encoder:
            entries["text"] = [column.name for column in columns if column.kind == "text"]
        if parts["train"].labels.values.ndim > 1 and self.request.pool is None:
            entries["labels" if self.fitted.labels else "targets"] = list(self.fitted.output_names)
        return entries if self.request.pool is None else entries | {"rows": len(self._first.frame)}

    def given_sources(self, parts: Parts) -> dict[str, object]:
        if self.request.test_path is not None and self.options.sets_share("test"):
            self.notes.append("Warning: --test-share has no effect, since --test-data is the test.")
        return {}  # the test file has notes of its own

    def read_new(self) -> Iterator[NewRows]:
        path, known = self.request.path, list(self.fitted.column_slices)
        yield self.new_rows(
            sources.read_source(path, "data", known, self.options, self.notes, True)
        )

    def new_rows(self, table: Table) -> NewRows:
        """The features, identifiers and any labels of a table to predict for."""
        fitted, options, frame, readable = self.fitted, self.options, table.frame, table.readable
        with about(table.source, self.notes) as found:
            sources.name_as_in_training(frame, fitted, found)
            wanted = [name for name, why in fitted.ignored.items() if why == "identifier"]
            names = [match_column(name, frame.columns) for name in wanted]
            own = {name: match_column(name, frame.columns) for name in fitted.target_columns}
            names += [
                n for n in frame.columns if IDENTIFIER_NAME.search(n) and n not in own.values()
            ]
            names += [find_column(name, frame.columns, "--keep") for name in self.request.keep]
            identifiers, frame = {name: frame[name] for name in names if name}, frame[readable]
            del table  # frees the frame that has the ragged rows
            encoded = fitted.encode(
                frame, notes=found, options=options, check=not options.extrapolate
            )
            labels = _labels_of(frame, own, fitted)
            weights = {} if labels is None else self._new_weights(frame, labels, found)
        return NewRows({"features": encoded.take()} | weights, identifiers, labels, readable)

    def _new_weights(self, frame: pd.DataFrame, labels: Any, notes: list[str]) -> Batch:
        """`sample_weight` for the metrics of new rows; NaN in every row if it cannot be read."""
        if self.fitted.weight is None:
            return {}
        if (name := match_column(self.fitted.weight, frame.columns)) is None:
            notes.append(f"It has no column {self.fitted.weight!r}, so any metrics are unweighted.")
            return {}
        columns = (column for _, column in pd.DataFrame(labels).items())
        filled = np.any([category_keys(column) != "" for column in columns], axis=0)
        needed = filled | (category_keys(frame[name]) != "")
        weights = np.zeros(len(frame), np.float32)
        try:
            weights[needed] = row_weights.read_weights(frame, name, needed, self.options, notes)
        except DataError as error:  # the predictions are still useful
            notes.append(f"There are no metrics. {error}")
            weights[:] = np.nan
        return {"sample_weight": weights}


def _labels_of(frame: pd.DataFrame, own: dict[str, str | None], fitted: TablePreprocessing) -> Any:
    """The target's cells in a table to predict for, which has it under its `own` names, or None."""
    cells = {name: frame[source] for name, source in own.items() if source}
    if fitted.labels and not cells:  # equally long lists of numbers were spread over columns
        spread = frame.filter(regex=rf"^{re.escape(str(fitted.target))}\.\d+$")
        if spread.shape[1]:
            lists = ([*map(cell_text, row[~np.isnan(row)])] for row in spread.to_numpy(float))
            return pd.Series(
                [cell_text(some) if some else "" for some in lists], frame.index, "str"
            )
    if not cells:
        return None
    if len(own) > 1:
        return pd.DataFrame(cells).reindex(columns=list(own))
    (labels,) = cells.values()
    predicts_percent = fitted.format == 1 and not fitted.classes  # 5 for 5%, and not 0.05
    return labels.str.replace("%", "") if predicts_percent and labels.dtype == "str" else labels


def _holds_out_only_copies(keys: np.ndarray, drawn: RowsBySplit) -> bool:
    """Whether some held-out split has nothing but copies of training rows. `keys` are `[rows]`."""
    held_out = (keys[rows] for name, rows in drawn.items() if name != "train")
    return any(np.isin(some, keys[drawn["train"]]).all() for some in held_out)


def _targets(parts: Iterable[Part]) -> np.ndarray:
    return np.concatenate([part.labels.values for part in parts])


def _copy_keys(
    tables: list[EncodedTable], target: np.ndarray, notes: list[str]
) -> np.ndarray | None:
    """A key for each row of the tables in turn, equal for copies. See `key_columns` for None."""
    table, own = joined(tables), len(tables[0])
    if (found := key_columns(table, own, target, notes)) is not None:
        return found[1]
    keys = column_digests(table, range(len(table.values)))
    if np.array_equal(keys[:own], keys[own:]):
        raise DataError(SAME_DATA)
    return None
