"""What another library's data set yields, as a dict of NumPy arrays under the usual keys."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from ..array_checks import KEEP_SHAPES, is_missing
from ..errors import DataError, listing, suggestion
from ..files.reading import is_frame
from ..nesting import NestedColumn, path_of, root_of
from ..split import Batch

# From each key of a batch to its column, or to the columns that are put side by side.
Columns = Mapping[str, Any]
USUAL_NAMES = {
    "features": ("features", "image", "img", "pixel_values", "input_ids", "inputs", "input", "x"),
    "target": ("target", "label", "labels", "y"),
}
ROW_NUMBERS = ("id", "idx", "index")
ABOUT_ROWS = ("lengths", "timesteps", "padding_mask", "segments", "sample_weight")


def comes_from(value: Any, package: str, name: str) -> bool:
    """`isinstance`, for a class of a library that is not to be imported."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def as_array(value: Any) -> np.ndarray:
    """`value` as a new NumPy array. It is a copy, since a source may reuse its buffer."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if comes_from(value, "torch", "Tensor"):
        value = value.detach().cpu()
        return (value.float() if "bfloat" in str(value.dtype) else value).numpy().copy()
    if comes_from(value, "PIL", "Image"):
        from PIL import ImageOps

        value = ImageOps.exif_transpose(value)
        pixels = np.atleast_3d(value.convert({"P": "RGB", "1": "L"}.get(value.mode, value.mode)))
        return pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1)
    is_sequence = isinstance(value, list | tuple | np.ndarray) and np.iterable(value)
    if is_sequence and len(value) and not isinstance(value[0], Number | str | bytes):
        return np.stack([as_array(item) for item in value])
    return np.array(value)


def _by_name(value: Any) -> Any:
    """A list of dicts, at any depth, as a dict of lists; anything else as it is."""
    if type(value) is not list or not value or not isinstance(_by_name(value[0]), Mapping):
        return value
    rows = [_by_name(row) or {} for row in value]
    return {name: [row.get(name) for row in rows] for name in {n: 0 for r in rows for n in r}}


def _flattened(parts: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """`parts`, with the entries of nested dicts under names such as "meta.weight"."""
    flat: dict[Any, Any] = {}
    for key, value in parts.items():
        if isinstance(value := _by_name(value), Mapping):
            inner = _flattened(value).items()
            _merge(flat, {NestedColumn.of((key, *path_of(name))): a for name, a in inner})
        else:
            _merge(flat, {key: value})
    return flat


def _merge(found: dict[Any, Any], more: Mapping[Any, Any]) -> None:
    if twice := found.keys() & more.keys():
        raise DataError(f"A source yields two parts named {listing(twice)}; rename one.")
    found.update(more)


def _are_nested_features(parts: Mapping[Any, Any]) -> bool:
    """Whether the `x` of `(x, y)` holds several inputs, rather than one and what describes it."""
    inputs = [c for c in parts if str(c).lower() not in (*ROW_NUMBERS, *ABOUT_ROWS)]
    return "features" not in map(root_of, parts) and sum(is_numeric(parts[c]) for c in inputs) > 1


def fields(element: Any) -> Mapping[Any, Any]:
    """The parts of an example or a batch by name, or those of a tuple by position."""
    if isinstance(element, Mapping):
        return _flattened(element)
    if is_frame(element) and all(isinstance(c, str) for c in element):
        return {column: element[column].to_numpy() for column in element}
    if hasattr(element, "_asdict"):
        return _flattened(element._asdict())
    # A DataLoader turns tuples into lists.
    is_list = isinstance(element, list) and element and not isinstance(element[0], Number | list)
    found: dict[Any, Any] = {}
    parts = element if is_list or isinstance(element, tuple) else [element]
    for index, part in enumerate(parts):
        more = _flattened(part) if isinstance(part, Mapping) else {index: part}
        is_pair = not index and len(parts) > 1 and not isinstance(parts[1], Mapping)
        if is_pair and isinstance(part, Mapping) and _are_nested_features(more):
            more = {NestedColumn.of(("features", *path_of(c)), str(c)): a for c, a in more.items()}
        _merge(found, more)
    return found


def is_numeric(value: Any) -> bool:
    """Whether a part may hold numbers. A missing value may stand for one."""
    try:
        array = as_array(value)
    except ValueError:  # ragged rows, which `as_batch` reports
        return True
    if array.dtype.kind != "O":
        return array.dtype.kind not in "UST"
    present = [item for item in array.flat if not is_missing(item)]
    return not present or any(isinstance(item, Number | Mapping) for item in present)


def target_column(offered: Mapping[Any, Any], given: Columns | None) -> Any:
    """Which of the `offered` parts is the target, or None."""
    if given is not None:
        return given.get("target")
    return next((column for column in (1, *USUAL_NAMES["target"]) if column in offered), None)


def choose_columns(name: str, first: Mapping[Any, Any], given: Columns | None) -> dict[str, Any]:
    """The source column of each key, for the split `name`, whose first element is `first`."""
    if given is not None:
        return _given_columns(name, first, given)
    chosen: dict[str, Any] = {}
    for position, (key, usual) in enumerate(USUAL_NAMES.items()):
        if within := _nested_in(key, first, key):
            chosen |= within
        elif found := [c for c in (position, *usual) if c in first and c not in chosen.values()]:
            chosen[key] = found[0]
    others = [column for column in first if column not in chosen.values()]
    has_features = "features" in map(root_of, chosen)
    if not all(isinstance(column, str) for column in others):
        raise DataError(
            f"Split {name!r} yields {len(first)} items at a time. Yield (features, target) or a "
            "dict, or name them by position: "
            "columns={'features': 0, 'target': 1, 'sample_weight': 2}."
        )
    others = [column for column in others if is_numeric(first[column])]
    informative = [column for column in others if column.lower() not in ROW_NUMBERS]
    if not has_features and len(informative) == 1:
        chosen["features"] = informative[0]
        others.remove(informative[0])
    if not informative and not has_features:
        raise DataError(
            f"Split {name!r} has no numbers to learn from among {listing(map(str, first))}. "
            "Tokenise or encode its columns first."
        )
    return chosen | {column: column for column in others if column not in chosen}


def _nested_in(part: Any, first: Mapping[Any, Any], key: str) -> dict[str, Any]:
    """The numeric columns of the dict called `part`, by their keys under `key`."""
    inner = [c for c in first if path_of(c)[1:] and root_of(c) == part and is_numeric(first[c])]
    return {NestedColumn.of((key, *path_of(column)[1:])): column for column in inner}


def _given_columns(name: str, first: Mapping[Any, Any], given: Columns) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    for key, column in given.items():
        if within := _nested_in(column, first, key):
            chosen |= within
            continue
        if lacking := [part for part in parts_of(column) if part not in first]:
            if key == "target" and name != "train":
                continue
            known = list(map(str, first))
            raise DataError(
                f"columns names {lacking[0]!r}, but split {name!r} has {listing(known)}."
                + suggestion(str(lacking[0]), known)
            )
        chosen[key] = column
    used = [part for column in given.values() for part in parts_of(column)]
    if "sample_weight" in first and "sample_weight" not in (*given, *used):
        chosen["sample_weight"] = "sample_weight"
    return chosen


def parts_of(column: Any) -> Sequence[Any]:
    return column if isinstance(column, list | tuple) else [column]


def check_columns(columns: Any) -> None:
    fits = isinstance(columns, Mapping) and all(
        isinstance(key, str) and parts and all(isinstance(part, str | int) for part in parts)
        for key, parts in zip(columns, map(parts_of, columns.values()), strict=True)
    )
    if columns is not None and not (fits and columns):
        raise DataError(
            f"columns is {columns!r:.80}, but must map each key of a batch to its source, as in "
            "columns={'features': 'image', 'target': 'label'}."
        )


def is_example(first: Mapping[Any, Any], columns: Columns) -> bool:
    """Whether `first` must be a single example: a part of it is a scalar or a picture."""
    used = [first[part] for column in columns.values() for part in parts_of(column)]
    if any(comes_from(value, "PIL", "Image") for value in used):
        return True
    return any(not np.iterable(value) or isinstance(value, str | bytes) for value in used)


def as_batch(name: str, elements: Sequence[Any], columns: Columns, batched: bool) -> Batch:
    """Arrays `[rows, ...]` by key. `elements` is one batch if `batched`, or else some examples."""
    parts = [fields(element) for element in elements]

    def read(column: Any) -> np.ndarray:
        if any(column not in part for part in parts):
            raise DataError(f"Some of split {name!r} lacks {column!r}; give all the same keys.")
        value = parts[0][column]
        if batched and type(value) is list and value and comes_from(value[0], "torch", "Tensor"):
            raise DataError(
                f"{column!r} of split {name!r} is a list of tensors, which may run along the rows "
                "or across them. Stack it, or let the examples hold tensors in place of lists, as "
                "with_format('torch') does."
            )
        try:
            array = as_array(value if batched else [part[column] for part in parts])
        except ValueError as error:
            raise DataError(
                f"The rows of {column!r} in split {name!r} differ in shape. Pad or resize them to "
                f"one shape, or leave it out with columns=. {KEEP_SHAPES}"
            ) from error
        if not array.ndim:
            raise DataError(f"{column!r} of split {name!r} is a single value, not a batch.")
        return array

    def joined(column: Any) -> np.ndarray:
        if isinstance(column, list | tuple):
            return np.column_stack([a.reshape(len(a), -1) for a in map(read, column)])
        return read(column)

    batch = {key: joined(column) for key, column in columns.items()}
    if len({len(array) for array in batch.values()}) > 1:
        found = ", ".join(f"{key!r} has {len(array):,}" for key, array in batch.items())
        raise DataError(
            f"A batch of split {name!r} needs one number of rows, but {found}. If it yields "
            f"single examples, pass batched=False. {KEEP_SHAPES}"
        )
    return batch
