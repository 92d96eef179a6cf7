"""Python values as strict JSON plus a table of arrays. Decoding never runs stored code."""

import dataclasses
import datetime
import math
from collections import deque
from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainalgo.data.files.reading import is_frame

from .. import options
from ..step.trees import is_key
from .locations import RemotePath, remote_path

RECORDS = {
    kind.__name__: kind
    for kind in (options.EarlyStopping, options.Group, options.Optimization, options.Schedule)
}
SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}
TEXTS: dict[str, tuple[type, Any, Any]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "complex": (complex, repr, complex),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "path": (type(Path()), str, Path),
    "url": (RemotePath, str, remote_path),
}
UNSTORED_KINDS = "OSMm"  # NumPy's dtype kinds for objects, bytes, dates and durations


class Unencodable(TypeError):
    """A checkpoint cannot hold the value. The message names its type."""


def encode(value: Any, arrays: dict[str, Any]) -> Any:
    """`value` as JSON, with a "$" key naming any type that JSON lacks. Arrays go into `arrays`."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _encode_array(value, arrays)
    if value is None or (isinstance(value, bool | int | str) and not isinstance(value, Enum)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if type(value) is list:
        return [encode(item, arrays) for item in value]
    if type(value) in SEQUENCES.values():
        return {"$": type(value).__name__, "items": encode(list(value), arrays)}
    if type(value) is deque:
        return {"$": "deque", "items": encode(list(value), arrays), "maxlen": value.maxlen}
    if type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64:
        return {"$": "generator", "state": dict(value.bit_generator.state)}
    if isinstance(value, dict):
        if all(type(key) is str and key != "$" for key in value):
            return {key: encode(item, arrays) for key, item in value.items()}
        return {"$": "dict", "items": encode([list(pair) for pair in value.items()], arrays)}
    if type(value) in RECORDS.values():
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"$": type(value).__name__, "fields": encode(fields, arrays)}
    if is_frame(value):
        return _encode_frame(value, arrays)
    for name, (kind, to_text, _) in TEXTS.items():
        if type(value) is kind:
            return {"$": name, "text": to_text(value)}
    raise Unencodable(type(value).__name__)


def _frame(parts: dict[str, Any]) -> Any:
    import pandas as pd

    index, names = (pd.Index(values, kind, name=name) for values, kind, name in parts["axes"])
    columns = [pd.Series(values, dtype=kind) for values, kind in parts["columns"]]
    frame = pd.DataFrame(dict(enumerate(columns)), index=range(len(index)))
    return frame.set_axis(index).set_axis(names, axis=1)


def _encode_frame(frame: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """Refuses a DataFrame that would not decode to an equal one."""
    parts = {
        "axes": [[axis.tolist(), str(axis.dtype), axis.name] for axis in frame.axes],
        "columns": [[column.tolist(), str(column.dtype)] for _, column in frame.items()],
    }
    if frame.index.nlevels + frame.columns.nlevels > 2 or not _frame(parts).equals(frame):
        raise Unencodable("DataFrame")
    return {"$": "frame", "parts": encode(parts, arrays)}


def is_encodable(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # without the copy that encoding makes
        return type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in UNSTORED_KINDS
    try:
        encode(value, {})
    except Unencodable:
        return False
    return True


def _encode_array(value: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    if is_key(value):
        data = _encode_array(jax.random.key_data(value), arrays)
        return {"$": "key", "impl": str(jax.random.key_impl(value)), "data": data}
    if value.dtype.kind == "U":
        return {"$": "texts", "values": value.tolist()}
    if value.dtype.kind in UNSTORED_KINDS:
        raise Unencodable(f"array of {value.dtype}")
    kind = "jax" if isinstance(value, jax.Array) else "numpy"
    entry = {"$": "scalar" if isinstance(value, np.generic) else kind}
    # Orbax refuses empty arrays, and spends milliseconds on each of a long list of scalars.
    if value.size == 0 or (value.ndim == 0 and value.dtype.kind in "biuf"):
        inline = encode(np.asarray(value).ravel().tolist(), arrays)
        return {**entry, "dtype": value.dtype.name, "shape": list(value.shape), "values": inline}
    # An array is stored once: the best and the last weights are often the very same arrays.
    name = next((name for name, held in arrays.items() if held is value), str(len(arrays)))
    arrays[name] = value if kind == "jax" else np.array(value)  # NumPy's could change before saving
    return {**entry, "array": name}


def decode(value: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(value, list):
        return [decode(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    match kind := value.get("$"):
        case None:
            return {key: decode(item, arrays) for key, item in value.items()}
        case "float":
            return float(value["value"])
        case "frame":
            return _frame(decode(value["parts"], arrays))
        case "texts":
            return np.array(value["values"], str)[()]
        case _ if kind in TEXTS:
            return TEXTS[kind][2](value["text"])
        case "tuple" | "set" | "frozenset":
            return SEQUENCES[kind](decode(value["items"], arrays))
        case "deque":
            return deque(decode(value["items"], arrays), value["maxlen"])
        case "generator":
            generator = np.random.Generator(np.random.PCG64())
            generator.bit_generator.state = value["state"]
            return generator
        case "dict":
            return dict(decode(value["items"], arrays))
        case "key":
            return jax.random.wrap_key_data(decode(value["data"], arrays), impl=value["impl"])
        case "jax" | "numpy" | "scalar":
            if "array" in value:
                array = np.asarray(arrays[value["array"]])
            else:
                array = np.array(decode(value["values"], arrays), value["dtype"])
                array = array.reshape(value["shape"])
            if kind == "jax":
                return jax.device_put(array)
            return array[()] if kind == "scalar" else array
        case _:
            return RECORDS[kind](**decode(value["fields"], arrays))
