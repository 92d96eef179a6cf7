"""`TextReader`: one text or a pair for each example, in a table or in a folder of `.txt` files."""

import csv
import dataclasses
import re
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from .. import tokens
from ..assembly import Examples, NewRows
from ..encoder_inputs import TextInputs
from ..errors import DataError, counted, lines, listing
from ..files.reading import about, content_suffix
from ..spelling import find_column, match_column, name_key, tidy
from ..tables import sources
from ..tables.formats.detect import name_columns, numbered_columns
from . import tokenizing
from .discovery import file_to_score
from .labelled_files import LabelledFileReader, read_lines
from .options import SequenceOptions
from .preprocessing import SequencePreprocessing
from .text_columns import as_text, choose_columns, read_text_folder


class TextReader(LabelledFileReader):
    """Examples are tuples of one or two strings."""

    noun = "text"
    most_steps = 512

    def read(self, source: Path, split: str | None) -> Examples:
        if split == "train":
            return self._read_first(source)
        if split is None:
            return self._read_to_predict(file_to_score(source))
        frame, _ = self._read_like_first(source, keep_ragged=False)
        target = str(self.fitted.target)
        with about(source, self.notes) as found:
            if match_column(target, frame.columns) is None:
                raise DataError(
                    f"It has no column {target!r}, and a {split} needs the target. Add it, or "
                    "name only the training file, to hold out a share of that."
                )
            found.append(f"Read {counted(len(frame), 'row')} for the {split} split.")
            return Examples(source, _texts(frame, self.fitted.text, found), frame[target], frame)

    def _read_to_predict(self, path: Path) -> Examples:
        fitted = self.fitted
        plain = None if path.is_dir() else self._one_text_a_line(path)
        if plain is not None:
            wanted = (*fitted.identifiers, *self.request.keep)
            kept = [name for name in wanted if match_column(name, fitted.text)]
            return Examples(path, plain, identifiers=dict.fromkeys(kept, plain))
        frame, readable = self._read_like_first(path, keep_ragged=True)
        with about(path, self.notes) as found:
            raw = _texts(frame[readable], fitted.text, found)
        labels = as_text(frame[fitted.target][readable]) if fitted.target in frame else None
        identifiers = self.identifiers_in(frame)
        return Examples(path, raw, labels, identifiers=identifiers, readable=readable)

    def _read_first(self, path: Path) -> Examples:
        request, frame = self.request, self.request.table.frame
        with about(path, self.notes) as found:
            text, target, identifiers = choose_columns(
                frame, request.sequence_options, request.table.target, found
            )
            examples = _texts(frame, text, found)
        self.fitted = SequencePreprocessing(
            "text",
            self.earlier.length if self.earlier else 1,
            special_tokens=tokens.SPECIAL_TOKENS,
            target=target,
            ragged=True,
            text=text,
            pairs=request.pairs if len(text) == 2 else "joined",
            columns=tuple(frame.columns),
            identifiers=identifiers,
        )
        return Examples(path, examples, frame[target], frame.drop(columns=[*text]))

    def _read_like_first(self, path: Path, keep_ragged: bool) -> tuple[pd.DataFrame, np.ndarray]:
        """A later table under the first one's column names, and which of its rows are readable."""
        columns, text, options = self.fitted.columns, self.fitted.text, self.options
        if path.is_dir():
            frame = read_text_folder(path, options, self.notes)
            return frame, np.ones(len(frame), bool)
        table = sources.read_source(path, "", text, options, said := list[str](), keep_ragged)
        frame, named = table.frame, name_columns(table.frame, [])
        if named and all(match_column(name, frame.columns) for name in text):
            self.notes += said
            names = {match_column(name, frame.columns): name for name in columns}
            return frame.rename(columns=names), table.readable
        numbered = columns == numbered_columns(len(columns))
        if named and numbered and options.header == "auto":
            # A few rows of text always look like a header, and the training file had none.
            options = dataclasses.replace(options, header="no")
            table = sources.read_source(path, "", [], options, said := list[str](), keep_ragged)
        self.notes += said
        with about(path, self.notes) as found:
            if named and not numbered:
                raise DataError(
                    f"Training read its text from {listing(text)}, but the columns here are "
                    f"{listing(frame.columns, 60)}. Rename them, or give --header no if it has "
                    "none."
                )
            sources.match_columns(table.frame, columns, self.fitted.target, found, fewest=text)
        return table.frame, table.readable

    def _one_text_a_line(self, path: Path) -> list[str] | None:
        """The texts of a file with one on each line, whose commas are no separators; else None."""
        fitted, options, notes = self.fitted, self.options, self.notes
        suffix = content_suffix(path)
        if len(fitted.text) > 1 or options.separator or suffix not in ("", ".txt", ".csv", ".tsv"):
            return None
        found: list[str] = []
        rows, blank = read_lines(path, options, found)
        first = [cell.strip('" ') for cell in re.split("[\t,;|]", rows.iloc[0])]
        named = name_key(fitted.text[0]) in map(name_key, first)
        labelled = any(self.could_be_label(cell) for cell in first)
        marked = rows.str.contains("[\t;|]" if suffix == ".csv" else "\t").mean() > 0.5
        if marked or (len(first) > 1 and (named or labelled)):
            return None
        examples = rows.tolist()
        if suffix == ".csv":
            try:
                records = list(csv.reader((f"{row}\n" for row in examples), strict=True))
            except csv.Error:
                return None
            if not named and any(len(record) > 1 for record in records):
                return None
            examples = [",".join(record) for record in records]  # in one column, a comma is text
        skip = options.header == "yes" or (named and options.header == "auto")
        header = "line 1 is the header" if skip else "there is no header (--header overrides this)"
        notes += found
        notes.append(
            f"{path.name}: Read {counted(len(examples) - skip, 'text')}, one a line; {header}."
        )
        if blank:
            notes.append(f"{path.name}: Skipped the empty {lines(blank)}.")
        return examples[skip:]

    def content(self, example: tuple[str, ...]) -> str:
        """Texts are copies up to case and spacing."""
        return "\n".join(tidy(text).casefold() for text in example)

    def fit_inputs(self, examples: list[tuple[str, ...]]) -> SequencePreprocessing:
        options = self.request.sequence_options
        if (encoder := self.request.pretrained) is not None:
            return self._for_encoder(cast(TextInputs, encoder.inputs()))
        if self.earlier is not None and self.earlier.marks:
            raise DataError("The earlier run had a --pretrained encoder; give that one here too.")
        if self.earlier is not None:
            tokenizer, origin = str(self.earlier.tokenizer), "the earlier run's"
            if options.tokenizer and tokenizing.read_tokenizer(options.tokenizer) != tokenizer:
                raise DataError(
                    "--tokenizer is not the earlier run's, whose ids must stay; omit it."
                )
        elif options.tokenizer is not None:
            tokenizer, origin = tokenizing.read_tokenizer(options.tokenizer), options.tokenizer
        else:
            corpus = [cell.strip() for row in examples for cell in row]
            tokenizer = tokenizing.train_tokenizer(corpus, options.vocabulary_size)
            origin = "trained on the training rows (--tokenizer gives another)"
        vocabulary = tokenizing.vocabulary_of(tokenizer)
        self.notes.append(f"The tokenizer, of {vocabulary:,} ids, is {origin}.")
        return dataclasses.replace(self.fitted, vocabulary=vocabulary, tokenizer=tokenizer)

    def _for_encoder(self, inputs: TextInputs) -> SequencePreprocessing:
        options = self.request.sequence_options
        if options.tokenizer or options.vocabulary_size != SequenceOptions.vocabulary_size:
            raise DataError(
                "--pretrained brings its own tokenizer; leave out --tokenizer and "
                "--vocabulary-size."
            )
        if (options.max_length or 0) > inputs.length:
            raise DataError(f"The encoder reads {inputs.length} tokens; give no more --max-length.")
        self.most_steps = inputs.length
        self.notes.append("The tokenizer is the encoder's own.")
        return dataclasses.replace(
            self.fitted,
            vocabulary=tokenizing.vocabulary_of(inputs.tokenizer) - tokens.SPECIAL_TOKENS,
            special_tokens=0,
            tokenizer=inputs.tokenizer,
            pairs="joined",
            marks=inputs.marks,
        )

    def read_new(self) -> list[NewRows]:
        data, keep, fitted = self.request.path, self.request.keep, self.fitted
        if isinstance(data, pd.DataFrame):
            data = data.rename(columns=str)
            names = [match_column(name, data.columns) for name in fitted.identifiers]
            names += [find_column(name, data.columns, "--keep") for name in keep]
            labels = data.get(match_column(str(fitted.target), data.columns))
            identifiers = {name: data[name] for name in names if name}
            return [NewRows(fitted.transform(data, notes=self.notes), identifiers, labels)]
        (rows,) = super().read_new()
        if missing := [name for name in keep if name not in rows.identifiers]:
            raise DataError(f"--keep names {listing(missing)}, but {data} has no such column.")
        return [rows]


def _texts(frame: pd.DataFrame, text: tuple[str, ...], notes: list[str]) -> list[tuple[str, ...]]:
    """The one or two texts of each row."""
    for name in text:
        if (empty := as_text(frame[name]).str.strip() == "").any():
            notes.append(f"Column {name!r} is empty on {lines(frame.index[empty].tolist())}.")
    return list(zip(*(as_text(frame[name]).tolist() for name in text), strict=True))
