"""Showing that an edit of the loss has only added metrics, so that the run is still the same.

The identity's "metrics" records each program that the run has used: its batch's shapes, its metrics
and a digest of all that it computes. The edited loss is traced for the same batches. Without its
new metrics, each trace must have the recorded digest.
"""

import math
from collections.abc import Collection
from typing import Any
from weakref import WeakSet

import jax
import numpy as np

from trainalgo.data.nesting import NestedColumn, NestedKey

from ..algorithm.interface import Algorithm
from ..algorithm.outside_loss import OutsideLoss, code_from
from ..devices.step_programs import EvalProgram, Programs, TracedStep
from ..run_state import RunState
from ..step.metrics import Collected, Tally
from ..step.trees import Batch
from ..tracing.digests import digest
from ..tracing.output_digests import output_digest
from .containers import outline, rebuilt
from .json_values import is_encodable

Program = TracedStep | EvalProgram
Entry = dict[str, Any]


def _metrics(program: Program) -> dict[str, Tally | Collected]:
    outputs = program.outputs
    return outputs[1].tallies if isinstance(program, TracedStep) else outputs[0] | outputs[1]


def _digest(algo: Algorithm, program: Program, names: Collection[str]) -> str:
    """Of the new state and the metrics in `names`, with the functions that finish those."""
    metrics = _metrics(program)
    dropped = {id(metric) for name, metric in metrics.items() if name not in names}
    outputs: list[str | None] = []
    parts = jax.tree.leaves_with_path(program.outputs, lambda x: isinstance(x, Tally | Collected))
    for path, part in parts:
        name = None if id(part) in dropped else jax.tree_util.keystr(path)
        outputs += [name] * len(jax.tree.leaves(part))
    paths = [path for path, _ in jax.tree.leaves_with_path(program.arguments)]
    computed = output_digest(program.jaxpr, [*map(jax.tree_util.keystr, paths)], outputs)
    code = code_from(algo, (), hashing=True)
    for name, metric in sorted(metrics.items()):
        if name in names:
            code.follow(metric.finish if isinstance(metric, Tally) else metric.compute, name=name)
    return digest([computed, ascii(code.facts())])


def _batch_record(batch: Batch) -> Entry:
    """A batch's containers, shapes and nested keys, as plain values."""
    leaves = jax.tree.leaves_with_path(batch)
    keys = (getattr(part, "key", None) for path, _ in leaves for part in path)
    return {
        "outline": outline(batch),
        "leaves": [[leaf.dtype.name, list(leaf.shape)] for _, leaf in leaves],
        "paths": {
            str(key): [list(key.path), isinstance(key, NestedColumn)]
            for key in keys
            if isinstance(key, NestedKey)
        },
    }


def _batch_like(record: Entry) -> Batch:
    """The reverse of `_batch_record`. A class of the user's becomes a named tuple."""
    leaves = (jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for dtype, shape in record["leaves"])
    keys = {
        name: (NestedColumn if is_column else NestedKey).of(tuple(path), name)
        for name, (path, is_column) in record["paths"].items()
    }

    def with_keys(node: Any) -> Any:
        if type(node) is not dict:
            return node
        return {keys.get(key, key): with_keys(part) for key, part in node.items()}

    return with_keys(rebuilt(record["outline"], leaves))


def _entry(algo: Algorithm, program: Program) -> Entry:
    names = sorted(_metrics(program))
    return {
        "trains": isinstance(program, TracedStep),
        "batch": _batch_record(program.arguments[2]),
        "names": names,
        "digest": _digest(algo, program, names),
    }


class MetricRecord:
    """Keeps the identity's "metrics" up to date.

    Attributes:
        stored: its "programs" become None once they no longer tell all that the loss has done.
    """

    def __init__(self, algo: Algorithm, run: RunState) -> None:
        self._algo, self._run = algo, run
        self._seen: WeakSet[Program] = WeakSet()
        self.stored: dict[str, Any] = {"programs": {}}

    def note(self, program: Program) -> None:
        """For each program as it is used."""
        if self.stored["programs"] is None or program in self._seen:
            return
        self._seen.add(program)
        try:
            entry = _entry(self._algo, program)
        except Exception:  # the record only ever lets an edit through, so a run can do without it
            return self.join(None)
        # Length buckets trace the loss at shapes that no program states.
        is_complete = self._algo.length_buckets == 1 and is_encodable(entry)
        key = digest([ascii([entry["trains"], entry["batch"]])])
        self.join({key: entry} if is_complete else None)

    def join(self, more: dict[str, Entry] | None) -> None:
        """Adds programs. None stands for ones that are unknown."""
        known = self.stored["programs"]
        if known is None or more is None or any(known.get(k, e) != e for k, e in more.items()):
            self.stored["programs"] = None
        else:
            self.stored["programs"] = known | more

    def _traced(self, programs: Programs, key: str, entry: Entry) -> Program:
        run, batch = self._run, _batch_like(entry["batch"])
        state, placement = run.train.complete(), run.train.placement
        if entry["trains"]:
            return programs.training.get(key, lambda v: TracedStep(v, state, batch, placement))[0]
        weights = run.weights()
        return programs.evaluation.get(key, lambda v: EvalProgram(v, weights, batch, placement))[0]

    def addition(self, recorded: dict[str, Entry]) -> "Addition | None":
        """None unless the loss gives all that the `recorded` programs did, and further metrics."""
        programs, traced = Programs(self._algo), {}
        try:
            for key, entry in recorded.items():
                program = traced[key] = self._traced(programs, key, entry)
                if _digest(self._algo, program, entry["names"]) != entry["digest"]:
                    return None
            found = Addition(self._algo, recorded, traced)
        except Exception:  # a loss that cannot take these batches is another loss
            return None
        return found if found.names else None


class Addition:
    """The metrics that an edit has added.

    Attributes:
        programs: the record of the same programs, as they are now.
    """

    def __init__(
        self, algo: Algorithm, recorded: dict[str, Entry], traced: dict[str, Program]
    ) -> None:
        self._pairs = [(recorded[key]["names"], program) for key, program in traced.items()]
        self.programs = {key: _entry(algo, program) for key, program in traced.items()}
        self.names = sorted({n for old, new in self._pairs for n in _metrics(new) if n not in old})

    def widen(self, position: dict[str, Any]) -> None:
        """Gives the open epoch's sums and row the new metrics as NaN, since steps lack them."""
        sums, epoch = position["partial"], position["progress"]["open"]
        for old, program in self._pairs:
            trains = isinstance(program, TracedStep)
            tallies = {n: m for n, m in sorted(_metrics(program).items()) if isinstance(m, Tally)}
            new = [n for n, m in tallies.items() if n not in old and (m.finish or not m.sums.shape)]
            for prefix, _, name in (c.rpartition("/") for c in list(epoch["row"] if epoch else ())):
                if name == "loss" and (prefix == "train") == trains:
                    epoch["row"] |= {f"{prefix}/{metric}": math.nan for metric in new}
            if trains and sums and sums["names"] == old:
                is_old = np.concatenate(
                    [np.full(m.sums.size, n in old) for n, m in tallies.items()]
                )
                sums["names"] = list(tallies)
                for part in ("totals", "logged", "before_call"):
                    if sums.get(part) is not None:
                        wide = np.full((2, len(is_old)), np.nan, sums[part].dtype)
                        wide[:, is_old] = sums[part]
                        sums[part] = wide if part == "logged" else jax.device_put(wide)


def without_loss(
    before: dict[str, Any], now: dict[str, Any], outside: OutsideLoss
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The identities without their traces, and without the code that only the loss reaches."""

    def trimmed(identity: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
        common = outside.values & before["code"].keys()
        kept = {n: v for n, v in identity["code"].items() if n in common or n.startswith("the ")}
        return identity | {"trace": None, "code": kept | facts}

    return trimmed(before, before["metrics"]["code"]), trimmed(now, outside.facts)
