"""What is known of the data sets of PyTorch, Hugging Face, Grain and tf.data. None is imported."""

import copy
import functools
import inspect
import io
import itertools
import operator
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError, listing
from .batches import comes_from

ENDLESS = sys.maxsize  # the length that Grain gives a data set that repeats for ever
ROWS_AT_ONCE = 256
WRAPPED = ("dataset", "sampler", "batch_sampler")


class Pass(NamedTuple):
    """One reading of a source.

    Attributes:
        batched: whether the elements are batches; None if the library does not tell.
        rows: their number in all, `ENDLESS`, or None if the library does not tell.
        seed: for the global random generators, if the source's draws on them are ours to seed.
    """

    elements: Iterator[Any]
    batched: bool | None = None
    rows: int | None = None
    seed: int | None = None


def is_source(value: Any) -> bool:
    """Whether `value` yields examples or batches, rather than being arrays."""
    if comes_from(value, "datasets", "Dataset") or comes_from(value, "torch", "Dataset"):
        return True
    if isinstance(value, list):
        first = value[0] if value else None
        parts = first if isinstance(first, tuple | list) else ()
        # A list of (x, y) holds examples, but a list of equally shaped parts is an array.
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
    return _has_numbered_examples(source) and not _has_step(source, "RandomMap")


def _has_numbered_examples(source: Any) -> bool:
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


def renumbering(name: str, stated: Sequence[str] | None, known: Sequence[str]) -> np.ndarray | None:
    """Int64 `[stated]`, each name's position in `known`; None if the numbers agree already."""
    if not stated or all(map(operator.eq, stated, known)):
        return None
    if unknown := [label for label in stated if label not in known]:
        raise DataError(
            f"Split {name!r} has the classes {listing(unknown)}, but training has only "
            f"{listing(known, 20)}. Give every split the same ClassLabel."
        )
    return np.array([known.index(label) for label in stated])


def shared_iterator(source: Any) -> str | None:
    """The name of an iterator that a function or an iterable refers to, and so may go on with."""
    if isinstance(source, functools.partial):
        given = {f"argument {i}": value for i, value in enumerate(source.args)} | source.keywords
        return _first_iterator(given) or shared_iterator(source.func)
    if inspect.isfunction(source):
        scope, parameters = inspect.getclosurevars(source), inspect.signature(source).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items()}
        return _first_iterator({**scope.globals, **scope.nonlocals, **defaults})
    if comes_from(source, "torch", "DataLoader"):
        source = source.dataset
    return _first_iterator(getattr(getattr(source, "__self__", source), "__dict__", {}))


def _first_iterator(values: Mapping[str, Any]) -> str | None:
    # A count of the calls and an open log are iterators too, but hold no rows.
    others = io.IOBase | itertools.count
    found = (n for n, v in values.items() if isinstance(v, Iterator) and not isinstance(v, others))
    return next(found, None)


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
    """The pass numbered `index`. If the library allows, `index` and `seed` fix its order."""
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
        return _loader_pass(name, source, index, seed)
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
        batched = _has_step(source, "Batch", "Pack")
        if name == "train" and _has_numbered_examples(source):
            source = source.shuffle(seed=seed)
        return Pass(iter(_grain_epoch(source, index)), batched, ENDLESS if endless else None)
    if hasattr(source, "as_numpy_iterator"):
        endless = hasattr(source, "cardinality") and int(source.cardinality()) == -1
        return Pass(iter(source.as_numpy_iterator()), rows=ENDLESS if endless else None)
    if hasattr(source, "set_epoch"):
        source.set_epoch(index)
    return Pass(iter(source))


def _grain_epoch(source: Any, index: int) -> Any:
    """The pipeline in its epoch `index`, for which Grain shuffles and augments anew."""
    if not index:
        return source
    if comes_from(source, "grain", "MapDataset"):
        count = len(source)
        return source if count >= ENDLESS else source.repeat(index + 1)[index * count :]
    twin = copy.copy(source)
    if comes_from(source, "grain", "IterDataset"):
        twin._parents = [_grain_epoch(parent, index) for parent in source.parents]
    elif comes_from(source._sampler, "grain", "IndexSampler") and len(source._sampler) < ENDLESS:
        own = source._sampler
        seed = own._seed if own._seed is None else (own._seed + index * len(own)) % 2**32
        twin._sampler = type(own)(
            own._num_records, own._shard_options, own._shuffle, own._num_epochs, seed
        )
        if hasattr(twin, "_create_dataset"):
            twin._dataset = twin._create_dataset()
    return twin


def _for_pass(part: Any, index: int, generator: Any) -> Any:
    """A loader, sampler or data set in its pass `index`, with all that it wraps.

    Only copies are changed. A part with neither an epoch nor a generator is not copied, since it
    may count the passes itself.
    """
    held = getattr(part, "__dict__", {})
    changes = {key: _for_pass(held[key], index, generator) for key in WRAPPED if key in held}
    changes = {key: inner for key, inner in changes.items() if inner is not held[key]}
    if isinstance(held.get("datasets"), list):  # those of a ChainDataset or a ConcatDataset
        inner = [_for_pass(one, index, generator) for one in held["datasets"]]
        if any(map(operator.is_not, inner, held["datasets"])):
            changes["datasets"] = inner
    if isinstance(held.get("generator", False), type(generator) | None):
        changes["generator"] = generator
    if not changes and not hasattr(part, "set_epoch"):
        return part
    twin = copy.copy(part)
    vars(twin).update(changes)  # a DataLoader refuses assignment
    if hasattr(twin, "set_epoch"):
        twin.set_epoch(index)
    return twin


def _loader_pass(name: str, loader: Any, index: int, seed: int) -> Pass:
    """A pass over a copy of a DataLoader, whose own generator seeds the sampler and the workers."""

    def mixed(*more: int) -> int:
        own = loader.generator.initial_seed() if loader.generator else 0
        return int(np.random.SeedSequence([own, seed, index, *more]).generate_state(1)[0])

    # The split's name is in the seed, so that randomly generated held-out rows differ from train's.
    for_split = mixed(zlib.crc32(name.encode()))
    generator = sys.modules["torch"].Generator()
    generator.manual_seed(for_split if loader.num_workers and name != "train" else mixed())
    twin, batches, rows = _for_pass(loader, index, generator), loader.batch_sampler, None
    # Persistent workers would share one position among all passes.
    vars(twin).update(persistent_workers=False, _iterator=None)
    if (
        type(batches).__name__ == "BatchSampler"
        and hasattr(batches.sampler, "__len__")
        and not comes_from(loader.dataset, "torch", "IterableDataset")
    ):
        rows = len(batches.sampler)
        rows -= rows % batches.batch_size if batches.drop_last else 0

    def elements() -> Iterator[Any]:  # lazy, since a sampler may draw on a global generator
        yield from twin

    return Pass(elements(), True if batches is not None else None, rows, for_split)
