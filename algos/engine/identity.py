"""What makes a run this run, and how a saved one differs from it."""

import contextlib
import functools
import platform
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainalgo.algos.engine.attributes import Values
from trainalgo.algos.engine.fingerprints import (
    array_digest,
    describe,
    digest,
    trace_digest,
    weights_signature,
)
from trainalgo.algos.engine.own_data import data_of
from trainalgo.algos.engine.snapshots import MISSING
from trainalgo.algos.engine.trees import shapes
from trainalgo.algos.engine.user_code import (
    code_digest,
    mentioned_names,
    outer_numbers,
    own_function,
)
from trainalgo.algos.engine.warm_start import encoding_of

if TYPE_CHECKING:
    from trainalgo.algos.engine.core import Engine

SETTINGS = (
    *("seed", "batch_size", "steps_per_epoch", "learning_rate", "weight_decay"),
    *("weight_decay_mask", "schedule", "groups", "optimization", "early_stopping"),
    *("model", "eval_model", "length_buckets"),
)
# Either recorded in another way, or no setting at all.
NOT_SETTINGS = frozenset(
    {"dataset", "memory", "params", "state", "rngs", "writer", "logdir", "traced_settings"}
    | {"execution", "checkpoints", "callbacks", "attachments", "eval_batch_size", "decay_scope"}
    | {"_adapter", "_optimizer_spec", "_total_steps", "_plateau_scale", "_stored"}
)
LIBRARIES = ("jax", "flax", "optax")


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": ".".join(platform.python_version_tuple()[:2])}
    versions |= {library: metadata.version(library) for library in LIBRARIES}
    # Installs from git differ under one version number, so the source stands in for it.
    root = Path(__file__).parents[2]
    sources = [path for folder in ("algos", "models") for path in (root / folder).rglob("*.py")]
    versions["trainalgo"] = digest(path.read_bytes() for path in sorted(sources))
    return versions


def own_attributes(algo: Any, instance: Values) -> Values:
    """The public values that a subclass adds, on its class or on `instance`."""
    values: Values = {}
    for kind in reversed(type(algo).__mro__):
        values |= {name: v for name, v in vars(kind).items() if not hasattr(v, "__get__")}
    return {
        name: value
        for name, value in (values | instance).items()
        if not name.startswith("_") and name not in NOT_SETTINGS and name not in SETTINGS
    }


def _described(values: Values) -> dict[str, Any]:
    return {k: v for name, value in values.items() for k, v in describe(name, value).items()}


def _methods(algo: Any) -> dict[str, list[Any]]:
    """The user's definitions of `run`, and of the methods that it may reach."""
    found: dict[str, list[Any]] = {}
    waiting = ["run"]
    while waiting:
        name = waiting.pop()
        versions = [f for kind in type(algo).__mro__ if (f := own_function(vars(kind).get(name)))]
        if f"{name}()" not in found and (versions or name == "run"):
            found[f"{name}()"] = versions
            waiting += [other for version in versions for other in mentioned_names(version)]
    return found


def settings_of(engine: "Engine") -> dict[str, Any]:
    algo = engine.algo
    values = {name: getattr(algo, name) for name in SETTINGS}
    return _described(values | {"optimizer": algo._optimizer_spec or "adamw"})


def _digest_of(program: Any) -> str:
    """Kept on the program, which many runs may share."""
    if "digest" not in vars(program):
        program.digest = trace_digest(program.jaxpr)
    return program.digest


def take_identity(engine: "Engine", at_start: Values, arguments: Any) -> dict[str, Any]:
    """`at_start` holds the attributes from when `run` was called, with `arguments`."""
    algo, store = engine.algo, engine.store
    weights = (store.peek("params"), store.peek("state"))
    before = _described(own_attributes(algo, vars(algo)))
    trace, read = None, {"_loss"}
    on_host: list[Any] = []  # the parts of metrics that no trace shows
    if engine.standard_loss:
        programs: list[Any] = [engine.trainer.program()[0]]
        if held_out := [name for name in data_of(algo).splits if name != "train"]:
            rows = engine.trainer.feed().batch_size
            # A split that the loss cannot take is reported when it is evaluated, if ever.
            with contextlib.suppress(Exception):
                batch = engine.evaluator.feed(held_out[0]).spec(rows)
                programs.append(engine.evaluator.program(batch)[0])
        trace = "".join(map(_digest_of, programs))
        on_host += [f for program in programs for f in program.layout.finishes()]
        on_host += [m.compute for program in programs[1:] for m in program.collected.values()]
        for variant in (program.variant for program in programs):
            read |= {*variant.reads, *variant.arrays, *algo.traced_settings}
    after = _described(own_attributes(algo, vars(algo)))
    counters = {name for name in after if after[name] != before.get(name)}

    used = {name: getattr(algo, name, MISSING) for name in read - NOT_SETTINGS - set(SETTINGS)}
    code = {name: code_digest(value) for name, value in used.items()}
    code["model"] = algo.model and code_digest(type(algo.model).__call__)
    data = {
        f"data {split!r}": "; ".join(f"{key} {array_digest(arrays[key])}" for key in sorted(arrays))
        for split, arrays in data_of(algo).splits.items()
    }
    others = _described(own_attributes(algo, at_start))
    methods = _methods(algo) | {"a metric's function": on_host}
    table = data_of(algo).preprocessing
    return {
        "preprocessing": table and digest([str(encoding_of(table))]),
        "versions": _versions(),
        "settings": settings_of(engine)
        | _described({n: v for n, v in used.items() if not code[n]}),
        "data": data,
        "shapes": {name: list(shape) for name, shape in shapes(weights[0]).items()},
        "initial": weights_signature((weights, store.peek("rngs"))),
        "initial_given": engine.weights_given,
        "trace": trace,
        "traced": sorted(set(algo.traced_settings)),
        "code": {name: hashed for name, hashed in code.items() if hashed},
        "methods": {name: code_digest(*versions) for name, versions in methods.items()},
        "numbers": outer_numbers(
            function for versions in methods.values() for function in versions
        ),
        "traced_numbers": outer_numbers(used.values()),
        "callbacks": [code_digest(*algo.callbacks), outer_numbers(algo.callbacks)],
        "arguments": str(describe("run", arguments or ((), {}))),
        "others": {name: value for name, value in others.items() if name not in counters},
    }


@dataclass
class Differences:
    """Between a saved run and the one about to start.

    Attributes:
        certain: the saved run is another run.
        possible: it may be; `run` or an attribute that the step does not read has changed.
        upgraded: libraries whose versions differ, so that the traces cannot be compared.
    """

    certain: list[str] = field(default_factory=list)
    possible: list[str] = field(default_factory=list)
    upgraded: list[str] = field(default_factory=list)


def _changed(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Over shared names only, so that an option added by a later release strands nothing."""
    names = [name for name in now if name in saved and saved[name] != now[name]]
    return [f"{name} was {saved[name]!r:.70} and is now {now[name]!r:.70}" for name in names]


def compare(saved: dict[str, Any], now: dict[str, Any], steered: bool) -> Differences:
    """`steered`: the saved run changed its own settings or stopped itself, as callbacks may."""
    first = {n: 1 for n, v in now["settings"].items() if n.endswith(".revision") and v}
    found = Differences(_changed(first | saved["settings"], now["settings"]))
    found.upgraded = _changed(saved["versions"], now["versions"])
    for name in sorted(saved["data"].keys() | now["data"].keys()):
        if name not in saved["data"] or name not in now["data"]:
            found.certain.append(f"the {name} was {'added' if name in now['data'] else 'removed'}")
        elif saved["data"][name] != now["data"][name]:
            found.certain.append(f"the {name} is different")
    if saved["shapes"] != now["shapes"]:
        found.certain.append("the model's parameters have other names or shapes")

    same_python = saved["versions"]["python"] == now["versions"]["python"]
    shared_code = saved["code"].keys() & now["code"].keys() if same_python else ()
    edited = sorted(name for name in shared_code if saved["code"][name] != now["code"][name])
    if not found.certain and (not found.upgraded or now["initial_given"]):
        a, b = saved["initial"], now["initial"]
        if len(a) != len(b) or not np.allclose(a, b, rtol=1e-4, atol=1e-4):
            found.certain.append(
                "the initial weights, perhaps a warm start's, or the random keys are different"
            )
    if saved["trace"] and now["trace"] and not found.upgraded:
        if saved["trace"] != now["trace"] and (edited or not found.certain):
            culprit = " and ".join(edited) or "_loss, the model, the optimiser or what they call"
            change = f"the step computes something else: {culprit} changed"
            if not edited and saved.get("traced", now["traced"]) != now["traced"]:
                change = (
                    f"traced_settings was {tuple(saved['traced'])} and is now "
                    f"{tuple(now['traced'])} (a sweep adds those that it varies)"
                )
            found.certain.append(change)
    elif edited:
        (found.certain if found.upgraded or not saved["trace"] else found.possible).append(
            f"{' and '.join(edited)} changed"
        )

    if found.upgraded:  # otherwise the trace holds them
        found.certain += _changed(saved["traced_numbers"], now["traced_numbers"])
    loose = _changed(saved["others"], now["others"]) + _changed(saved["numbers"], now["numbers"])
    found.possible += [
        f"{change} (a name that starts with _ is not compared)"
        for change in loose
        if change not in found.certain
    ]
    if saved["versions"]["trainalgo"] == now["versions"]["trainalgo"]:
        own = [{name.partition(".")[0] for name in side["others"]} for side in (saved, now)]
        found.possible += [f"only one of them has {name}" for name in sorted(own[0] ^ own[1])]
    if saved["arguments"] != now["arguments"]:
        found.possible.append("run() got other arguments")
    if same_python:
        methods = sorted(saved["methods"].keys() & now["methods"].keys())
        found.possible += [
            f"{m} was edited" for m in methods if saved["methods"][m] != now["methods"][m]
        ]
        if steered and saved["callbacks"] != now["callbacks"]:
            found.possible.append("the callbacks, which may have steered it, are different")
    return found
