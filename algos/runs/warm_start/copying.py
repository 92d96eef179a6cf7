"""Copying whatever fits from other weights into a model's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...engine.adapters.layers import STATISTICS
from ...engine.adapters.sequence_inputs import unwrapped
from ...engine.algorithm.interface import Algorithm
from ...engine.errors import listed, require
from ...engine.options import Rule
from ...engine.step.masks import matches, require_match
from ...engine.step.trees import Tree, named_leaves, path_name
from ...lora import ADAPTERS, merged_weights, plain_path
from ..run_info import RunInfo
from .heads import convert_outputs, reorder_classes
from .probes import REGARDLESS, Probe
from .sources import changed_fields, check_encoding, read_source
from .statistics import measured_state, moments_among
from .tensor_files import renamed


@dataclass
class WarmStartReport:
    """Parameter paths, by what became of them.

    Attributes:
        loaded: copied from the source.
        mismatched: in both, with different shapes, and so left as they were.
        kept: not in the source, outside `match`, or a head that read another pooling.
        unused: in the source only.
        by_class: the output layer, if the classes, labels or targets differ. Each of the source's
            went to its new place by name, and a new one was left as it was.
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


def _copy_fitting(
    target: Tree, source: Tree, match: Rule, rename: Mapping[str, str], report: WarmStartReport
) -> Tree:
    offered = {renamed(path, rename): leaf for path, leaf in named_leaves(source).items()}
    adapted = {path.removesuffix("/kernel") for path in offered if matches(match, path)}

    def pick(key_path: tuple[object, ...], leaf: jax.Array) -> jax.Array:
        path = path_name(key_path)
        if ADAPTERS in path.split("/"):  # the source's are merged, so these must add nothing
            layer, _, factor = plain_path(path).rpartition("/")
            return 0 * leaf if factor == "up" and layer in adapted else leaf
        other = offered.pop(plain_path(path), None)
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


def start_from(
    algo: Algorithm, given: Any, match: Rule, rename: Mapping[str, str]
) -> WarmStartReport:
    """Gives `algo` the weights that fit. If this raises, `algo` is unchanged."""
    from trainalgo.models.revisions import check_weights_suit

    probe, report, statistics = Probe(algo), WarmStartReport(), WarmStartReport()
    source = read_source(probe, given, rename)
    plain = merged_weights(source.params), merged_weights(source.state)
    check_weights_suit(source.model, algo.model)
    require_match(match, list(named_leaves(algo.params)), "warm_start")
    for old in filter(None, rename):
        require_match(old, list(named_leaves(plain[0])), "warm_start's rename")
    fields = changed_fields(probe, source)
    # In a built-in model, a changed `pool` affects only the head, so all other layers are copied.
    is_built_in = type(unwrapped(algo.model)).__module__.startswith("trainalgo.")
    pooled = is_built_in and bool(fields.pop("pool", None))
    require(
        not fields,
        f"The source's weights fit, but its model computes something else with them: "
        f"{'; '.join(fields.values())}. Give this model the source's values. {REGARDLESS}",
    )

    def wanted(path: str) -> bool:
        return matches(match, path) and not (pooled and matches("head", path))

    params = _copy_fitting(algo.params, plain[0], wanted, rename, report)
    require(report.loaded, f"No parameter of the source fits; rename= maps paths.\n{report}")
    check_encoding(probe, source, report.loaded)
    state = {}
    for name, tree in algo.state.items():
        noted = statistics if name == STATISTICS else WarmStartReport()
        state[name] = _copy_fitting(tree, plain[1].get(name, {}), wanted, rename, noted)
    report.unused = [path for path in report.unused if path not in statistics.loaded]
    layers = {path.rpartition("/")[0] for path in report.loaded}
    left = moments_among(statistics.kept + statistics.mismatched)
    report.estimated = [p for p in left if not statistics.loaded or p.rpartition("/")[0] in layers]
    state = measured_state(probe, (params, state), report.estimated)

    theirs, ours, copied = source.info, RunInfo.of(algo), (probe.adapter.turned(params), state)
    task, names = theirs.task, (_named_outputs(theirs), _named_outputs(ours))
    copied, report.by_class = reorder_classes(probe, copied, report.loaded, *names)
    is_renamed = bool(report.by_class)
    if task and task.kind == "regression" and is_renamed and set(names[0]) == set(names[1]):
        order = [names[0].index(name) for name in names[1]]  # each target keeps its units
        center, spread = (np.broadcast_to(x, len(order))[order] for x in (task.center, task.spread))
        task, is_renamed = replace(task, center=center, spread=spread), False
    if task and ours.task and not (is_renamed or report.kept or report.mismatched or report.unused):
        copied, report.converted = convert_outputs(probe, copied, task, ours.task)
    report.loaded = [p for p in report.loaded if p not in report.by_class + report.converted]
    algo.params, algo.state = probe.adapter.turned(copied[0]), copied[1]
    if not algo.step:  # some optimisers keep a copy of the weights that they began from
        algo.optimizer_state = None
    return report


def _named_outputs(info: RunInfo) -> tuple[str, ...]:
    """Empty for a single target, whose output may go on to predict one of another name."""
    return info.output_names if len(info.output_names) > 1 else ()
