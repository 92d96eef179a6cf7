"""`pretrain_and_compare`, and the stages that it goes through in order."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from trainalgo.data import Dataset

from ..encoders import Pretrained
from ..engine import hosts
from ..engine.errors import DivergenceError, require
from ..engine.options import Checkpoints, Execution, check_count
from ..engine.storage.locations import local_path, open_file
from ..engine.storage.run_directory import SUMMARY_FORMAT
from ..engine.tracing.digests import array_digest, digest
from ..finetuning import pretrained_for
from ..pretext.base import PretextTrainingAlgo
from ..pretext.defaults import all_methods, default_method, settings_for
from ..pretext.registry import find_methods
from ..pretrained.encoder import pretrained_in
from ..recipes.pretext import default_encoder, pretext_encoder
from ..runs.predictor import Predictor
from ..runs.trained_run import COMPARISON_FILE, TrainedRun, load_run
from ..views.defaults import default_views, kind_of
from ..views.drawing import are_views, check_views
from . import baselines, report
from .identity import Identity, of_data, of_encoder, of_views
from .networks import PROTOCOLS, NetworkTrainer
from .report import INITIAL, SCRATCH, Comparison
from .rows import check_splits, labelled_rows, pretext_data
from .scoring import Metric
from .stages import Outcome, Stages

Builders = Mapping[str, Callable[..., PretextTrainingAlgo]]  # by method, from a logdir
Encoder = PretextTrainingAlgo | TrainedRun


def pretrain_and_compare(
    logdir: str | os.PathLike[str] | None,
    dataset: Dataset,
    algo: Any = None,
    *,
    model: Any = None,
    from_run: str | os.PathLike[str] | Encoder | None = None,
    labels: int | float | None = None,
    folds: int | None = None,
    metric: str | None = None,
    task: str = "auto",
    finetune_rates: Sequence[float] | None = None,
    finetune_steps: int | None = None,
    seed: int = 0,
    checkpoints: Checkpoints | None = None,
    execution: Execution | None = None,
    attachments: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Comparison:
    """Pre-trains, probes and fine-tunes, beside baselines on the same labels.

    Called again with the same `logdir`, it resumes.

    Args:
        dataset: `train` and `validation` give labels; they and `unlabelled` give the rows to
            pre-train on; `test` is only scored.
        algo: a method's name, "all", "my_file.py:MyMethod", a subclass of `PretextTrainingAlgo`,
            or a list of these. Default: "q_match" for a table, "simclr" for images, and "ts2vec"
            for series.
        model: the encoder. Default: `pretext_encoder(dataset=dataset)`. One from `load_pretrained`
            is adapted, and only probed before and after.
        from_run: reuses an earlier encoder: a run directory, a loaded run or a pretext algorithm.
        labels: hides all labels but this many, or this fraction. 0 only pre-trains.
        folds: of the cross-validation; 1 holds out a fifth, or the `validation` split. Default: 1
            with such a split or above 2,000 labels; otherwise 5 for a table and 3 for other data.
            Folds keep copies together, and respect the groups and times of `dataset.holdout`.
        metric: what chooses and compares. Default: "accuracy", or "rmse" for numbers.
        task: as for `SupervisedTraining`.
        finetune_rates: tried in fine-tuning and from scratch. A table's probe tries ten times
            these.
        finetune_steps: the longest run tried. Default: 20 passes, within about 500 to 3,000 steps.
        attachments: JSON files, by name, to write to `logdir`.
        **settings: for the methods' constructors, such as `steps`, `patience` or `corruption`.
            `views` also serve in fine-tuning and from scratch.
    """
    require(
        not hosts.several(),
        "A comparison runs on one host. Pre-train on several with the method's own class, and pass "
        "that run as from_run.",
    )
    check_splits(dataset)
    check_count("seed", seed, least=0)
    earlier = None
    if from_run is not None:
        unused = [*settings.keys() - {"views"}, *(["algo"] if algo else [])]
        require(not unused, f"from_run skips pre-training, so leave out {', '.join(unused)}.")
        check_views("views", settings.get("views"))
        earlier = _earlier_encoder(from_run, model)
        model = pretrained_for(earlier, dataset).encoder
    elif model is None:
        asked = algo if isinstance(algo, list | tuple) else [algo]
        model = pretext_encoder(default_encoder(dataset, asked), dataset=dataset)
    kind, given = kind_of(dataset, model), settings.get("views")
    views = given if are_views(given) else default_views(dataset, model)
    protocol = PROTOCOLS[kind]
    rows = labelled_rows(dataset, labels, folds, task, seed, protocol.folds)
    trainer = None
    if rows:
        rates = protocol.rates if finetune_rates is None else np.atleast_1d(finetune_rates).tolist()
        chooser = Metric.named(rows.kind, metric)
        trainer = NetworkTrainer(rows, chooser, tuple(rates), finetune_steps, seed, kind, views)
        require(
            not pretrained_in(model) or (finetune_rates is None and finetune_steps is None),
            "A published encoder is only probed here, so leave out finetune_rates and "
            "finetune_steps. To fine-tune the adapted one, use FineTuning.",
        )
    folder = None if logdir is None else local_path(logdir)
    stages = Stages(folder, checkpoints or Checkpoints(), execution or Execution())
    run = ComparisonRun(stages, trainer, {"format": SUMMARY_FORMAT, "data": dataset.description})
    run.files = dict(attachments or {}) | {"summary.json": None}  # None removes an earlier summary
    if dataset.preprocessing:
        run.files["preprocessing.json"] = dataset.preprocessing.to_dict()
    identity: dict[str, Any] = {"seed": seed} | of_data(dataset, rows)
    if trainer:
        identity["metric"] = trainer.metric.name
        identity["finetune_rates"] = list(map(float, trainer.rates))
        identity["finetune_steps"] = finetune_steps
        identity |= of_views(views) if views else {}
    if earlier is not None:
        require(trainer, "from_run reuses an encoder for new labels, but there are none.")
        return run.reuse(earlier, dataset, identity)

    methods = find_methods(
        default_method(dataset, model) if algo is None else algo, all_methods(dataset, model)
    )
    data = pretext_data(dataset, seed, kind)
    if rows:
        settings.setdefault("labelled", rows.data["train"])
    builders = {
        name: functools.partial(
            method,
            dataset=data,
            model=model,
            seed=seed,
            checkpoints=stages.checkpoints(),
            **settings_for(method, list(methods.values()), settings, data, model),
        )
        for name, method in methods.items()
    }
    identity |= of_encoder(model)
    run.summary["pretext_rows"] = sum(map(data.rows, data))
    return run.pretrain(builders, identity | {"algo": " ".join(methods)})


def _earlier_encoder(from_run: str | os.PathLike[str] | Encoder, model: Any) -> Encoder:
    if isinstance(from_run, str | os.PathLike):
        return load_run(from_run, model)
    require(model is None, "from_run brings its own encoder; leave out model.")
    return from_run


@dataclass
class ComparisonRun:
    """One call of `pretrain_and_compare`.

    Attributes:
        trainer: None if there are no labels.
        files: JSON files to write to the folder, by name.
        methods, outcomes: the results so far, by method and by "method/stage".
        network, encoder: the best so far. No others are kept, since each keeps its data in memory.
    """

    stages: Stages
    trainer: NetworkTrainer | None
    summary: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    network: Predictor | None = None
    encoder: Encoder | None = None

    def pretrain(self, builders: Builders, identity: Identity) -> Comparison:
        # Each method is constructed once first, so that a mistake in its settings is reported
        # before anything trains or claims the folder.
        for name, build in builders.items():
            try:
                build(None)
            except TypeError as error:
                require("has no keyword" not in str(error), str(error))
                raise TypeError(f"{name} cannot be constructed: {error}") from error
        # Each attempt gets a copy, since the work starts again if it has to move to another folder.
        names = [*self.files, *builders, SCRATCH, INITIAL]
        return self.stages.run(identity, names, lambda: replace(self)._pretrain_each(builders))

    def _pretrain_each(self, builders: Builders) -> Comparison:
        stages, self.methods, self.outcomes = self.stages, {}, {}
        if stages.is_new:
            stages.attach(self.files)
        for name, build in builders.items():
            algo = build(stages.folder(f"{name}/pretext"), execution=stages.execution())
            stages.note(f"Pre-training {name} on {self.summary['pretext_rows']:,} rows.")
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
            stages.attach(self.files)  # after run(), which may refuse an earlier run's folder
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
        if origin and open_file(origin.parent.parent / COMPARISON_FILE).exists():
            name = origin.parent.name  # the method, in an earlier comparison's folder

        def work() -> Comparison:
            stages.attach(self.files)
            copy = stages.keep_copy(origin, f"{name}/pretext")
            self.methods[name] = {"steps": earlier.step, "collapsed": False, "run": copy}
            self._use_labels(name, earlier, source)
            return self._finish(source)

        return stages.run(identity, [*self.files, name, SCRATCH, INITIAL], work)

    def _best(self, names: Iterable[str]) -> str:
        """The outcome with the best metric on the held-out labels. The test is never used."""
        assert self.trainer is not None
        if not self.trainer.tunes:  # the folds would choose by chance, and a probe overfits least
            names = [name for name in names if name.endswith("/linear_probe")]
        metric, truth = self.trainer.metric, self.trainer.rows.held_out_target
        # A solved probe is the best of 3 tries and a fine-tune of 20, which flatters its accuracy.
        by_merit = self.trainer.kind != "table"

        def rank(name: str) -> tuple[float, float]:
            held_out = self.outcomes[name].held_out
            merit = metric.merit(held_out, truth)
            is_first = by_merit or np.isinf(merit)
            return merit if is_first else metric.sign * metric(held_out, truth), merit

        return max(names, key=rank)

    def _train_network(self, name: str, source: Pretrained, frozen: bool = False) -> None:
        assert self.trainer is not None
        self.outcomes[name], network = self.trainer.run(self.stages, name, source, frozen)
        if self._best(self.outcomes) == name:
            self.network = network

    def _use_labels(self, method: str, encoder: Encoder, source: Pretrained) -> None:
        if self.trainer:
            self._train_network(f"{method}/linear_probe", source, frozen=True)
            if not pretrained_in(source.encoder):
                self._train_network(f"{method}/finetune", source)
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
        initial = Pretrained(source.encoder, None, None)
        if not pretrained_in(source.encoder):
            self._train_network(SCRATCH, initial)
        if trainer.kind != "table":
            self._train_network(INITIAL, initial, frozen=True)
        chosen = self._best(self.outcomes)
        for name, fit in baselines.baselines_for(trainer.kind, rows, metric, trainer.seed).items():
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
