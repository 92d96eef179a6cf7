"""The state of an algorithm that users read and assign."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import optax

from trainalgo.data import Dataset
from trainalgo.data.loaders.streams import Stream

from .engine.adapters.base import Adapter, adapt
from .engine.errors import ConfigError, require
from .engine.options import Checkpoints, EarlyStopping, Execution, Group, Optimization, Schedule
from .engine.own_data import data_if_read, data_of, data_or_none
from .engine.settings import Stored
from .engine.step.optimizers import Updater, check_optimizer, is_opaque
from .engine.step.state import Rngs, TrainState
from .engine.step.trees import Tree, count_parameters, same_leaves
from .engine.tracing.attribute_reads import Watched, is_tracing
from .plots.card import Facts
from .plots.shown import Shown

if TYPE_CHECKING:
    import pandas as pd

    from .engine.wiring import Engine


class Members(Watched, Shown):
    """The attributes of `TrainingAlgo`. Assigning one takes effect on the next step, or raises."""

    _engine: "Engine"
    _adapter: Adapter
    _optimizer_spec: Any
    _stored = ("step", "epoch", "best_epoch", "best_weights", "seed", "logdir")

    dataset: Any
    batch_size: int
    eval_batch_size: int | dict[str, int] | None
    epochs: int
    steps: int | None
    length_buckets: int
    steps_per_epoch: int | None
    learning_rate: Any
    weight_decay: float
    weight_decay_mask: Tree
    schedule: Schedule | None
    groups: tuple[Group, ...]
    optimization: Optimization
    early_stopping: EarlyStopping | None
    checkpoints: Checkpoints
    execution: Execution
    callbacks: Sequence[Callable[[Any, dict[str, Any]], Any]]
    memory: dict[Any, Any]
    """Yours to fill. It is saved in every checkpoint."""
    attachments: dict[str, Any]
    """JSON files, by name, that are written to `logdir` once the run has claimed it."""

    params = Stored[Tree]()
    state = Stored[Tree]()
    optimizer_state = Stored[Tree]()
    algo_state = Stored[Tree]()
    rngs = Stored[Rngs]()

    @overload
    def as_dataset(self) -> Dataset: ...
    @overload
    def as_dataset(self, *, required: bool) -> Dataset | None: ...

    def as_dataset(self, *, required: bool = True) -> Dataset | None:
        """`dataset` as a `Dataset`, also if it was given as a loader or a dict of splits.

        For an object that only a loop by hand can read, it raises, or gives None if not `required`.
        """
        return data_of(self) if required else data_or_none(self)

    @property
    def run_records(self) -> dict[str, Any]:
        """What `load_run` needs in order to use the model, such as the task, by the kind of run."""
        return self.memory

    @property
    def is_constructed(self) -> bool:
        """Whether `TrainingAlgo.__init__` has begun."""
        return "_engine" in vars(self)

    @property
    def weights_given(self) -> bool:
        """Whether the weights were passed or assigned, rather than initialised from the seed."""
        return self._engine.weights_given

    @property
    def history_rows(self) -> list[dict[str, Any]]:
        """The rows of `history` as dicts. Reading them does not load pandas."""
        return list(self._engine.epochs.progress.history)

    @property
    def early_stopping_state(self) -> Any:
        return self._engine

    @property
    def model(self) -> Any:
        return self._adapter.model

    @model.setter
    def model(self, model: Any) -> None:
        before, self._adapter = self._adapter, adapt(model, self._adapter.eval_model)
        # An NNX module brings weights. The first one's again would undo the training.
        weights = self._adapter.own_weights()
        if weights and not same_leaves(weights, before.own_weights()):
            self.params, self.state = weights  # type: ignore[arg-type]

    @property
    def eval_model(self) -> Any:
        """The model that evaluation uses, if it is another than `model`."""
        return self._adapter.eval_model

    @eval_model.setter
    def eval_model(self, eval_model: Any) -> None:
        self._adapter = adapt(self._adapter.model, eval_model)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        """The Optax transformation that was given, or one for the settings as they are now."""
        if is_opaque(self._optimizer_spec) and not self.groups:
            return self._optimizer_spec
        updater = Updater(self, self._engine.store.peek("params"))  # type: ignore[arg-type]
        return optax.GradientTransformationExtraArgs(updater.init, updater.update)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        check_optimizer(optimizer)
        self._optimizer_spec = optimizer
        if is_opaque(optimizer):
            self._engine.chosen = set()  # it replaces the earlier rate and decay
        self._engine.store.rebuild_optimizer(keep_groups=False)

    @property
    def writer(self) -> Any:
        """A tensorboardX `SummaryWriter` for `logdir`, unless another writer was given."""
        return self._engine.reporter.writer

    @writer.setter
    def writer(self, writer: Any) -> None:
        self._engine.reporter.writer = writer

    @property
    def logdir(self) -> Path | None:
        return self._engine.session.logdir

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
        return self._engine.store.step

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._engine.epochs.progress.epoch

    @property
    def finished(self) -> bool:
        """Whether the latest epoch loop reached its end."""
        return self._engine.epochs.progress.finished

    @property
    def skipped_steps(self) -> int:
        """Steps dropped for a non-finite loss or gradient."""
        return int(self._engine.store.peek("skipped")) + self._engine.hand.skipped

    @property
    def history(self) -> "pd.DataFrame":
        """One row per epoch: "epoch", "step", "train/loss", "validation/loss" and so on."""
        import pandas as pd

        self._engine.epochs.settle()
        return pd.DataFrame(self._engine.epochs.progress.history)

    @property
    def best_epoch(self) -> int | None:
        """Under early stopping, the "epoch" of the best row of `history` so far."""
        return self._engine.epochs.progress.early.epoch

    @property
    def best_weights(self) -> tuple[Tree, Tree] | None:
        """That epoch's `(params, state)`."""
        best = self._engine.epochs.best
        return (best["params"], best["state"]) if best else None

    @property
    def train_state(self) -> TrainState:
        """Everything that a step changes, as one pytree. It holds the last weights."""
        return self._engine.store.share()

    @property
    def _total_steps(self) -> int:
        return self._engine.epochs.total_steps()

    @property
    def _plateau_scale(self) -> float:
        return self._engine.epochs.progress.plateau_scale

    def _compared(self) -> dict[str, Any]:
        weights = self._engine.store.result or vars(self._engine.store.evaluated())
        return {"model": self.model, "params": weights["params"], "state": weights["state"]}

    def _facts(self) -> Facts:
        # Whatever was read here would count as a setting of the step.
        require(not is_tracing(self), "An algorithm cannot be shown inside a compiled function.")
        engine = self._engine
        progress, step = engine.epochs.progress, engine.store.step
        by_hand = engine.hand.calls
        unit, limit = engine.epochs.budget
        done = progress.epoch - progress.cut_short if unit == "epochs" else step
        share, of = (min(done / limit, 1), f" of {limit:,}") if limit else (None, "")
        words = f"epoch {progress.epoch:,}, step {step:,}{of}"
        if unit == "epochs":
            words = f"epoch {done:,}{of}, step {step:,}"
        if by_hand and not step and not progress.epoch:  # such a loop has its own budget
            words, share = f"{by_hand:,} updates", None

        if engine.session.token is not None:
            status = "training"
        elif step or progress.epoch:
            ended = progress.open is None and engine.epochs.end_reason()
            status = "unfinished" if not ended else "finished" if done >= limit else "stopped early"
        else:
            status = "trained by hand" if by_hand else "not started"
        details = {}
        if (data := data_if_read(self)) is not None:
            details["Rows"] = ", ".join(
                f"{name} streamed"
                if isinstance(data[name], Stream)
                else f"{name} {data.rows(name):,}"
                for name in data
            )
        if skipped := engine.trainer.skipped:
            details["Skipped"] = f"{skipped:,} steps that were not finite"
        return Facts(
            name=type(self).__name__,
            model=self.model,
            parameters=count_parameters(engine.store.peek("params")),
            status=status,
            progress=words,
            share=share,
            history=progress.history,
            kept=progress.early if engine.epochs.best and self.early_stopping else None,
            logdir=self.logdir,
            details=details,
        )
