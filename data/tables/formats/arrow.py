"""Parquet and Feather files, and Arrow tables in memory."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq

from ...errors import DataError, shorten
from ...files import reading
from ...loaders.unlabelled import NO_LABEL
from . import limits
from .frames import from_frame

TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
DELTA_BATCH_ROWS = 1024


def read_arrow(content: bytes, known_names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """The table in a Parquet or Feather file, with its rows numbered from 1."""
    with _reporting_damage():
        table = _parquet(content) if content.startswith(b"PAR1") else _feather(content)
    return _as_frame(table, known_names, notes)


def from_arrow(table: pa.Table, known_names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """`table` as `read_arrow` would read it from a file."""
    return _as_frame(_within_limits(table.to_batches(), table.schema), known_names, notes)


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"it is truncated or damaged ({shorten(str(error), 200)}). Download or write it again."
        ) from error


def _as_frame(table: pa.Table, known_names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    with _reporting_damage():
        table = _unlabelled_as_null(table)
        frame = table.to_pandas(types_mapper=_nullable_integers, maps_as_pydicts="lossy")
        described = (table.schema.pandas_metadata or {}).get("columns", [])
        declared = [c["name"] for c in described if c["pandas_type"] == "categorical"]
    # Parquet keeps categories of numbers as plain numbers.
    frame = frame.astype({name: "category" for name in declared if name in frame.columns})
    return from_frame(frame, known_names, notes).set_axis(pd.RangeIndex(1, len(frame) + 1))


def _unlabelled_as_null(table: pa.Table) -> pa.Table:
    """Replaces -1, which means no label, in the columns that Hugging Face calls `ClassLabel`."""
    declared = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    kinds = (declared.get("info") or {}).get("features") or {}
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if pa.types.is_signed_integer(column.type) and "ClassLabel" in str(kinds.get(name)):
            gaps = pc.if_else(pc.equal(column, NO_LABEL), None, column)
            table = table.set_column(index, table.field(index), gaps)
    return table


def _nullable_integers(kind: pa.DataType) -> pd.Int64Dtype | None:
    """With one null, pandas would make floats of integers: label 1.0, and rounded identifiers."""
    return pd.Int64Dtype() if pa.types.is_signed_integer(kind) else None


def _parquet(content: bytes) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(content))
    schema, metadata = file.schema_arrow, file.metadata
    limits.check_shape(metadata.num_rows, metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    values = sum(chunk.num_values for chunk in chunks)
    _check_size(max(8 * values, sum(group.total_byte_size for group in groups)))
    # Text is read as dictionaries, so that one long value repeated in every row can be measured
    # before it is expanded. Arrow cannot do that for delta encodings, which go batch by batch.
    delta = {chunk.path_in_schema for chunk in chunks if "DELTA" in str(chunk.encodings)}
    text = [field.name for field in schema if field.type in TEXT and field.name not in delta]
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=text)
    if delta:
        return _within_limits(file.iter_batches(DELTA_BATCH_ROWS), file.schema_arrow).cast(schema)
    table = file.read()
    _check_size(sum(_expanded_size(column.chunks) for column in table.columns))
    return table.cast(schema)


def _feather(content: bytes) -> pa.Table:
    if content.startswith(b"FEA1"):  # version 1 has no compression, so it cannot grow
        return pyarrow.feather.read_table(pa.BufferReader(content))
    if content.startswith(b"ARROW1"):
        file = pa.ipc.open_file(content)
        return _within_limits(map(file.get_batch, range(file.num_record_batches)), file.schema)
    stream = pa.ipc.open_stream(content)
    return _within_limits(stream, stream.schema)


def _within_limits(source: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """Collects the batches of `source`, and stops at the first that passes a limit."""
    batches, rows, size = [], 0, 0
    for batch in source:
        limits.check_shape(rows := rows + batch.num_rows, batch.num_columns)
        _check_size(size := size + _expanded_size(batch.columns))
        batches.append(batch)
    return pa.Table.from_batches(batches, schema)


def _expanded_size(arrays: Iterable[pa.Array]) -> int:
    """The bytes that `arrays` take once their dictionaries of text are expanded."""
    size = 0
    for array in arrays:
        size += array.nbytes
        if pa.types.is_dictionary(array.type) and array.type.value_type in TEXT:
            size += pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return size


def _check_size(size: int) -> None:
    if size > reading.MAX_BYTES:
        raise reading.too_large("it")
