"""What makes a run this run: its settings, all of its data, its trace and the user's code."""

import functools
import platform
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from trainalgo.data import Dataset
from trainalgo.data.loaders.streams import StreamSplit
from trainalgo.data.loaders.whole import WholeBatches

from ..algorithm.interface import Algorithm
from ..algorithm.reach import SETTINGS, Reach, library_attributes, own_attributes
from ..budget import total_steps
from ..devices.feed_cache import drawn_splits
from ..devices.step_programs import EvalProgram, StepProgram
from ..run_state import RunState
from ..step.trees import Tree, shapes
from ..tracing.digests import array_digest, describe, digest, trace_digest, weights_signature
from ..tracing.sharing import Pool, trace_key
from ..tracing.snapshots import checksum
from ..tracing.user_code import UserCode, own_function
from ..tracing.value_copies import Copier
from .stored_settings import own_settings

Identity = dict[str, Any]
Tracer = Callable[[], Sequence[StepProgram | EvalProgram]]
LIBRARIES = ("jax", "flax", "optax")
# Raise the version when an unchanged program is traced or compiled otherwise, so that it resumes.
TRACING, TRACING_VERSION = "trainalgo's way of tracing", "2"
ARGUMENTS = "the arguments of run()"


@functools.cache
def _versions(further: tuple[str, ...] = ()) -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    libraries = {library: metadata.version(library) for library in (*LIBRARIES, *further)}
    return {"python": python, TRACING: TRACING_VERSION, **libraries}


def described(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for name, value in values.items() for k, v in describe(name, value).items()}


def settings_of(algo: Algorithm) -> dict[str, Any]:
    values = {name: getattr(algo, name) for name in SETTINGS}
    values |= algo._adapter.settings()
    return described(values | {"optimizer": algo._optimizer_spec or "adamw"})


class Question:
    """What the caller asks for: the settings and the code, before `run` has changed any of them."""

    def __init__(self, algo: Algorithm, reach: Reach) -> None:
        self.settings = settings_of(algo) | described(library_attributes(algo))
        self.code, self.attributes = reach.code.facts(), own_attributes(algo)
        self.own = own_settings(self.attributes)
        self.environment, self.generators = reach.code.environment, reach.code.generators
        self.files: dict[str, str] = {}  # digests of what `run` reads, known once its loop begins


def first_weights(run: RunState) -> Tree:
    return (run.train.peek("params"), run.train.peek("state")), run.train.peek("rngs")


def data_digests(data: Dataset, digest_of: Callable[[Any], str]) -> dict[str, str]:
    return {
        f"data {split!r}": "; ".join(f"{key} {digest_of(arrays[key])}" for key in sorted(arrays))
        for split, arrays in zip(data, map(data.split, data), strict=True)
    }


def streams_of(data: Dataset) -> dict[str, StreamSplit]:
    return {name: split for name, split in data.splits.items() if isinstance(split, StreamSplit)}


def _pass_digests(algo: Algorithm, run: RunState) -> dict[str, str | None]:
    """A digest of each stream's first pass; None if the budget trains on less than that."""
    found, drawn = {}, drawn_splits(algo)
    for name, stream in streams_of(algo.as_dataset()).items():
        most = None
        if name in drawn and (
            name != "train" or (algo.steps, algo.steps_per_epoch) != (None, None)
        ):
            size = 1 if isinstance(stream, WholeBatches) else drawn[name].batch_size
            most = max(total_steps(algo, run) * size, 1)
        is_long = most is not None and (stream.source.stated_rows or 0) > most
        found[name] = None if is_long else stream.pass_digest(most)
    return found


def _source_code(data: Dataset) -> dict[str, Any]:
    """Digests of the functions that make streams, whose later passes may differ from the first."""
    sources = [own_function(stream.source.given) for stream in streams_of(data).values()]
    facts = UserCode(hashing=False).follow(*sources).facts()
    return {f"the data's {name}": mark for name, mark in facts.items() if name.endswith("()")}


def _surroundings(question: Question) -> dict[str, str]:
    """Digests of the environment variables and global generators that the code reads.

    These may differ harmlessly, as a job's number does.
    """
    found = {f"the environment's {name}": mark for name, mark in question.environment.items()}
    for name, generator in question.generators.items():
        state = UserCode().mark(Copier().copy(generator).parts)
        found[f"the state of {name}'s generator"] = digest([state])
    return found


def _shared_digest(pool: Pool | None, value: Any, key_of: Any, digest_of: Any) -> str:
    """`digest_of(value)`, cached in any `pool` under `key_of(value)`, which is quicker to take."""
    if pool is None:
        return digest_of(value)
    known, key = pool.setdefault("digests", {}), key_of(value)
    if key not in known:
        known[key] = digest_of(value)
    return known[key]


def _program_digest(program: StepProgram | EvalProgram) -> str:
    return _shared_digest(program.variant.pool, program.jaxpr, trace_key, trace_digest)


def _column_digest(pool: Pool | None, array: Any) -> str:
    is_plain = type(array) is np.ndarray and not array.dtype.hasobject
    return _shared_digest(pool if is_plain else None, array, checksum, array_digest)


def take_identity(algo: Algorithm, run: RunState, question: Question, trace: Tracer) -> Identity:
    """The record that a checkpoint keeps, taken when the first loop begins.

    `trace` gives the programs whose jaxprs count: none before `run`, or for a loop by hand.
    """
    data = algo.as_dataset()
    passes = _pass_digests(algo, run)  # first, since the pass also counts a stream's rows
    programs = trace()
    shared = programs[0].variant.pool if programs else None
    inputs = {name for program in programs for name in program.variant.arrays}
    inputs |= {*algo.traced_settings} if programs else set()
    settings = question.settings | settings_of(algo)
    settings |= described({name: getattr(algo, name) for name in sorted(inputs)})
    return {
        "versions": _versions(algo._adapter.libraries),
        "settings": settings,
        # The settings that `run` changed before its loop, as the caller gave them.
        "given": {name: v for name, v in question.settings.items() if settings[name] != v},
        "own": question.own,  # only shown; "code" has those that count
        "code": question.code | _source_code(data),
        "files": question.files,
        "surroundings": _surroundings(question),
        "data": data_digests(data, functools.partial(_column_digest, shared)),
        "passes": passes,
        "classes": data.classes and list(data.classes),
        "preprocessing": data.preprocessing and digest([str(data.preprocessing.encoding())]),
        "shapes": {name: list(s) for name, s in shapes(run.train.peek("params")).items()},
        "initial": weights_signature(first_weights(run)),
        "initial_given": run.train.weights_given,
        "trace": "".join(map(_program_digest, programs)) or None,
        "traced": sorted(set(algo.traced_settings)),
    }
