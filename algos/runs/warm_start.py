"""Copying whatever fits from other weights into a model's."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ..engine.adapters.base import adapt, lasting
from ..engine.adapters.layers import STATISTICS
from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.devices.state_holder import Weights
from ..engine.errors import ConfigError, listed, require
from ..engine.options import Rule
from ..engine.own_data import data_or_none
from ..engine.step.masks import matches, require_match
from ..engine.step.optimizers import frozen_state
from ..engine.step.state import seeded_rngs
from ..engine.step.trees import Tree, named_leaves, path_name, shapes, thaw
from ..tasks.task import MEMORY_KEY, Task
from . import heads, probes
from .heads import REGARDLESS

if TYPE_CHECKING:
    from ..base import TrainingAlgo

# Of sequences and images: what says where the examples come from, or how far they are padded.
NOT_ENCODING = frozenset(
    {"target", "classes", "length", "ragged", "text", "columns", "identifiers", "label_pattern"}
    | {"layout", "ranges"}
)
# These are changed on purpose, to suit the same weights to other data.
DATA_FIELDS = ("outputs", "length", "step_rescale")


@dataclass
class WarmStartReport:
    """Parameter paths, by what became of them.

    Attributes:
        loaded: copied from the source.
        mismatched: in both, with different shapes, and so left as they were.
        kept: not in the source, outside `match`, or a head that read another pooling.
        unused: in the source only.
        by_class: the output layer, if the classes differ. Each of the source's went to its new
            place by name, and a new class was left as it was.
        converted: the output layer, rescaled to predict what it did under another
            standardisation of the target, or other class weights.
        estimated: batch statistics that the source lacks, measured on the training data.
    """

    loaded: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    by_class: list[str] = field(default_factory=list)
    converted: list[str] = field(default_factory=list)
    estimated: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        found = {name: paths for name, paths in vars(self).items() if paths}
        return "\n".join(f"{name} {len(paths)}: {listed(paths)}" for name, paths in found.items())


class Source(NamedTuple):
    """Weights, and what is known of the model and the data that they were trained for."""

    params: Tree
    state: Tree
    model: Any = None
    task: Task | None = None
    classes: tuple[str, ...] | None = None
    preprocessing: Any = None


def _task_of(run: Any) -> Task | None:
    record = getattr(run, "memory", {}).get(MEMORY_KEY)
    return Task(**record) if record else None


def _source(algo: "TrainingAlgo", given: Any) -> Source:
    if hasattr(given, "params") and hasattr(given, "memory"):  # a run, loaded or live
        data = data_or_none(given) if hasattr(given, "_engine") else given
        known = {name: getattr(data, name, None) for name in ("classes", "preprocessing")}
        return Source(thaw(given.params), thaw(given.state), given.model, _task_of(given), **known)
    if isinstance(given, nn.Module):
        require(given.scope, "This Linen module is not bound to weights. Pass its variables.")
        variables = thaw(dict(given.variables))
        return Source(variables.get("params", {}), lasting(variables), given.clone(parent=None))
    if callable(given):  # an NNX module, or else refused
        return Source(*adapt(given).own_weights() or ({}, {}))
    is_pair = type(given) in (tuple, list) and len(given) == 2
    if is_pair and isinstance(given[0], Mapping):
        return Source(algo._adapter.plain(given[0]), algo._adapter.plain(given[1] or {}))
    if hasattr(given, "params"):  # a TrainState, Flax's or the engine's
        state = getattr(given, "state", {STATISTICS: getattr(given, STATISTICS, {})})
        return Source(algo._adapter.plain(given.params), thaw(state), getattr(given, "model", None))
    tree = algo._adapter.plain(given)
    if isinstance(tree, dict) and "params" in tree and "params" not in algo.params:
        return Source(tree["params"], lasting(tree))
    # The whole state of an NNX module has its statistics among its parameters.
    return Source(tree, {STATISTICS: tree})


def _renamed(path: str, rename: Mapping[str, str]) -> str:
    for old, new in rename.items():
        if not old or f"{path}/".startswith(f"{old}/"):
            return "/".join(part for part in (new, path[len(old) :].lstrip("/")) if part)
    return path


def _copy_fitting(
    target: Tree, source: Tree, match: Rule, rename: Mapping[str, str], report: WarmStartReport
) -> Tree:
    offered = {_renamed(path, rename): leaf for path, leaf in named_leaves(source).items()}

    def pick(key_path: tuple[object, ...], leaf: jax.Array) -> jax.Array:
        path = path_name(key_path)
        other = offered.pop(path, None)
        if other is None or not matches(match, path):
            report.kept.append(path)
        elif jnp.shape(other) != leaf.shape:
            report.mismatched.append(path)
        else:
            report.loaded.append(path)
            return jnp.array(other, leaf.dtype)
        return leaf

    result = jax.tree.map_with_path(pick, target)
    report.unused += offered
    return result


def encoding_of(preprocessing: Any) -> Any:
    """The part of a preprocessing that gives the features their meaning."""
    saved = preprocessing.to_dict()
    if "sequence" not in saved and "image" not in saved:
        return saved["columns"]
    kept = {name: value for name, value in saved.items() if name not in NOT_ENCODING}
    return kept | {"format": 1} if "sequence" in saved else kept  # later formats only add fields


def same_encoding(a: Any, b: Any) -> bool:
    """Of two preprocessings. Nothing is known of features that came without one."""
    return not (a and b) or encoding_of(a) == encoding_of(b)


def _check_encoding(algo: "TrainingAlgo", source: Source, loaded: list[str]) -> None:
    """A first layer of the right shape can still stand for other columns, tokens or scales."""
    ours = getattr(data_or_none(algo), "preprocessing", None)
    if same_encoding(source.preprocessing, ours):
        return
    old, new = (getattr(side, "sample_rate", None) for side in (source.preprocessing, ours))
    was, now = (getattr(unwrapped(m), "step_rescale", None) for m in (source.model, algo.model))
    if old and new and old != new and was and now:
        require(
            np.isclose(now, was * old / new, rtol=1e-3),
            f"The source heard {old:,} samples a second, and this data has {new:,}. Give the S5 "
            f"step_rescale={was * old / new:g}. {REGARDLESS}",
        )
        return
    weights, inputs = (algo.params, algo.state), probes.first_inputs(algo)
    first = probes.first_parameter(algo._adapter, weights, inputs)
    require(
        first not in loaded,
        f"The source's data was encoded in another way, so its {first} expects other features. "
        "Load this data with preprocessing=load_run(source).preprocessing, or leave that layer "
        f"out with match=. {REGARDLESS}",
    )


def _with_field(model: Any, name: str, value: Any) -> nn.Module:
    """`model` with one field of its encoder changed."""
    if unwrapped(model) is model:
        return model.clone(**{name: value})
    inner = model._wrapped()
    holder = next(field for field, held in vars(model).items() if held is inner)
    return model.clone(**{holder: _with_field(inner, name, value)})


def _other_fields(algo: "TrainingAlgo", source: Source) -> dict[str, str]:
    """The fields, such as an activation, under which the same weights compute something else."""
    theirs, ours = unwrapped(source.model), unwrapped(algo.model)
    if type(theirs) is not type(ours) or not isinstance(ours, nn.Module):
        return {}
    found, weights = {}, (source.params, source.state)
    for name in sorted(ours.__dataclass_fields__.keys() - {"parent", "name", *DATA_FIELDS}):
        old, new = getattr(theirs, name), getattr(ours, name)
        if old is new or repr(old) == repr(new):
            continue
        # A model that cannot take the source's weights differs in shapes, which the report shows.
        with suppress(Exception):
            inputs = probes.first_inputs(algo)
            before, after = adapt(source.model), adapt(_with_field(source.model, name, new))
            made = [
                jax.eval_shape(lambda a=a, x=inputs: a.init(seeded_rngs(0), lambda: x, thaw)[0])
                for a in (before, after)
            ]
            if shapes(made[0]) == shapes(made[1]) and not probes.agree(
                *(probes.forward(adapter, inputs)(weights) for adapter in (before, after))
            ):
                found[name] = f"{name} was {old!r} and is {new!r}"
    return found


def _with_head(algo: "TrainingAlgo", source: Source, new: Weights, report: WarmStartReport) -> Tree:
    theirs, ours = source.classes or (), getattr(data_or_none(algo), "classes", None) or ()
    params, report.by_class = heads.by_class(algo, new, report.loaded, theirs, ours)
    is_whole = not (report.by_class or report.kept or report.mismatched or report.unused)
    if is_whole and source.task and (task := _task_of(algo)):
        params, report.converted = heads.converted(algo, new, source.task, task)
    report.loaded = [p for p in report.loaded if p not in report.by_class + report.converted]
    return params


def _moments(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if path.rpartition("/")[2] in ("mean", "var")]


def _measured(algo: "TrainingAlgo", weights: Weights, paths: list[str]) -> Tree:
    """The state, with the batch statistics at `paths` as these weights give them."""
    state = weights[1]
    if not paths:
        return state
    lacking = (
        f"The weights came with no batch statistics for {listed(paths)}, and these cannot be "
        "measured on the training data. Pass the state as well as the params."
    )
    try:
        found = probes.batch_statistics(algo, weights, paths)
    except (ValueError, TypeError) as error:
        raise ConfigError(lacking) from error
    require(all(np.isfinite(values).all() for values in found.values()), lacking)
    measured = probes.changed(state[STATISTICS], found, lambda p, a: jnp.asarray(found[p], a.dtype))
    return state | {STATISTICS: measured}


def complete_statistics(algo: "TrainingAlgo") -> None:
    """For `params` that came without a state: measures the statistics that no step will update."""
    weights = (algo._engine.store.peek("params"), algo._engine.store.peek("state"))
    frozen = named_leaves(frozen_state(algo.groups, *weights).get(STATISTICS, {}))
    idle = algo._engine.epochs.only_evaluates
    if paths := _moments(path for path, on in frozen.items() if on or idle):
        algo.state = _measured(algo, weights, paths)


def start_from(
    algo: "TrainingAlgo", given: Any, match: Rule, rename: Mapping[str, str]
) -> WarmStartReport:
    """Gives `algo` the weights that fit. If it raises, `algo` is as it was."""
    from trainalgo.models.revisions import check_weights_suit

    source, report, copied = _source(algo, given), WarmStartReport(), WarmStartReport()
    check_weights_suit(source.model, algo.model)
    require_match(match, list(named_leaves(algo.params)), "warm_start")
    for old in filter(None, rename):
        require_match(old, list(named_leaves(source.params)), "warm_start's rename")
    fields = _other_fields(algo, source)
    # Of the built-in models, only the head reads what is pooled.
    is_built_in = type(unwrapped(algo.model)).__module__.startswith("trainalgo.")
    pooled = is_built_in and bool(fields.pop("pool", None))
    require(
        not fields,
        f"The source's weights fit, but its model computes something else with them: "
        f"{'; '.join(fields.values())}. Give this model the source's values. {REGARDLESS}",
    )

    def wanted(path: str) -> bool:
        return matches(match, path) and not (pooled and matches("head", path))

    params = _copy_fitting(algo.params, source.params, wanted, rename, report)
    require(report.loaded, f"No parameter of the source fits; rename= maps paths.\n{report}")
    _check_encoding(algo, source, report.loaded)
    state = {
        name: _copy_fitting(
            tree,
            source.state.get(name, {}),
            wanted,
            rename,
            copied if name == STATISTICS else WarmStartReport(),
        )
        for name, tree in algo.state.items()
    }
    report.unused = [path for path in report.unused if path not in copied.loaded]
    layers = {path.rpartition("/")[0] for path in report.loaded}
    left = _moments(copied.kept + copied.mismatched)
    report.estimated = [p for p in left if not copied.loaded or p.rpartition("/")[0] in layers]
    state = _measured(algo, (params, state), report.estimated)
    algo.params, algo.state = _with_head(algo, source, (params, state), report), state
    if not algo.step:  # some optimisers keep a copy of the weights that they began from
        algo.optimizer_state = None
    return report
