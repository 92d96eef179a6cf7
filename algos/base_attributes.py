"""The attributes of `TrainingAlgo` that are backed by the engine, and what assigning them does."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

import optax

from .display.card import NotebookDisplay, RunSummary
from .engine.adapters import adapt
from .engine.algorithm import settings
from .engine.algorithm.interface import Algorithm, Budget
from .engine.algorithm.own_data import data_if_read
from .engine.algorithm.settings import OPTIMIZER_SETTINGS
from .engine.algorithm.step_spec import hyper_of, spec_of
from .engine.budget import end_reason, total_steps
from .engine.controls import EarlyStoppingState
from .engine.devices.initialization import all_streams
from .engine.devices.state_holder import UNSET
from .engine.errors import ConfigError, require
from .engine.step.optimizers import Updater, check_optimizer, is_opaque
from .engine.step.spec import Phase
from .engine.step.state import Rngs, TrainState
from .engine.step.trees import Tree, count_parameters, same_leaves
from .engine.tracing.attribute_reads import is_tracing
from .engine.wiring import Engine

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")


class StateField(Generic[T]):
    """A field of the training state, as an attribute of the algorithm."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, algo: None, owner: type) -> "StateField[T]": ...
    @overload
    def __get__(self, algo: "AlgorithmAttributes", owner: type) -> T: ...

    def __get__(self, algo: Any, owner: type) -> Any:
        if algo is None:
            return self
        algo._engine.epochs.settle()
        return algo._engine.run.read(self._name)

    def __set__(self, algo: "AlgorithmAttributes", value: Any) -> None:
        engine, name = algo._engine, self._name
        require(
            not is_tracing(algo),
            f"self.{name} cannot be assigned inside a compiled function, which must be pure. "
            "Return the new value, and assign it in run().",
        )
        if not engine.call.active:
            engine.resumption.note_changed([name])
        if name == "optimizer_state" and value is None:
            value = UNSET
        elif name == "rngs":
            value = all_streams(engine.seed, value)
        elif name == "state":
            value = algo._adapter.plain_state(value) or {}
        elif name == "params":
            value, holder = algo._adapter.plain(value), engine.run.train
            holder.weights_given = True
            if not engine.epochs.looping:
                holder.forget_old_weights()
        engine.run.write(**{name: value})


class AlgorithmAttributes(Algorithm, NotebookDisplay):
    """The attributes of `TrainingAlgo`. Assigning one takes effect on the next step, or raises."""

    _engine: Engine
    _stored = ("step", "epoch", "best_epoch", "best_weights", "seed", "logdir")

    params = StateField[Tree]()
    state = StateField[Tree]()
    optimizer_state = StateField[Tree]()
    algo_state = StateField[Tree]()
    rngs = StateField[Rngs]()

    def _assign(self, name: str, value: Any) -> None:
        """Sets an attribute. If the new value could not take effect, the old one stays."""
        value = settings.checked(self, name, value)
        steers_optimizer = name in (*OPTIMIZER_SETTINGS, "groups", "weight_decay_mask")
        if not (steers_optimizer and self.is_constructed):
            return object.__setattr__(self, name, value)
        holder = self._engine.run.train
        old, chosen = vars(self)[name], holder.chosen
        vars(self)[name], holder.chosen = value, chosen | ({name} & set(OPTIMIZER_SETTINGS))
        try:
            if name == "groups":
                holder.check_groups()
            # A hand loop may set the rate at every step; one number is as effective as another.
            if not (name in chosen and isinstance(value, float) and old):
                holder.check_effective()
        except ConfigError:
            vars(self)[name], holder.chosen = old, chosen
            raise
        if name == "groups":
            holder.rebuild_optimizer(keep_groups=True)

    if not TYPE_CHECKING:  # it would make assigning to any name valid to mypy
        __setattr__ = _assign

    @property
    def is_constructed(self) -> bool:
        """Whether `TrainingAlgo.__init__` has begun."""
        return "_engine" in vars(self)

    @property
    def weights_given(self) -> bool:
        """Whether the weights were passed or assigned, rather than initialised from the seed."""
        return self._engine.run.train.weights_given

    @property
    def history_rows(self) -> list[dict[str, Any]]:
        """The rows of `history` as dicts. Reading them does not load pandas."""
        return list(self._engine.run.progress.history)

    @property
    def early_stopping_state(self) -> EarlyStoppingState:
        """The best weights and the patience spent, for a subclass to read or to keep itself."""
        return self._engine.early_stopping

    @property
    def is_logging(self) -> bool:
        """Whether what is sent to `writer` is kept, and so worth computing."""
        return self._engine.reporter.enabled

    @property
    def model(self) -> Any:
        return self._adapter.model

    @model.setter
    def model(self, model: Any) -> None:
        before, self._adapter = self._adapter, adapt(model, self._adapter.eval_model)
        self._adapter.succeed(before)
        # A module may bring weights. Taking the same ones again would undo the training.
        weights = self._adapter.own_weights()
        if weights and not same_leaves(weights, before.own_weights()):
            self.params, self.state = weights

    @property
    def eval_model(self) -> Any:
        """The model that evaluation uses, if it is another than `model`."""
        return self._adapter.eval_model

    @eval_model.setter
    def eval_model(self, eval_model: Any) -> None:
        before, self._adapter = self._adapter, adapt(self._adapter.model, eval_model)
        self._adapter.succeed(before)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """The Optax transformation that was given, or one for the settings as they are now."""
        if is_opaque(self._optimizer_spec) and not self.groups:
            return self._optimizer_spec
        spec = spec_of(self, (Phase("main", self._loss),))
        updater = Updater(spec, spec.phases[0], self._engine.run.train.peek("params"))
        update = functools.partial(updater.update, hyper_of(self))
        return optax.GradientTransformationExtraArgs(updater.init, update)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        check_optimizer(optimizer)
        self._optimizer_spec = optimizer
        if is_opaque(optimizer):
            self._engine.run.train.chosen = set()  # an Optax transformation brings its own rate
        self._engine.run.train.rebuild_optimizer(keep_groups=False)

    @property
    def writer(self) -> Any:
        """A tensorboardX `SummaryWriter` for `logdir`, the writer given, or several as one."""
        return self._engine.reporter.writer

    @writer.setter
    def writer(self, writer: Any) -> None:
        self._engine.reporter.writer = writer

    @property
    def logdir(self) -> Path | None:
        return directory.path if (directory := self._engine.directory) else None

    @logdir.setter
    def logdir(self, _: Any) -> None:
        raise ConfigError("logdir cannot change. Construct a new algorithm for another folder.")

    @property
    def seed(self) -> int:
        return self._engine.seed

    @seed.setter
    def seed(self, _: Any) -> None:
        raise ConfigError("seed cannot change once it has made the weights. Pass seed= instead.")

    @property
    def step(self) -> int:
        """Steps taken on the engine, skipped ones included."""
        return self._engine.run.step

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._engine.run.progress.epoch

    @property
    def finished(self) -> bool:
        """Whether the latest epoch loop reached its end."""
        return self._engine.run.progress.finished

    @property
    def skipped_steps(self) -> int:
        """Steps dropped for a non-finite loss or gradient."""
        return int(self._engine.run.train.peek("skipped")) + self._engine.manual.skipped

    @property
    def history(self) -> "pd.DataFrame":
        """One row per epoch: "epoch", "step", "train/loss", "validation/loss" and so on."""
        import pandas as pd

        self._engine.epochs.settle()
        return pd.DataFrame(self._engine.run.progress.history)

    @property
    def best_epoch(self) -> int | None:
        """Under early stopping, the "epoch" of the best row of `history` so far."""
        return self._engine.run.progress.early.epoch

    @property
    def best_weights(self) -> tuple[Tree, Tree] | None:
        """That epoch's `(params, state)`."""
        best = self._engine.run.best
        return (best["params"], best["state"]) if best else None

    @property
    def train_state(self) -> TrainState:
        """Everything that a step changes, as one pytree. It holds the last weights."""
        return self._engine.run.train.share()

    @property
    def _total_steps(self) -> int:
        return total_steps(self, self._engine.run)

    @property
    def _plateau_scale(self) -> float:
        return self._engine.run.progress.plateau_scale

    def _compared(self) -> dict[str, Any]:
        run = self._engine.run
        weights = run.result or vars(run.weights())
        return {"model": self.model, "params": weights["params"], "state": weights["state"]}

    def _run_summary(self) -> RunSummary:
        # Whatever was read here would count as a setting of the step.
        require(not is_tracing(self), "An algorithm cannot be shown inside a compiled function.")
        run, by_hand = self._engine.run, self._engine.manual.calls
        progress, step = run.progress, run.step
        unit, limit = Budget.of(self)
        done = progress.whole_epochs if unit == "epochs" else step
        share, of = (min(done / limit, 1), f" of {limit:,}") if limit else (None, "")
        words = f"epoch {progress.epoch:,}, step {step:,}{of}"
        if unit == "epochs":
            words = f"epoch {done:,}{of}, step {step:,}"
        if by_hand and not step and not progress.epoch:  # a loop by hand has its own budget
            words, share = f"{by_hand:,} updates", None

        if self._engine.call.active:
            status = "training"
        elif step or progress.epoch:
            ended = progress.open is None and end_reason(self, progress, step)
            status = "unfinished" if not ended else "finished" if done >= limit else "stopped early"
        else:
            status = "trained by hand" if by_hand else "not started"
        details = {}
        if (data := data_if_read(self)) is not None:
            details["Rows"] = ", ".join(
                f"{name} {data.rows(name):,}" if data.split(name).seekable else f"{name} streamed"
                for name in data
            )
        if run.skipped:
            details["Skipped"] = f"{run.skipped:,} steps that were not finite"
        return RunSummary(
            name=type(self).__name__,
            model=self.model,
            parameters=count_parameters(run.train.peek("params")),
            status=status,
            progress=words,
            share=share,
            history=progress.history,
            kept=progress.early if run.best and self.early_stopping else None,
            logdir=self.logdir,
            details=details,
        )
