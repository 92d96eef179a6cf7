"""The stages of a comparison, in order."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from trainalgo.data import Dataset

from ..encoders import Pretrained
from ..engine.errors import DivergenceError, require
from ..engine.tracing.digests import array_digest, digest
from ..finetuning import pretrained_for
from ..pretext.base import PretextTrainingAlgo
from ..runs.predictor import Predicting
from ..runs.trained_run import COMPARISON_FILE, TrainedRun
from . import baselines, report
from .identity import Identity, of_encoder
from .networks import NetworkTrainer
from .report import SCRATCH, Comparison
from .stages import Outcome, Stages

STAGES = {"linear_probe": True, "finetune": False}  # True: the encoder is frozen
Builders = Mapping[str, Callable[..., PretextTrainingAlgo]]  # by method, from a logdir
Encoder = PretextTrainingAlgo | TrainedRun


@dataclass
class ComparisonRun:
    """One call of `pretrain_and_compare`.

    Attributes:
        trainer: None if there are no labels.
        files: JSON files to write to the folder, by name.
        methods, outcomes: the results so far, by method and by "method/stage".
        network, encoder: the best so far. Others are let go, since each keeps its data in memory.
    """

    stages: Stages
    trainer: NetworkTrainer | None
    summary: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    network: Predicting | None = None
    encoder: Encoder | None = None

    def pretrain(self, builders: Builders, identity: Identity) -> Comparison:
        stages = self.stages
        # Each method is constructed once first, so that a mistake in its settings is reported
        # before anything trains or claims the folder.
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

    def _pretrain_each(self, builders: Builders) -> Comparison:
        stages, self.methods, self.outcomes = self.stages, {}, {}
        if stages.is_new:
            stages.attach(self.files)
        for name, build in builders.items():
            algo = build(stages.folder(f"{name}/pretext"), execution=stages.execution())
            stages.note(f"Pre-training {name} on {algo.as_dataset().rows('train'):,} rows.")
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
            if weights[0] is not algo.params:  # a user's own `run` returned other weights
                algo.params, algo.state = weights
            stages.attach(self.files)  # only now, since the folder might have refused the run
            self.methods[name] = {
                "steps": algo.step,
                "best_epoch": algo.best_epoch,
                "collapsed": algo.collapsed,
                "run": stages.name_of(algo.logdir),
            }
            if self.trainer:
                algo.project(self.trainer.rows.inputs, self.trainer.rows.target, "labelled")
            source = Pretrained.within(algo.model, algo.params, algo.state)
            self._use_labels(name, algo, source)
        require(self.encoder, "Every method diverged. Lower the learning rate.")
        return self._finish(source)

    def reuse(self, earlier: Encoder, dataset: Dataset, identity: Identity) -> Comparison:
        """Uses the labels with an encoder that an earlier run pre-trained."""
        source, stages = pretrained_for(earlier, dataset), self.stages
        if isinstance(earlier, TrainedRun):
            earlier = earlier.pretext_run()
        identity["data encoder"] = digest(map(array_digest, jax.tree.leaves(source[1:])))
        identity, origin = identity | of_encoder(source.encoder), earlier.logdir
        name = "pretrained"
        if origin and (origin.parent.parent / COMPARISON_FILE).exists():
            name = origin.parent.name  # the method, in an earlier comparison's folder

        def work() -> Comparison:
            stages.attach(self.files)
            copy = stages.keep_copy(origin, f"{name}/pretext")
            self.methods[name] = {"steps": earlier.step, "collapsed": False, "run": copy}
            self._use_labels(name, earlier, source)
            return self._finish(source)

        return stages.run(identity, [*self.files, name, SCRATCH], work)

    def _best(self, names: Iterable[str]) -> str:
        """The outcome with the best metric on the held-out labels. The test is never used."""
        assert self.trainer is not None
        metric, truth = self.trainer.metric, self.trainer.rows.held_out_target

        def rank(name: str) -> tuple[float, float]:
            held_out = self.outcomes[name].held_out
            merit = metric.merit(held_out, truth)
            return (metric.sign * metric(held_out, truth) if merit > -1e30 else merit), merit

        return max(names, key=rank)

    def _train_network(self, name: str, source: Pretrained, frozen: bool = False) -> None:
        assert self.trainer is not None
        self.outcomes[name], network = self.trainer.run(self.stages, name, source, frozen)
        if self._best(self.outcomes) == name:
            self.network = network

    def _use_labels(self, method: str, encoder: Encoder, source: Pretrained) -> None:
        if self.trainer:
            for stage, frozen in STAGES.items():
                self._train_network(f"{method}/{stage}", source, frozen)
        leads = self.trainer and self._best(self.outcomes).partition("/")[0] == method
        if leads or self.encoder is None:
            self.encoder = encoder
            own = self.methods[method]
            self.summary |= {"algo": method, "steps": own["steps"], "encoder": own["run"]}

    def _finish(self, source: Pretrained) -> Comparison:
        if self.trainer:
            self._add_baselines(self.trainer, source)
        self.summary["methods"] = self.methods
        self.stages.attach({"summary.json": self.summary})
        return Comparison(self.summary, self.network, self.encoder, self.stages.logdir)

    def _add_baselines(self, trainer: NetworkTrainer, source: Pretrained) -> None:
        rows, metric, pretrained = trainer.rows, trainer.metric, self._best(self.outcomes)
        self._train_network(SCRATCH, Pretrained(source.encoder, None, None))
        chosen = self._best(self.outcomes)
        linear = "logistic_regression" if rows.kind == "classification" else "ridge_regression"
        for name, fit in {
            linear: functools.partial(baselines.linear_model, rows, metric),
            "boosted_trees": functools.partial(baselines.boosted_trees, rows, metric, trainer.seed),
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
