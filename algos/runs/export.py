"""A trained model in `jax.export`'s form, which runs without trainalgo, Flax or its code."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import FlaxError

from trainalgo.data.result_files import check_replaceable, replacing

from .. import encoders
from ..engine.adapters.sequence_inputs import sequence_inputs, unwrapped
from ..engine.errors import ConfigError, require
from ..tasks import task as predictions

if TYPE_CHECKING:
    from .trained_run import TrainedRun


def _trained_on(run: "TrainedRun") -> dict[str, np.ndarray]:
    """One row of zeros for each of the model's inputs."""
    record = run.memory.get(predictions.MEMORY_KEY) or run.memory.get(encoders.MEMORY_KEY)
    require(record, "This run does not say what its model takes. Pass example=, a batch of inputs.")
    assert record is not None
    model, shape = unwrapped(run.model), (1, *record["feature_shape"])
    steps = shape[: 3 if getattr(model, "paired", False) else 2]
    blank = {
        "features": np.zeros(shape, np.int32 if getattr(model, "vocabulary", None) else np.float32),
        "lengths": np.zeros(steps[:-1], np.int32),
        "timesteps": np.zeros(steps, np.float32),
        "segments": np.zeros(steps, np.int32),
        "padding_mask": np.zeros(steps, bool),
    }
    return {name: blank[name] for name in ("features", *record.get("inputs", ()))}


def _finished(run: "TrainedRun", output: Any) -> Any:
    """What `predict_proba`, `predict` or `embed` makes of the model's output."""
    if predictions.MEMORY_KEY not in run.memory:
        return encoders.require_embedding(output) if encoders.MEMORY_KEY in run.memory else output
    task = run._task()[0]
    if task.kind == "regression":
        # `_in_float64` finishes a precise one.
        return output if task.precise else predictions.target_values(output, task)
    return jnp.exp(predictions.log_probabilities(predictions.class_logits(output), task))


def _in_float64(narrow: "jax.export.Exported", task: predictions.Task) -> "jax.export.Exported":
    """The model stays as it was traced, and only the step to the target's units is widened."""

    def finished(*args: Any, **named: Any) -> Any:
        return predictions.target_values(narrow.call(*args, **named), task)

    specs = [jax.ShapeDtypeStruct(given.shape, given.dtype) for given in narrow.in_avals]
    args, named = jax.tree.unflatten(narrow.in_tree, specs)
    with jax.enable_x64(True):
        return jax.export.export(jax.jit(finished), platforms=narrow.platforms)(*args, **named)


def _inputs(run: "TrainedRun", example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments by position and by name."""
    example = _trained_on(run) if example is None else example
    if isinstance(example, tuple):
        return example, {}
    example = example if isinstance(example, Mapping) else {"features": example}
    require(
        "features" in example,
        f"example has {list(example)} but no 'features'. Pass a batch of features, a dict like a "
        "split, or a tuple of the model's arguments.",
    )
    return (example["features"],), sequence_inputs(run.model, example)


def export(
    run: "TrainedRun", path: Path | None, example: Any, platforms: Sequence[str] | None
) -> "jax.export.Exported":
    if path is not None:
        require(path.suffix == ".jax", f"{path} must end in .jax, so that no other file is lost.")
        require(importlib.util.find_spec("flatbuffers"), "To write it, pip install flatbuffers.")
        check_replaceable(path)
    assert run._adapter  # it says how to supply a model that is not built in
    args, named = _inputs(run, example)
    (rows,) = jax.export.symbolic_shape("rows")

    def spec(array: Any) -> jax.ShapeDtypeStruct:
        array = np.asarray(array)
        require(
            array.ndim and np.can_cast(array.dtype, complex),
            f"Each input of example must be an array of numbers [rows, ...]; got {array!r:.80}.",
        )
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.ShapeDtypeStruct((rows, *array.shape[1:]), dtype)

    # Mapped over single rows, so that no model has to cope with a symbolic batch size.
    def one_row(*args: jax.Array, **named: jax.Array) -> Any:
        args, named = jax.tree.map(lambda row: row[None], (args, named))
        output = run._forward(run.params, run.state, "__call__", *args, **named)
        return jax.tree.map(lambda batch: batch[0], _finished(run, output))

    exporter = jax.export.export(jax.jit(jax.vmap(one_row)), platforms=platforms)
    specs = [*map(spec, args)], {name: spec(array) for name, array in named.items()}
    try:
        exported = exporter(*specs[0], **specs[1])
    except (FlaxError, TypeError) as error:
        raise ConfigError(
            f"The model does not take inputs of shapes {[np.shape(array) for array in args]}: "
            f"{error}\nPass example=, a batch of features or a tuple of the model's arguments."
        ) from error
    if predictions.MEMORY_KEY in run.memory and run._task()[0].precise:
        exported = _in_float64(exported, run._task()[0])
    if path is not None:
        with replacing(path) as partial:
            partial.write_bytes(exported.serialize())
    return exported
