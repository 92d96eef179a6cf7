"""What is known of the data sets of PyTorch, Hugging Face, Grain and tf.data. None is imported."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from trainalgo.data.elements import comes_from
from trainalgo.data.errors import DataError

ENDLESS = sys.maxsize  # which is also the length of a Grain data set that repeats for ever
ROWS_AT_ONCE = 256


class Pass(NamedTuple):
    """One reading of a source.

    Attributes:
        batched: whether the elements are batches; None if the library does not tell.
        rows: their number in all, `ENDLESS`, or None if the library does not tell.
    """

    elements: Iterator[Any]
    batched: bool | None = None
    rows: int | None = None


def is_source(value: Any) -> bool:
    """Whether it yields examples or batches, rather than being arrays."""
    if comes_from(value, "datasets", "Dataset") or comes_from(value, "torch", "Dataset"):
        return True
    if isinstance(value, list):
        first = value[0] if value else None
        parts = first if isinstance(first, tuple | list) else ()
        # Arrays of one shape would be the rows of one example.
        return isinstance(first, Mapping) or len({getattr(a, "shape", ()) for a in parts[:3]}) > 1
    plain = isinstance(value, Mapping | Sequence | Set | MappingView | type)
    if plain or hasattr(value, "__array__") or hasattr(value, "toarray"):
        return False
    return callable(value) or isinstance(value, Iterable) or hasattr(value, "as_numpy_iterator")


def _grain_steps(source: Any) -> set[str]:
    """The class names of a Grain pipeline's transformations."""
    if comes_from(source, "grain", "DataLoader"):
        return {type(operation).__name__ for operation in getattr(source, "_operations", ())}
    return {type(source).__name__}.union(*map(_grain_steps, getattr(source, "parents", ())))


def _has_step(source: Any, *words: str) -> bool:
    return any(word in step for step in _grain_steps(source) for word in words)


def is_indexed(source: Any) -> bool:
    """Whether any example can be asked for by its number, and is the same each time."""
    if comes_from(source, "datasets", "Dataset"):
        return source.format["type"] != "custom"  # with_transform, which may be random
    return (
        comes_from(source, "grain", "MapDataset")
        and len(source) < ENDLESS
        and not _has_step(source, "Batch", "Filter", "FlatMap")
    )


def stated_classes(source: Any, column: Any) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel`."""
    kinds = getattr(source, "features", None)
    label: Any = kinds.get(column) if isinstance(kinds, dict) and isinstance(column, str) else None
    return label.names if comes_from(label, "datasets", "ClassLabel") else None


def _call(name: str, function: Callable[..., Any], epoch: int) -> Any:
    try:
        signature = inspect.signature(function)
    except ValueError:  # some built-in functions have none
        return function()
    arguments = {"epoch": epoch} if "epoch" in signature.parameters else {}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise DataError(
            f"The function of split {name!r} is called with no argument but `epoch`: {error}. "
            "Supply the others with functools.partial."
        ) from None
    return function(**arguments)


def open_pass(name: str, source: Any, index: int, seed: int) -> Pass:
    """The pass numbered `index`. Where the library allows, its order follows from the two."""
    if callable(source) and not isinstance(source, Iterable):
        made = _call(name, source, index)
        if not isinstance(made, list | tuple) and (callable(made) or not is_source(made)):
            raise DataError(
                f"The function of split {name!r} returned a {type(made).__name__}; it must "
                "return an iterator of batches."
            )
        if isinstance(made, tuple) and len({len(getattr(a, "shape", ())) for a in made}) > 1:
            raise DataError(
                f"The function of split {name!r} returned one batch; it must return an iterator "
                "of batches. Yield it, or pass the arrays themselves."
            )
        return open_pass(name, made, index, seed)
    if comes_from(source, "torch", "DataLoader"):
        return _loader_pass(source, index, seed)
    if comes_from(source, "datasets", "IterableDataset"):
        own = source.with_format(None)  # a copy, so that two passes can be open at once
        own.set_epoch(index)
        return Pass(iter(own), batched=False)
    if comes_from(source, "datasets", "Dataset"):
        rows = np.arange(len(source))
        if name == "train":
            np.random.RandomState([seed, index]).shuffle(rows)
        parts = (rows[i : i + ROWS_AT_ONCE].tolist() for i in range(0, len(rows), ROWS_AT_ONCE))
        return Pass((source[part] for part in parts), batched=True, rows=len(rows))
    if comes_from(source, "torch", "Dataset"):
        raise DataError(f"Split {name!r} is a PyTorch Dataset; pass a DataLoader of it.")
    if any(comes_from(source, "grain", k) for k in ("MapDataset", "IterDataset", "DataLoader")):
        endless = comes_from(source, "grain", "MapDataset") and len(source) >= ENDLESS
        return Pass(iter(source), _has_step(source, "Batch", "Pack"), ENDLESS if endless else None)
    if hasattr(source, "as_numpy_iterator"):
        endless = hasattr(source, "cardinality") and int(source.cardinality()) == -1
        return Pass(iter(source.as_numpy_iterator()), rows=ENDLESS if endless else None)
    return Pass(iter(source))


def _loader_pass(loader: Any, index: int, seed: int) -> Pass:
    """Reads a copy with a generator of its own, which seeds both the sampler and the workers."""
    own_seed = loader.generator.initial_seed() if loader.generator else 0
    mixed = np.random.SeedSequence([own_seed, seed, index]).generate_state(1)
    generator = sys.modules["torch"].Generator().manual_seed(int(mixed[0]))
    twin, batches, rows = copy.copy(loader), loader.batch_sampler, None
    # DataLoader refuses assignment. Persistent workers would share one position among all passes.
    vars(twin).update(generator=generator, persistent_workers=False, _iterator=None)
    if comes_from(batches, "torch", "BatchSampler") and not comes_from(
        loader.dataset, "torch", "IterableDataset"
    ):
        batches = vars(twin)["batch_sampler"] = copy.copy(batches)
        sampler = batches.sampler = copy.copy(batches.sampler)
        if hasattr(sampler, "generator"):
            sampler.generator = generator
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(index)
        if hasattr(sampler, "__len__") and type(batches).__name__ == "BatchSampler":
            rows = len(sampler) - (len(sampler) % batches.batch_size if batches.drop_last else 0)
    return Pass(iter(twin), batched=True if batches is not None else None, rows=rows)
