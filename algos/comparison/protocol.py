"""The stages of a comparison, in order."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import jax
import numpy as np

from trainalgo.algos.comparison import baselines, report
from trainalgo.algos.comparison.methods import find_methods, settings_for
from trainalgo.algos.comparison.networks import Recipe
from trainalgo.algos.comparison.report import SCRATCH, Comparison
from trainalgo.algos.comparison.rows import check_splits, labelled_rows, pretext_data
from trainalgo.algos.comparison.scoring import Metric
from trainalgo.algos.comparison.stages import RECORD, Outcome, Stages
from trainalgo.algos.downstream import pretrained_for
from trainalgo.algos.encoders import Pretrained
from trainalgo.algos.engine.errors import DivergenceError, require
from trainalgo.algos.engine.files import local_path
from trainalgo.algos.engine.fingerprints import array_digest, describe, digest
from trainalgo.algos.engine.options import Checkpoints, Execution, check_count
from trainalgo.algos.pretext import DEFAULT_ENCODER, DEFAULT_METHOD, FINETUNE_RATES
from trainalgo.algos.trained_run import TrainedRun, load_run
from trainalgo.data import Dataset
from trainalgo.models import MLP

SUMMARY_FORMAT = 1
STAGES = {"linear_probe": True, "finetune": False}  # whether each freezes the encoder


def pretrain_and_compare(
    logdir: str | os.PathLike[str] | None,
    dataset: Dataset,
    algo: Any = None,
    *,
    model: Any = None,
    from_run: Any = None,
    labels: int | float | None = None,
    folds: int | None = None,
    metric: str | None = None,
    task: str = "auto",
    finetune_rates: Sequence[float] = FINETUNE_RATES,
    finetune_steps: int | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    execution: Execution | None = None,
    attachments: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Comparison:
    """Pre-trains, probes and fine-tunes, beside three baselines on the same labels.

    Called again with the same `logdir`, it resumes.

    Args:
        dataset: `train` and `validation` give labels; they and `unlabelled` give the rows to
            pre-train on; `test` is only scored.
        algo: a method's name (default "q_match"), "all", "my_file.py:MyMethod", a subclass of
            `PretextTrainingAlgo`, or a list of these.
        model: the encoder. Default: an MLP of three layers of 256, with batch norm.
        from_run: reuses an earlier encoder: a run directory, a loaded run or a pretext algorithm.
        labels: hides all labels but this many, or this fraction. 0 only pre-trains.
        folds: of the cross-validation; 1 holds out a fifth, or the `validation` split. Default: 5
            for up to 2,000 labels and no such split, otherwise 1.
        metric: what chooses and compares. Default: "accuracy", or "rmse" for numbers.
        task: as for `SupervisedTraining`.
        finetune_rates: tried in fine-tuning and from scratch. The probe tries ten times these.
        finetune_steps: the longest run tried. Default: 20 passes, within 500 to 3,000 steps.
        attachments: JSON files, by name, to write to `logdir`.
        **settings: for the methods' constructors, such as `steps`, `patience` or `corruption`.
    """
    check_splits(dataset)
    check_count("seed", seed, least=0)
    rows = labelled_rows(dataset, labels, folds, task, seed)
    recipe = None
    if rows:
        rates = tuple(np.atleast_1d(finetune_rates).tolist())
        recipe = Recipe(rows, Metric.named(rows.kind, metric), rates, finetune_steps, seed)
    stages = Stages(
        None if logdir is None else local_path(logdir),
        checkpoints or Checkpoints(),
        execution or Execution(),
    )
    run = _Run(stages, recipe, {"format": SUMMARY_FORMAT, "data": dataset.description})
    run.files = dict(attachments or {}) | {"summary.json": None}  # an earlier one is outdated
    if dataset.preprocessing:
        run.files["preprocessing.json"] = dataset.preprocessing.to_dict()
    identity: dict[str, Any] = {"seed": seed}
    for split, arrays in dataset.splits.items():
        identity[f"data {split!r}"] = digest(array_digest(arrays[key]) for key in sorted(arrays))
    if recipe:
        identity |= {"labels": len(recipe.rows.target), "folds": len(recipe.rows.folds)}
        identity |= {"task": recipe.rows.kind, "metric": recipe.metric.name}
        identity |= {"finetune_rates": list(map(float, recipe.rates))}
        identity |= {"finetune_steps": finetune_steps}

    if from_run is not None:
        unused = [*settings, *(["algo"] if algo else [])]
        require(not unused, f"from_run skips pre-training, so leave out {', '.join(unused)}.")
        require(recipe, "from_run reuses an encoder for new labels, but there are none.")
        is_path = isinstance(from_run, str | os.PathLike)
        require(is_path or model is None, "from_run brings its own encoder; leave out model.")
        return run.reuse(load_run(from_run, model) if is_path else from_run, dataset, identity)

    methods, data = (
        find_methods(DEFAULT_METHOD if algo is None else algo),
        pretext_data(dataset, seed),
    )
    model = MLP(None, **cast(Any, DEFAULT_ENCODER)) if model is None else model
    settings.setdefault("batch_size", 256)
    check_count("batch_size", settings["batch_size"], least=2)
    builders = {
        name: functools.partial(
            method,
            dataset=data,
            model=model,
            seed=seed,
            checkpoints=stages.checkpoints(),
            **settings_for(method, list(methods.values()), settings, data),
        )
        for name, method in methods.items()
    }
    identity |= describe("model", model)
    run.key = digest([str(identity)])
    run.summary["pretext_rows"] = sum(map(data.rows, data))
    return run.pretrain(builders, identity | {"algo": " ".join(methods)})


@dataclass
class _Run:
    """One call. It holds on to the best encoder and network only, since each keeps its data."""

    stages: Stages
    recipe: Recipe | None
    summary: dict[str, Any]
    key: str = ""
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
        return stages.run(identity, lambda: replace(self)._pretrain_each(builders))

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
                algo.project(self.recipe.rows.features, self.recipe.rows.target, "labelled")
            source = Pretrained.within(algo.model, algo.params, algo.state)
            self._use_labels(name, algo, source)
        require(self.encoder, "Every method diverged. Lower the learning rate.")
        return self._finish(source)

    def reuse(self, earlier: Any, dataset: Dataset, identity: dict[str, Any]) -> Comparison:
        source, stages = pretrained_for(earlier, dataset), self.stages
        if isinstance(earlier, TrainedRun):
            earlier = earlier._pretext_run()[0]
        identity["data encoder"] = digest(map(array_digest, jax.tree.leaves(source[1:])))
        self.key, origin = digest([str(identity)]), earlier.logdir
        is_stage = origin and (origin.parent.parent / RECORD).exists()
        name = origin.parent.name if is_stage else "pretrained"

        def work() -> Comparison:
            stages.attach(self.files)
            copy = stages.keep_copy(origin, f"{name}/pretext")
            self.methods[name] = {"steps": earlier.step, "collapsed": False, "run": copy}
            self._use_labels(name, earlier, source)
            return self._finish(source)

        return stages.run(identity, work)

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
        self.outcomes[name], network = self.recipe.run(self.stages, name, self.key, source, frozen)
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
            self.outcomes[name] = self.stages.once(name, self.key, fit, report.title(name))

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
        for split, entries in scored.items():
            for name, entry in entries.items():
                method, _, stage = name.rpartition("/")
                if method:
                    self.methods[method].setdefault(split, {})[stage] = entry
                if method in ("", self.summary["algo"]):
                    self.summary.setdefault(split, {})[stage] = entry
