"""Parquet and Feather files."""

import json
from collections.abc import Iterable, Sequence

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
    try:
        table = _parquet(content) if content.startswith(b"PAR1") else _feather(content)
        table = _without_no_label(table)
        frame = table.to_pandas(types_mapper=_keeping_integers, maps_as_pydicts="lossy")
        described = (table.schema.pandas_metadata or {}).get("columns", [])
        declared = [
            column["name"] for column in described if column["pandas_type"] == "categorical"
        ]
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(
            f"it is truncated or damaged ({shorten(str(error), 200)}). Download or write it again."
        ) from error
    # Parquet keeps categories of numbers as plain numbers.
    frame = frame.astype({name: "category" for name in declared if name in frame.columns})
    frame = from_frame(frame, known_names, notes)
    return frame.set_axis(pd.RangeIndex(1, len(frame) + 1))


def _without_no_label(table: pa.Table) -> pa.Table:
    """With gaps for -1 in the columns that Hugging Face declares as a `ClassLabel`."""
    declared = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    kinds = (declared.get("info") or {}).get("features") or {}
    for index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        if pa.types.is_signed_integer(column.type) and "ClassLabel" in str(kinds.get(name)):
            gaps = pc.if_else(pc.equal(column, NO_LABEL), None, column)
            table = table.set_column(index, table.field(index), gaps)
    return table


def _keeping_integers(kind: pa.DataType) -> pd.Int64Dtype | None:
    """One gap would otherwise turn labels into 1.0, and round long identifiers."""
    return pd.Int64Dtype() if pa.types.is_signed_integer(kind) else None


def _parquet(content: bytes) -> pa.Table:
    file = pq.ParquetFile(pa.BufferReader(content))
    schema, metadata = file.schema_arrow, file.metadata
    limits.check_shape(metadata.num_rows, metadata.num_columns)
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    values = sum(g.column(index).num_values for g in groups for index in range(g.num_columns))
    _check_size(max(8 * values, sum(group.total_byte_size for group in groups)))
    # As dictionaries, since one long text repeated in every row is small until it is expanded.
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    # Arrow cannot read those in a delta encoding so. They are checked batch by batch.
    delta = {chunk.path_in_schema for chunk in chunks if "DELTA" in str(chunk.encodings)}
    text = [field.name for field in schema if field.type in TEXT and field.name not in delta]
    file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=text)
    if not delta:
        table = file.read()
        _check_size(sum(_expanded_size(column.chunks) for column in table.columns))
        return table.cast(schema)
    batches, size = [], 0
    for batch in file.iter_batches(DELTA_BATCH_ROWS):
        _check_size(size := size + _expanded_size(batch.columns))
        batches.append(batch)
    return pa.Table.from_batches(batches, file.schema_arrow).cast(schema)


def _feather(content: bytes) -> pa.Table:
    if content.startswith(b"FEA1"):  # the first version has no compression
        return pyarrow.feather.read_table(pa.BufferReader(content))
    if content.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(content)
        source = map(reader.get_batch, range(reader.num_record_batches))
    else:
        source = reader = pa.ipc.open_stream(content)
    batches, rows, size = [], 0, 0
    for batch in source:
        rows, size = rows + batch.num_rows, size + _expanded_size(batch.columns)
        limits.check_shape(rows, batch.num_columns)
        _check_size(size)
        batches.append(batch)
    return pa.Table.from_batches(batches, reader.schema)


def _expanded_size(arrays: Iterable[pa.Array]) -> int:
    size = 0
    for array in arrays:
        size += array.nbytes
        if pa.types.is_dictionary(array.type) and array.type.value_type in TEXT:
            size += pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    return size


def _check_size(size: int) -> None:
    if size > reading.MAX_BYTES:
        raise reading.too_large("it")
