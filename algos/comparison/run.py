"""The stages of a comparison, in order."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from trainalgo.data import Dataset

from ..encoders import Pretrained
from ..engine.errors import DivergenceError, require
from ..engine.tracing.digests import array_digest, digest
from ..finetuning import pretrained_for
from ..runs.trained_run import COMPARISON_FILE, TrainedRun
from . import baselines, report
from .identity import of_encoder
from .networks import Recipe
from .report import SCRATCH, Comparison
from .stages import Outcome, Stages

STAGES = {"linear_probe": True, "finetune": False}  # whether each freezes the encoder


@dataclass
class Run:
    """One call. It holds on to the best encoder and network only, since each keeps its data."""

    stages: Stages
    recipe: Recipe | None
    summary: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    network: Any = None
    encoder: Any = None

    def pretrain(self, builders: dict[str, Any], identity: dict[str, Any]) -> Comparison:
        stages = self.stages
        # Mistakes in any method's settings should not wait for the others to train, nor leave a
        # folder that is claimed for them.
        for name, build in builders.items():
            try:
                build(None)
            except TypeError as error:
                require("has no keyword" not in str(error), str(error))
                raise TypeError(f"{name} cannot be constructed: {error}") from error
        return stages.run(
            identity,
            [*self.files, *builders, SCRATCH],
            lambda: replace(self)._pretrain_each(builders),
        )

    def _pretrain_each(self, builders: dict[str, Any]) -> Comparison:
        stages, self.methods, self.outcomes = self.stages, {}, {}
        if stages.is_new:
            stages.attach(self.files)
        for name, build in builders.items():
            algo = build(stages.folder(f"{name}/pretext"), execution=stages.execution())
            stages.note(f"Pre-training {name} on {algo.dataset.rows('train'):,} rows.")
            try:
                weights = algo.run()
            except DivergenceError as error:
                if len(builders) == 1:
                    raise
                self.methods[name] = {"error": str(error)}
                continue
            require(
                isinstance(weights, tuple) and len(weights) == 2 and weights[0] is not None,
                f"{name}.run() must return (params, state).",
            )
            if weights[0] is not algo.params:  # a run of the user's own chose others
                algo.params, algo.state = weights
            stages.attach(self.files)  # only now is it plain that the run was not refused
            self.methods[name] = {
                "steps": algo.step,
                "best_epoch": algo.best_epoch,
                "collapsed": algo.collapsed,
                "run": stages.name_of(algo.logdir),
            }
            if self.recipe:
                algo.project(self.recipe.rows.inputs, self.recipe.rows.target, "labelled")
            source = Pretrained.within(algo.model, algo.params, algo.state)
            self._use_labels(name, algo, source)
        require(self.encoder, "Every method diverged. Lower the learning rate.")
        return self._finish(source)

    def reuse(self, earlier: Any, dataset: Dataset, identity: dict[str, Any]) -> Comparison:
        source, stages = pretrained_for(earlier, dataset), self.stages
        if isinstance(earlier, TrainedRun):
            earlier = earlier.pretext_run()
        identity["data encoder"] = digest(map(array_digest, jax.tree.leaves(source[1:])))
        identity, origin = identity | of_encoder(source.encoder), earlier.logdir
        is_stage = origin and (origin.parent.parent / COMPARISON_FILE).exists()
        name = origin.parent.name if is_stage else "pretrained"

        def work() -> Comparison:
            stages.attach(self.files)
            copy = stages.keep_copy(origin, f"{name}/pretext")
            self.methods[name] = {"steps": earlier.step, "collapsed": False, "run": copy}
            self._use_labels(name, earlier, source)
            return self._finish(source)

        return stages.run(identity, [*self.files, name, SCRATCH], work)

    def _best(self, names: Any) -> str:
        """By the metric on the held-out labels. The test has no say."""
        assert self.recipe is not None
        metric, truth = self.recipe.metric, self.recipe.rows.held_out_target

        def standing(name: str) -> tuple[float, float]:
            held_out = self.outcomes[name].held_out
            merit = metric.merit(held_out, truth)
            return (metric.sign * metric(held_out, truth) if merit > -1e30 else merit), merit

        return max(names, key=standing)

    def _train_network(self, name: str, source: Pretrained, frozen: bool = False) -> None:
        assert self.recipe is not None
        self.outcomes[name], network = self.recipe.run(self.stages, name, source, frozen)
        if self._best(self.outcomes) == name:
            self.network = network

    def _use_labels(self, method: str, encoder: Any, source: Pretrained) -> None:
        if self.recipe:
            for stage, frozen in STAGES.items():
                self._train_network(f"{method}/{stage}", source, frozen)
        leads = self.recipe and self._best(self.outcomes).partition("/")[0] == method
        if leads or self.encoder is None:
            self.encoder = encoder
            own = self.methods[method]
            self.summary |= {"algo": method, "steps": own["steps"], "encoder": own["run"]}

    def _finish(self, source: Pretrained) -> Comparison:
        if self.recipe:
            self._add_baselines(self.recipe, source)
        self.summary["methods"] = self.methods
        self.stages.attach({"summary.json": self.summary})
        return Comparison(self.summary, self.network, self.encoder, self.stages.logdir)

    def _add_baselines(self, recipe: Recipe, source: Pretrained) -> None:
        rows, metric, pretrained = recipe.rows, recipe.metric, self._best(self.outcomes)
        self._train_network(SCRATCH, Pretrained(source.encoder, None, None))
        chosen = self._best(self.outcomes)
        linear = "logistic_regression" if rows.kind == "classification" else "ridge_regression"
        for name, fit in {
            linear: functools.partial(baselines.linear_model, rows, metric),
            "boosted_trees": functools.partial(baselines.boosted_trees, rows, metric, recipe.seed),
        }.items():
            self.outcomes[name] = self.stages.once(name, self.stages.key, fit, report.title(name))

        scored = report.score_all(self.outcomes, rows, metric)
        self.summary |= {
            "metric": metric.name,
            "labels": {
                "used": len(rows.target),
                "held_out": len(rows.held_out_target),
                "folds": len(rows.folds),
                "test": len(rows.test[1]) if rows.test else 0,
            },
            "verdict": report.verdict(scored, pretrained, rows, metric),
            "cautions": report.cautions(scored, chosen, rows, metric),
            "chosen": chosen,
            "model": self.outcomes[chosen].settings["run"],
            "settings": {name: outcome.settings for name, outcome in self.outcomes.items()},
        }
        if rows.ties.times is not None or rows.ties.groups is not None:
            self.summary["labels"]["held_out_by"] = "group" if rows.ties.times is None else "time"
        for split, entries in scored.items():
            for name, entry in entries.items():
                method, _, stage = name.rpartition("/")
                if method:
                    self.methods[method].setdefault(split, {})[stage] = entry
                if method in ("", self.summary["algo"]):
                    self.summary.setdefault(split, {})[stage] = entry
