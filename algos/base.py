"""`TrainingAlgo`, the class that every algorithm extends."""

import abc
import functools
import inspect
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from trainalgo.data import Dataset
from trainalgo.data.loaders.whole import WholeBatches
from trainalgo.data.nesting import nested
from trainalgo.data.seen_rows import NO_ROWS, without_seen

from .base_attributes import AlgorithmAttributes
from .encoders import encoder_rename
from .engine.adapters import adapt
from .engine.algorithm import settings
from .engine.algorithm.interface import default_hook, only_evaluates
from .engine.algorithm.own_data import data_if_read
from .engine.algorithm.step_spec import forward_of, hyper_of, spec_of
from .engine.controls import RunControls
from .engine.devices.initialization import first_fields
from .engine.diagnostics.checks import CheckReport, run_checks
from .engine.errors import require
from .engine.options import (
    Checkpoints,
    EarlyStopping,
    Execution,
    Group,
    Optimization,
    Rule,
    Schedule,
    check_count,
)
from .engine.step import masks
from .engine.step.optimizers import check_optimizer
from .engine.step.spec import Hyper, Objective, Phase, StepSpec
from .engine.step.state import Aux, Context, Rngs, TrainState, advance_rngs
from .engine.step.trees import Batch, Tree
from .engine.storage.locations import local_path
from .engine.wiring import Engine
from .range_test import RangeTest, range_test
from .runs.forward import in_batches
from .runs.trained_run import TrainedRun, load_run
from .runs.warm_start.copying import WarmStartReport, start_from
from .runs.warm_start.statistics import complete_statistics
from .runs.warm_start.trained_rows import trained_rows


class _Default(float):
    """Tells the default rate from the same number passed on purpose."""


_DEFAULT_RATE = _Default(1e-3)


class TrainingAlgo(AlgorithmAttributes):
    """Subclass it, and write `_loss` and `run`.

        class Regression(TrainingAlgo):
            def _loss(self, params, state, batch, ctx):
                out, state = self.apply(params, state, ctx, batch["features"])
                return ((out - batch["target"]) ** 2).mean(), Aux(state)

            def run(self):
                return self.fit()

    `_loss` is traced by JAX, so it must be pure; `run` is ordinary Python. Whatever `_loss` reads
    from `self` is watched, and a new value takes effect on the next step.

    Args:
        logdir: the folder for TensorBoard events and checkpoints. A run found there is resumed.
            None writes nothing.
        dataset: a `trainalgo.data.Dataset`, a loader, a dict of splits, or an object with
            `get_train_ds` or `get_pretext_ds`. With None, `_loss` gets an empty batch.
        batch_size: rows per update. It may be None without a dataset, or with whole batches.
        model: a Linen, NNX or Equinox module, the last perhaps paired with its `State`; or None
            beside `params`.
        eval_model: its twin for evaluation, if `train=False` is not how it changes mode.
        learning_rate: a number or an Optax schedule.
        epochs: the budget, unless `steps` is given.
        params: starting parameters. Default: initialised from the first batch.
        state: starting values of the other collections, such as "batch_stats".
        writer: an object that replaces the TensorBoard writer; or "mlflow", "wandb" or a list of
            names and objects, which are written to beside it.
        weight_decay: decoupled, and never applied to biases or normalisation layers.
        weight_decay_mask: narrows it further: a boolean tree, or a function of the parameters.
        rngs: keys by stream name, in place of those that come from the seed.
        seed: decides the initial weights, the order of the data and every key.
        optimizer: a name ("adamw", "adam", "sgd", "momentum", "rmsprop", "lion", "muon"), a
            function of the rate, or an Optax transformation, which brings its own rate and decay.
        steps: the budget in steps. 0 only evaluates.
        steps_per_epoch: default: one pass over the training rows.
        eval_batch_size: one size, or one per split. Default: `batch_size`.
        side_batches: further splits that each step draws from, with the rows of each. A training
            batch holds them under their names, as `batch["unlabelled"]["features"]`.
        length_buckets: above 1, a training batch holds rows of like `lengths`, and is cut to one
            of at most this many lengths. The step is compiled once for each.
        schedule: a `Schedule`, or just its shape.
        groups: `Group`s of parameters with settings of their own.
        callbacks: functions of `(algo, row)`, called with the history row after each epoch.
    """

    traced_settings: tuple[str, ...] = ()
    """Numeric attributes that `_loss` gets as traced values, so that changing them is free."""
    decay_scope: Rule = "*"
    """The parameters that weight decay may reach, as a `Group` pattern."""
    is_pretext = False
    """Whether training reads no labels. A warm start from such a run may score its rows."""

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None,
        dataset: Any,
        batch_size: int | None,
        model: Any,
        eval_model: Any = None,
        learning_rate: float | Callable[[Any], Any] = _DEFAULT_RATE,
        epochs: int = 10,
        params: Tree = None,
        state: Tree = None,
        writer: Any = None,
        weight_decay: float = 0.0,
        weight_decay_mask: Tree = None,
        rngs: Rngs | None = None,
        *,
        seed: int = 0,
        optimizer: Any = None,
        steps: int | None = None,
        steps_per_epoch: int | None = None,
        eval_batch_size: int | dict[str, int] | None = None,
        side_batches: Mapping[str, int] | None = None,
        length_buckets: int = 1,
        schedule: Schedule | str | None = None,
        groups: Sequence[Group] = (),
        optimization: Optimization | None = None,
        early_stopping: EarlyStopping | None = None,
        checkpoints: Checkpoints | None = None,
        execution: Execution | None = None,
        callbacks: Sequence[Callable[[Any, dict[str, Any]], Any]] = (),
        **unknown: Any,
    ) -> None:
        given = dict(locals())
        settings.reject_keywords(type(self), unknown)
        check_count("seed", seed, least=0)
        require(seed < 2**32, f"seed must be below 2**32; got {seed}.")
        check_optimizer(optimizer)
        self._engine = Engine(self, None if logdir is None else local_path(logdir), int(seed))
        self._adapter, self._optimizer_spec = adapt(model, eval_model), optimizer
        self.writer, self.memory, self.run_records, self.attachments = writer, {}, {}, {}
        for name in settings.PLAIN:
            vars(self)[name] = settings.checked(self, name, given[name])
        holder, first = self._engine.run.train, first_fields(self, params, state, rngs)
        holder.write(**first)
        holder.weights_given, holder.chosen = params is not None, set(settings.OPTIMIZER_SETTINGS)
        if learning_rate is _DEFAULT_RATE:
            holder.chosen.remove("learning_rate")
        holder.check_groups()
        if params is not None and state is None:
            complete_statistics(self, (first["params"], first["state"]), only_evaluates(self))
        if type(self).phases is TrainingAlgo.phases:  # others wait for the subclass's __init__
            holder.check_effective()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in vars(cls).keys() & inspect.signature(TrainingAlgo).parameters.keys():
            raise TypeError(
                f"{cls.__name__}.{name} would clash with the constructor argument of that name. "
                f"Pass {name}= to the constructor, or give the attribute another name."
            )
        run = cls.run
        if not getattr(run, "__isabstractmethod__", False) and not hasattr(run, "_is_wrapped"):

            @functools.wraps(run)
            def wrapped(self: TrainingAlgo, *args: Any, **kwargs: Any) -> Any:
                return self._engine.call.call(functools.partial(run, self), args, kwargs)

            vars(wrapped)["_is_wrapped"] = True
            cls.run = wrapped  # type: ignore[method-assign]

    # What a subclass writes.

    @abc.abstractmethod
    def _loss(self, *args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        """Parameters first; returns `(scalar, aux)`.

        On the engine the signature is `(params, state, batch, ctx)`, and `aux` is an `Aux`.
        """

    @abc.abstractmethod
    def run(self) -> tuple[Tree, Tree]:
        """Trains, and returns `(params, state)`."""

    def model_inputs(self, batch: Batch) -> tuple[Any, ...]:
        """The arguments with which the model is initialised. Default: the features."""
        names = sorted(batch) if isinstance(batch, Mapping) else []
        require(
            "features" in names,
            f"The data has {names or type(batch).__name__} but no 'features' to initialise the "
            "model with. Name them, as in Dataset(..., columns={'features': [...]}), override "
            "model_inputs(batch), or pass params.",
        )
        return (batch["features"],)

    def sequence_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """What the model gets by name beside the features, such as `lengths`."""
        return {}

    def fed_split(self, name: str) -> Batch:
        """A split, as its batches reach `_loss`."""
        return self.as_dataset()[name]

    def check_streamed(self, split: str, rows: Batch) -> None:
        """Raises for rows of a stream, or rows given to `evaluate`, that cannot be used."""

    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree:
        """State that the algorithm owns, such as a teacher or a queue: `ctx.algo_state`."""
        return None

    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree:
        """The next `algo_state`, from the updated `params`. It runs inside the compiled step."""
        return algo_state

    @default_hook
    def differentiate(
        self, loss: Objective, params: Tree, batch: Batch, ctx: Context
    ) -> tuple[tuple[jax.Array, Aux], Tree]:
        """`((loss, aux), gradients)` for one update. It runs inside the compiled step.

        `loss(params, batch)` is the phase's loss, at any weights and on any rows. `params` holds
        None for what is not trained.
        """
        return jax.value_and_grad(loss, has_aux=True)(params, batch)

    @default_hook
    def weights_to_evaluate(self, params: Tree, state: Tree, algo_state: Tree) -> tuple[Tree, Tree]:
        """The `(params, state)` that are evaluated, kept as the best and returned.

        It is given the last weights, or their moving average. Ordinary Python.
        """
        return params, state

    def phases(self) -> Sequence[Phase]:
        """The parts of one update, each with a loss, parameters and an optimiser of its own."""
        return [Phase("main", self._loss)]

    def epoch_metrics(self) -> dict[str, float]:
        """Further columns for the history row of the epoch that is ending. Ordinary Python."""
        return {}

    def can_be_best(self, row: Mapping[str, Any]) -> bool:
        """Whether early stopping may keep the epoch of this history row, if its metric is best."""
        return True

    def apply(
        self, params: Tree, state: Tree, ctx: Context, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tree]:
        """Calls the model in the mode of `ctx`. Returns its output and its new collections.

        `method=` picks another method than `__call__`.
        """
        return self._adapter.apply(params, state, ctx, args, kwargs, self.optimization.precision)

    # The loop, on the engine.

    def fit(self, splits: Sequence[str] | None = None) -> tuple[Tree, Tree]:
        """Trains for the budget, evaluating `splits` after each epoch.

        By default those are all but the splits that steps draw from, and those named like "test".
        """
        self.fed_split("train")
        if splits is None:
            splits = self.default_splits()
        splits = [splits] if isinstance(splits, str) else splits
        require(
            isinstance(splits, Collection) and all(isinstance(name, str) for name in splits),
            "fit takes the names of the splits to evaluate. The data goes to the constructor.",
        )
        for split in splits:
            self.fed_split(split)
        for _ in self._engine.call.epoch_loop(own_body=False):
            self.train_epoch()
            for split in splits:
                self.evaluate(split)
        return self.params, self.state

    def default_splits(self) -> list[str]:
        """The splits that `fit()` evaluates."""
        splits = [name for name in self.as_dataset() if name not in ("train", *self.side_batches)]
        if only_evaluates(self):
            return splits
        return [name for name in splits if not re.search(r"(?<![a-z])test", name)]

    def epoch_loop(self) -> Iterator[int]:
        """Yields the number of completed epochs until the budget is spent or training stops.

        It resumes, shows progress, keeps the history, calls the callbacks and saves checkpoints.
        Once it ends, `params` and `state` are the best weights, or their moving average.
        """
        return self._engine.call.epoch_loop(own_body=True)

    def train_epoch(self) -> dict[str, Any]:
        """Trains for one epoch, and returns the means of its loss and metrics."""
        return self._engine.call.train(self._engine.epochs.train, None)

    def train_steps(self, count: int) -> dict[str, Any]:
        """Takes `count` steps on the data's next batches, and returns their mean metrics."""
        check_count("The number of steps", count)
        return self._engine.call.train(self._engine.epochs.train, int(count))

    def train_step(self, batch: Tree) -> dict[str, jax.Array]:
        """Takes one step on `batch`, any pytree of arrays, and returns its loss and metrics.

        They are still on the device; reading one waits for the step.
        """
        return self._engine.call.train(self._engine.epochs.train_step, batch)

    def evaluate(
        self, split: Any = "validation", *, batches: int | None = None, name: str = "rows"
    ) -> dict[str, Any]:
        """The loss and metrics over every row of `split`. It changes no weights or keys.

        Args:
            split: a split's name, or rows of your own in any form that `Dataset` takes.
            batches: evaluates only the first so many batches.
            name: for rows of your own, what their columns in `history` start with.
        """
        check_count("batches", batches, optional=True)
        rows = None
        if not isinstance(split, str):
            data = self.as_dataset()
            require(name not in data, f"{name!r} is a split. Give these rows another name=.")
            batched = "whole" if isinstance(data["train"], WholeBatches) else None
            own = Dataset(split, classes=data.classes, batched=batched)
            split, rows = name, own["train"]
            if own.split("train").seekable:
                self.check_streamed(name, rows)
        with self._engine.saved_weights():
            return self._engine.epochs.evaluate(split, rows, batches)

    def stop(self) -> None:
        """Makes the current epoch the last."""
        self._engine.epochs.stop()

    # The loop, by hand.

    def loss(self, *args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        """`_loss`, jitted. Boolean, string and None arguments are static."""
        return self._engine.manual.loss(*args, **kwargs)

    def get_grad_fn(self) -> Callable[..., tuple[Tree, Any]]:
        """A jitted function of `_loss`'s arguments that returns `(gradients, aux)`."""
        return self._engine.manual.gradients

    def update_model(
        self, params: Tree, gradients: Tree, optimizer_state: Tree
    ) -> tuple[Tree, Tree]:
        """One jitted optimiser step: the new `(params, optimizer_state)`.

        It clips, conjugates complex gradients, and skips non-finite ones. Its arguments stay valid.
        """
        return self._engine.manual.update(params, gradients, optimizer_state)

    def update_rngs(self) -> None:
        """Advances every stream in `rngs`."""
        self.rngs = advance_rngs(self.rngs)

    def batches(self, split: str = "train") -> Iterator[Batch]:
        """One pass: for "train", full batches in a new order each time; otherwise every row."""
        return self._engine.manual.batches(split, self._engine.epochs.looping)

    def first_batches(self, count: int) -> Iterator[Batch]:
        """Up to `count` batches of the first pass over "train". Training is not affected."""
        feed = self._engine.run.feed()
        return (nested(feed.batch(step)) for step in range(min(count, feed.steps_per_pass)))

    def context(self, training: bool = True) -> Context:
        """A `ctx` for calling `apply` or a standard `_loss` by hand. Its keys follow `rngs`."""
        step: Any = self.step
        return Context(training, step, self.algo_state, self.rngs, (step if training else 0,))

    def get_step_fn(self) -> Callable[[TrainState, Batch], tuple[TrainState, dict[str, Any]]]:
        """The engine's pure step: `(train_state, batch) -> (train_state, metrics)`."""
        return self._engine.manual.step

    def describe_step(self) -> tuple[StepSpec, Hyper]:
        """The first two arguments of `train_step`, from the settings as they are now."""
        return spec_of(self), hyper_of(self)

    def controls(self) -> RunControls:
        """What a program needs in order to run several algorithms together, as `sweep` does."""
        return self._engine.controls

    generate_parameter_ancestors = staticmethod(masks.generate_parameter_ancestors)
    is_leaf_name = staticmethod(masks.is_leaf_name)

    # Using and inspecting the model.

    def infer(self, *inputs: Any, method: str = "__call__", **named: Any) -> Any:
        """The model's outputs in evaluation mode for arrays `[rows, ...]`, or dicts of them."""
        self._engine.epochs.settle()
        with self._engine.saved_weights():
            compiled, weights = self._engine.programs.evaluation, self._engine.run.weights()
            call = functools.partial(compiled.call, forward_of, weights, method)
            return in_batches(call, inputs, self.batch_size_of(), **named)

    def trained_model(self) -> Any:
        """A new module, or a bound Linen one, with the weights that evaluation uses.

        A stateful Equinox module comes as `(module, state)`.
        """
        self._engine.epochs.settle()
        with self._engine.saved_weights():
            run = self._engine.run
            weights = run.train.placement.replicated(run.held_weights())
            return self._adapter.bind(weights["params"], weights["state"])

    def warm_start(
        self,
        source: "str | os.PathLike[str] | TrainedRun | TrainingAlgo | Tree",
        match: Rule = "*",
        rename: Mapping[str, str] | None = None,
    ) -> WarmStartReport:
        """Copies the parameters that fit, with their batch statistics, and reports on all.

        Held-out rows that the source was trained on are taken out of `dataset`.

        Args:
            source: a run directory, a loaded run, another algorithm, a .safetensors file,
                `(params, state)`, a variables dict or a parameter tree. Of a pretext or fine-tuning
                run, a bare model is offered the encoder.
            match: which of this model's parameters may be replaced, as a `Group` pattern.
            rename: from the start of a path in the source to its start here.
        """
        if isinstance(source, str | os.PathLike):
            is_file = Path(source).suffix == ".safetensors"
            source = Path(source).expanduser() if is_file else load_run(source)
        if isinstance(source, TrainedRun | TrainingAlgo) and rename is None:
            rename = encoder_rename(source.model, self.params)
        report = start_from(self, source, match, rename or {})
        if isinstance(source, TrainedRun | TrainingAlgo):
            self._leave_out_rows_of(source)
        self._engine.reporter.note(f"Warm start:\n{report}")
        return report

    def _leave_out_rows_of(self, source: "TrainedRun | TrainingAlgo") -> None:
        """Takes the rows that `source` was trained on out of the held-out splits."""
        rows, note = self._engine.rows, self._engine.reporter.note
        seen: np.ndarray | None
        if isinstance(source, TrainingAlgo):
            theirs = source._engine.rows
            seen = np.union1d(theirs.own() if source.step else NO_ROWS, theirs.inherited)
        else:
            seen = trained_rows(source, self.attachments.get("config.json", {}).get("data"))
        if seen is None:
            return note(
                "The source does not record its training rows, so none could be kept out of the "
                "scores."
            )
        rows.inherited = np.union1d(rows.inherited, seen)
        dataset, notes = data_if_read(self), list[str]()
        if dataset is None:
            return
        if (rest := self._without_rows_of(source, dataset, seen, notes)) is not dataset:
            self.dataset = rest
            note("\n".join(notes))

    def _without_rows_of(
        self, source: Any, dataset: Dataset, seen: np.ndarray, notes: list[str]
    ) -> Dataset:
        return without_seen(dataset, seen, notes)

    def parameter_table(self) -> str:
        """Each parameter's shape, group and decay; their number; and the FLOPs of a step."""
        program = self._engine.trainer.standard_program()
        return self._engine.reporter.parameter_table(program.flops if program else None)

    @property
    def timings(self) -> dict[str, float]:
        """The seconds of the latest `run()` by activity, such as "compiling" and "training"."""
        return dict(self._engine.stopwatch.seconds)

    def find_learning_rate(
        self, lowest: float = 1e-6, highest: float = 10.0, steps: int = 200
    ) -> RangeTest:
        """Trains a copy of the state at a rate that rises until the loss blows up."""
        return range_test(self, self._engine.run, lowest, highest, steps)

    def check(self) -> CheckReport:
        """Looks for the usual mistakes on a few rows, and changes nothing. Print the result."""
        return run_checks(self, self._engine.run, self._engine.programs.by_hand)
