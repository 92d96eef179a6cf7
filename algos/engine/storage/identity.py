"""What makes a run this run: its settings, all of its data, its trace and the user's code."""

import contextlib
import functools
import platform
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np

from trainalgo.data.loaders.streams import Stream

from ...runs.warm_start import encoding_of
from ..own_data import data_of
from ..step.trees import Tree, shapes
from ..tracing.digests import array_digest, describe, digest, trace_digest, weights_signature
from ..tracing.reach import SETTINGS, Reach, library_attributes, own_attributes
from ..tracing.sharing import Pool, trace_key
from ..tracing.snapshots import checksum
from ..tracing.user_code import UserCode, own_function
from ..tracing.value_copies import Copier

if TYPE_CHECKING:
    from ..wiring import Engine

LIBRARIES = ("jax", "flax", "optax")
# Raise it when a step's trace changes and what it computes does not, or no saved run will resume.
TRACING, TRACING_VERSION = "trainalgo's way of tracing", "1"
ARGUMENTS = "the arguments of run()"


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    return (
        versions
        | {TRACING: TRACING_VERSION}
        | {library: metadata.version(library) for library in LIBRARIES}
    )


def described(values: dict[str, Any]) -> dict[str, Any]:
    return {k: v for name, value in values.items() for k, v in describe(name, value).items()}


def settings_of(engine: "Engine") -> dict[str, Any]:
    algo = engine.algo
    values = {name: getattr(algo, name) for name in SETTINGS}
    return described(values | {"optimizer": algo._optimizer_spec or "adamw"})


@dataclass
class Question:
    """What the caller asks for, before `run` has changed any of it."""

    settings: dict[str, Any]
    code: dict[str, Any]
    attributes: dict[str, Any]
    environment: dict[str, str]
    generators: dict[str, Any]
    files: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, engine: "Engine", reach: Reach) -> "Question":
        settings = settings_of(engine) | described(library_attributes(engine.algo))
        code, attributes = reach.code, own_attributes(engine.algo)
        return cls(settings, code.facts(), attributes, code.environment, code.generators)


def first_weights(engine: "Engine") -> Tree:
    return (engine.store.peek("params"), engine.store.peek("state")), engine.store.peek("rngs")


def data_digests(engine: "Engine", digest_of: Any = array_digest) -> dict[str, str]:
    return {
        f"data {split!r}": "; ".join(f"{key} {digest_of(arrays[key])}" for key in sorted(arrays))
        for split, arrays in data_of(engine.algo).splits.items()
    }


def streams_of(engine: "Engine") -> dict[str, Stream]:
    splits = data_of(engine.algo).splits
    return {name: split for name, split in splits.items() if isinstance(split, Stream)}


def _pass_digests(engine: "Engine") -> dict[str, str | None]:
    """None for a training stream of which the budget reads less than a pass."""
    algo, found = engine.algo, {}
    for name, stream in streams_of(engine).items():
        most = None
        if name == "train" and (algo.steps is not None or algo.steps_per_epoch is not None):
            most = max(engine.epochs.total_steps() * algo.batch_size, 1)
        is_long = most is not None and (stream.source.stated_rows or 0) > most
        found[name] = None if is_long else stream.pass_digest(most)
    return found


def _source_code(engine: "Engine") -> dict[str, Any]:
    """A function that makes a stream may treat later passes otherwise than the first."""
    sources = [own_function(stream.source.given) for stream in streams_of(engine).values()]
    facts = UserCode(hashing=False).follow(*sources).facts()
    return {f"the data's {name}": mark for name, mark in facts.items() if name.endswith("()")}


def _surroundings(question: Question) -> dict[str, str]:
    """What the code takes from the process. It may differ for no reason, as a job's number does."""
    found = {f"the environment's {name}": mark for name, mark in question.environment.items()}
    for name, generator in question.generators.items():
        state = UserCode().mark(Copier().copy(generator).parts)
        found[f"the state of {name}'s generator"] = digest([state])
    return found


def _shared_digest(pool: Pool | None, value: Any, key_of: Any, digest_of: Any) -> str:
    """Runs that share their compilation share digests too, by a key that is quicker to take."""
    if pool is None:
        return digest_of(value)
    known, key = pool.setdefault("digests", {}), key_of(value)
    if key not in known:
        known[key] = digest_of(value)
    return known[key]


def _program_digest(program: Any) -> str:
    return _shared_digest(program.variant.pool, program.jaxpr, trace_key, trace_digest)


def _column_digest(pool: Pool | None, array: Any) -> str:
    is_plain = type(array) is np.ndarray and not array.dtype.hasobject
    return _shared_digest(pool if is_plain else None, array, checksum, array_digest)


def _programs(engine: "Engine") -> list[Any]:
    if not engine.standard_loss:
        return []
    programs: list[Any] = [engine.trainer.program()[0]]
    if held_out := [name for name in data_of(engine.algo).splits if name != "train"]:
        rows = engine.trainer.feed().batch_size
        # A split that the loss cannot take is reported when it is evaluated, if ever.
        with contextlib.suppress(Exception):
            batch = engine.evaluator.feed(held_out[0]).spec(rows)
            programs.append(engine.evaluator.program(batch)[0])
    return programs


def take_identity(engine: "Engine", question: Question, traced: bool = True) -> dict[str, Any]:
    """When the first loop begins. Before `run`, the step may not be ready to be `traced`."""
    algo, data = engine.algo, data_of(engine.algo)
    passes = _pass_digests(engine)  # first, since the pass also counts a stream's rows
    programs = _programs(engine) if traced else []
    shared = programs[0].variant.pool if programs else None
    inputs = {name for program in programs for name in program.variant.arrays}
    inputs |= {*algo.traced_settings} if programs else set()
    settings = question.settings | settings_of(engine)
    settings |= described({name: getattr(algo, name) for name in sorted(inputs)})
    return {
        "versions": _versions(),
        "settings": settings,
        "given": {name: v for name, v in question.settings.items() if settings[name] != v},
        "code": question.code | _source_code(engine),
        "files": question.files,
        "surroundings": _surroundings(question),
        "data": data_digests(engine, functools.partial(_column_digest, shared)),
        "passes": passes,
        "classes": data.classes and list(data.classes),
        "preprocessing": data.preprocessing and digest([str(encoding_of(data.preprocessing))]),
        "shapes": {name: list(s) for name, s in shapes(engine.store.peek("params")).items()},
        "initial": weights_signature(first_weights(engine)),
        "initial_given": engine.weights_given,
        "trace": "".join(map(_program_digest, programs)) or None,
        "traced": sorted(set(algo.traced_settings)),
    }
