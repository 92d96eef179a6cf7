"""A trained model in `jax.export`'s form, which runs without trainalgo, Flax or its code."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.errors import FlaxError

from trainalgo.data.nesting import NestedKey, nested

from ..encoders import require_embedding
from ..engine.adapters.sequence_inputs import sequence_inputs, unwrapped
from ..engine.errors import ConfigError, require
from ..engine.step.trees import Tree
from ..tasks.task import Task
from .result_files import check_replaceable, replacing
from .run_info import RunInfo


def _blank_row(model: Any, info: RunInfo) -> dict[str, Any]:
    """One row of zeros for each input that the model was trained on."""
    record = info.task or info.pretext
    if record is None:
        raise ConfigError(
            "This run does not say what its model takes. Pass example=, a batch of inputs."
        )
    model, shape = unwrapped(model), (1, *record.feature_shape)
    parts = info.task.feature_parts if info.task else ()
    if parts:
        require(not record.inputs, "Pass example=, a dict like a split, for the inputs' shapes.")
        return nested({NestedKey.of(tuple(p)): np.zeros((1, *s), kind) for p, s, kind in parts})
    steps = shape[: 3 if getattr(model, "paired", False) else 2]
    blank = {
        "features": np.zeros(shape, np.int32 if getattr(model, "vocabulary", None) else np.float32),
        "lengths": np.zeros(steps[:-1], np.int32),
        "timesteps": np.zeros(steps, np.float32),
        "segments": np.zeros(steps, np.int32),
        "padding_mask": np.zeros(steps, bool),
    }
    return {name: blank[name] for name in ("features", *record.inputs)}


def _decoded_in_float64(narrow: "jax.export.Exported", task: Task) -> "jax.export.Exported":
    """Adds the decoding to the target's units in float64, and leaves the model in 32 bits."""

    def finished(*args: jax.Array, **named: jax.Array) -> Tree:
        return task.decode(narrow.call(*args, **named))

    specs = [jax.ShapeDtypeStruct(given.shape, given.dtype) for given in narrow.in_avals]
    args, named = jax.tree.unflatten(narrow.in_tree, specs)
    with jax.enable_x64(True):
        return jax.export.export(jax.jit(finished), platforms=narrow.platforms)(*args, **named)


def _inputs(model: Any, info: RunInfo, example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments by position and by name."""
    if isinstance(example, tuple):
        return example, {}
    is_nested = info.task is None or info.task.feature_parts
    if not isinstance(example, Mapping) or (
        is_nested and not info.pretext and "features" not in example
    ):
        example = {"features": example}
    require(
        "features" in example,
        f"example has {list(example)} but no 'features'. Pass a batch of features, a dict like a "
        "split, or a tuple of the model's arguments.",
    )
    return (example["features"],), sequence_inputs(model, example)


def export(
    forward: Callable[..., Tree],
    model: Any,
    info: RunInfo,
    path: Path | None,
    example: Any,
    platforms: Sequence[str] | None,
) -> "jax.export.Exported":
    """See `TrainedRun.export`. `forward` maps the model's arguments to its output."""
    if path is not None:
        require(path.suffix == ".jax", f"{path} must end in .jax, so that no other file is lost.")
        require(importlib.util.find_spec("flatbuffers"), "To write it, pip install flatbuffers.")
        check_replaceable(path)
    args, named = _inputs(model, info, _blank_row(model, info) if example is None else example)
    (rows,) = jax.export.symbolic_shape("rows")

    def spec(array: Any) -> Tree:
        if isinstance(array, Mapping):
            return {name: spec(part) for name, part in array.items()}
        array = np.asarray(array)
        require(
            array.ndim and np.can_cast(array.dtype, complex),
            f"Each input of example must be an array of numbers [rows, ...]; got {array!r:.80}.",
        )
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct((rows, *array.shape[1:]), dtype)

    # The model is vmapped over single rows, so that it never sees a symbolic batch size.
    def one_row(*args: jax.Array, **named: jax.Array) -> Any:
        args, named = jax.tree.map(lambda row: row[None], (args, named))
        output = forward(*args, **named)
        if info.kind == "pretext":
            output = require_embedding(output)
        elif info.task and not info.task.precise:  # a precise task is decoded below
            output = info.task.decode(output)
        return jax.tree.map(lambda batch: batch[0], output)

    exporter = jax.export.export(jax.jit(jax.vmap(one_row)), platforms=platforms)
    specs = [*map(spec, args)], {name: spec(array) for name, array in named.items()}
    try:
        exported = exporter(*specs[0], **specs[1])
    except (FlaxError, TypeError) as error:
        raise ConfigError(
            f"The model does not take inputs of shapes {jax.tree.map(np.shape, list(args))}: "
            f"{error}\nPass example=, a batch of features or a tuple of the model's arguments."
        ) from error
    if info.task and info.task.precise:
        exported = _decoded_in_float64(exported, info.task)
    if path is not None:
        with replacing(path) as partial:
            partial.write_bytes(exported.serialize())
    return exported
