"""The settings and hooks of `TrainingAlgo` that the engine and `runs/` read."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import flax.linen as nn
import jax

from trainalgo.data import Dataset

from ..adapters.base import Adapter
from ..options import Checkpoints, EarlyStopping, Execution, Group, Optimization, Rule, Schedule
from ..step.spec import Objective, Phase
from ..step.state import Aux, Context
from ..step.trees import Batch, Tree
from ..tracing.attribute_reads import Watched
from ..tracing.bytecode import ATTRIBUTE, ITEM
from ..tracing.user_code import UserCode, Variable
from .own_data import data_of, data_or_none

F = TypeVar("F", bound=Callable[..., Any])
# The caller states these anew for each run, so a checkpoint never brings back the old values.
PER_RUN = frozenset(
    {"_engine", "attachments", "callbacks", "checkpoints", "execution", "epochs", "steps"}
    | {"eval_batch_size"}
)
NEVER_TRACED = (
    *("run", "fit", "epoch_loop", "train_epoch", "evaluate", "epoch_metrics", "can_be_best"),
    *("train_step", "train_steps", "weights_to_evaluate"),
    *("_engine", "dataset", "callbacks"),
)
# Settings that may hold functions of the user's, which the step calls and no method mentions.
OPTIMIZER_CODE = ("_optimizer_spec", "learning_rate", "groups", "weight_decay_mask")


class Algorithm(Watched, abc.ABC):
    """`TrainingAlgo` documents each member."""

    _adapter: Adapter
    _optimizer_spec: Any

    dataset: Any
    batch_size: int
    side_batches: dict[str, int]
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
    run_records: dict[str, Any]
    """What `load_run` needs in order to use the model, such as the task, by the kind of run."""
    attachments: dict[str, Any]
    """JSON files, by name, that are written to `logdir` once the run has claimed it."""
    traced_settings: tuple[str, ...]
    decay_scope: Rule
    is_pretext: bool

    model: Any
    params: Tree
    state: Tree
    optimizer_state: Tree
    run: Callable[..., Any]
    _loss: Callable[..., Any]

    @abc.abstractmethod
    def model_inputs(self, batch: Batch) -> tuple[Any, ...]: ...
    @abc.abstractmethod
    def sequence_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]: ...
    @abc.abstractmethod
    def fed_split(self, name: str) -> Batch: ...
    @abc.abstractmethod
    def first_batches(self, count: int) -> Iterator[Batch]: ...
    @abc.abstractmethod
    def check_streamed(self, split: str, rows: Batch) -> None: ...
    @abc.abstractmethod
    def init_algo_state(self, params: Tree, key: jax.Array) -> Tree: ...
    @abc.abstractmethod
    def after_update(self, algo_state: Tree, params: Tree, aux: Aux) -> Tree: ...
    @abc.abstractmethod
    def differentiate(self, loss: Objective, params: Tree, batch: Batch, ctx: Context) -> Any: ...
    @abc.abstractmethod
    def weights_to_evaluate(self, params: Tree, state: Tree, algo_state: Tree) -> Any: ...
    @abc.abstractmethod
    def phases(self) -> Sequence[Phase]: ...
    @abc.abstractmethod
    def epoch_metrics(self) -> dict[str, float]: ...
    @abc.abstractmethod
    def can_be_best(self, row: Mapping[str, Any]) -> bool: ...
    @abc.abstractmethod
    def apply(self, params: Tree, state: Tree, ctx: Context, *args: Any, **kwargs: Any) -> Any: ...
    @property
    @abc.abstractmethod
    def logdir(self) -> Path | None: ...
    @property
    @abc.abstractmethod
    def step(self) -> int: ...
    @property
    @abc.abstractmethod
    def seed(self) -> int: ...
    @property
    @abc.abstractmethod
    def _total_steps(self) -> int: ...
    @property
    @abc.abstractmethod
    def _plateau_scale(self) -> float: ...

    @overload
    def as_dataset(self) -> Dataset: ...
    @overload
    def as_dataset(self, *, required: bool) -> Dataset | None: ...

    def as_dataset(self, *, required: bool = True) -> Dataset | None:
        """`dataset` as a `Dataset`, also if it was given as a loader or a dict of splits.

        For an object that only a loop by hand can read, it raises, or gives None if not `required`.
        """
        return data_of(self) if required else data_or_none(self)

    def batch_size_of(self, split: str | None = None) -> int:
        """The rows in a batch when `split` is evaluated; without one, in a batch of `infer`."""
        size = self.eval_batch_size
        return (size.get(split or "") if isinstance(size, Mapping) else size) or self.batch_size

    def _outer_variables(self) -> list[Variable]:
        held = vars(self)
        adapter = held["_adapter"]
        code = UserCode(self, skipped=NEVER_TRACED, hashing=False)
        code.follow(adapter.model, adapter.eval_model, *map(held.get, OPTIMIZER_CODE))
        found = [variable for variable in code.variables.values() if variable.root is not self]
        if isinstance(adapter.model, nn.Module):  # a field may hold a configuration
            found.append(Variable("the model", adapter, ((ATTRIBUTE, "model"),)))
        # IPython's autoreload swaps the code inside the same functions.
        return [*found, *code.held, Variable("the code", {0: tuple(code.functions)}, ((ITEM, 0),))]


class Budget(NamedTuple):
    """How long a run is to train: a `limit` of "epochs" or "steps"."""

    unit: str
    limit: int

    @classmethod
    def of(cls, algo: Algorithm) -> "Budget":
        return cls("epochs", algo.epochs) if algo.steps is None else cls("steps", algo.steps)


def only_evaluates(algo: Algorithm) -> bool:
    return Budget.of(algo).limit == 0


def default_hook(method: F) -> F:
    """Marks a hook of the base class, which the engine skips until a subclass overrides it."""
    vars(method)["is_default"] = True
    return method


def overridden(hook: F) -> F | None:
    return None if getattr(hook, "is_default", False) else hook
