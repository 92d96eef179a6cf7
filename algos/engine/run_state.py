"""`RunState`: all that a checkpoint holds. The loop changes it; storage reads and writes it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from .devices.feed_cache import FeedCache
from .devices.feeds import TrainFeed
from .devices.state_holder import StateHolder, refuse_in_prefetch
from .progress import OpenEpoch, Progress
from .step.state import TrainState
from .step.trees import Tree, as_arrays, new_containers
from .tracing.python_state import PythonState, Values

# The fields of a `TrainState` that evaluation depends on, and that therefore make up a result.
RESULT_FIELDS = ("params", "state", "algo_state")
Result = dict[str, Tree]


def pick_weights(train: Mapping[str, Tree], *preferred: Result | None) -> Result:
    """The weights to evaluate and return, for a live run and a stored one alike.

    They are the first of `preferred` that there is, or else the average, or else the last.
    """
    last = {name: train[name] for name in RESULT_FIELDS}
    average = {} if train["ema_params"] is None else {"params": train["ema_params"]}
    return last | average | next(filter(None, preferred), {})


@dataclass
class EpochSums:
    """The metrics of the epoch in progress.

    Attributes:
        totals, logged, before_call: the sums now, at the last logged step, and when the
            `train_steps` under way began.
    """

    names: list[str]
    totals: jax.Array
    logged: np.ndarray | None = None
    before_call: jax.Array | None = None


@dataclass
class BodyRecord:
    """What it takes to enter the open epoch's body again. `loop/replay.py` keeps it.

    Attributes:
        opening, mark: the Python values when the body began, and at its latest engine call.
        states: the training state when the body began, and after each finished `train_epoch`.
            Empty for a body that never looks, such as that of `fit`, which saves the memory. One
            from a checkpoint is a function that restores it, since the body may first have to make
            its optimiser.
        marked_state: the training state that goes with `mark`, if code could have edited it since.
        arrival: while the body is replayed, what restores the run at the end of the replay.
        left_record: set once the body has taken steps that are not recorded: the open epoch and its
            sums as they were before. A resume takes those steps again.
    """

    opening: Values = field(default_factory=dict)
    mark: Values = field(default_factory=dict)
    states: list[TrainState | Callable[[], None]] = field(default_factory=list)
    marked_state: TrainState | None = None
    arrival: Callable[[], None] | None = None
    left_record: tuple[OpenEpoch, EpochSums | None] | None = None


@dataclass
class Baseline:
    """The Python values that the program sets itself. A checkpoint stores what differs from them.

    Attributes:
        first, start: the values when the first loop began, and when the current one did.
        altered: the names of those that have ever differed from `first`.
    """

    first: Values
    start: Values
    altered: set[str]


@dataclass(eq=False)
class RunState:
    """Where a run is.

    Attributes:
        train: the pytree that steps change.
        python: the algorithm's attributes, and the variables of the user's loop.
        feeds: the data. Only a stream has a place that does not follow from the step.
        best: the weights of the best epoch so far, under early stopping.
        stops_by_default: whether early stopping is the algorithm's choice and not the user's. A
            loop by hand may then keep `best` itself.
        result: the weights that a finished loop chose. They stand in for the last ones until
            training goes on.
        plan: "compiled" or "python", how steps are dispatched. A run keeps its first, since the two
            may differ in their last bits.
        skipped: the host's latest reading of the skipped steps.
        baseline: None until a loop has been entered.
        pins: the epochs that a resume goes through again; see `loop/pins.py`.
        revisiting: whether the state is one of those, and not yet the checkpoint's.
        by_hand: what the user changed between calls of `run()`.
        steered: the changes that `on_change="continue"` let through.
    """

    train: StateHolder
    python: PythonState
    feeds: FeedCache
    progress: Progress = field(default_factory=Progress)
    sums: EpochSums | None = None
    body: BodyRecord = field(default_factory=BodyRecord)
    best: Result | None = None
    stops_by_default: bool = False
    result: Result | None = None
    plan: str | None = None
    skipped: int = 0
    baseline: Baseline | None = None
    pins: list[dict[str, Any]] = field(default_factory=list)
    revisiting: bool = False
    by_hand: dict[str, None] = field(default_factory=dict)
    steered: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.train.step

    @property
    def is_under_way(self) -> bool:
        """Whether a loop has been entered and a step taken. The run's identity is then fixed."""
        return self.baseline is not None and self.step > 0

    @property
    def is_replaying(self) -> bool:
        """Whether code runs that has run before, so that nothing is to be logged or saved."""
        return self.revisiting or self.body.arrival is not None

    def feed(self) -> TrainFeed:
        """The training batches, from where the run is."""
        feed = self.feeds.train(self.step)
        if self.progress.stretch:
            feed.shift_passes(self.progress.stretch.shift)
        return feed

    def marked_state(self) -> TrainState:
        """The training state at the open epoch's latest engine call, or else the present one."""
        epoch, body = self.progress.open, self.body
        if epoch and body.states and not epoch.has_begun and isinstance(body.states[0], TrainState):
            return body.states[0]
        return (body.marked_state if epoch else None) or self.train.share()

    def rewind(self) -> None:
        """Undoes the open epoch's steps that are not recorded, which no checkpoint can hold."""
        if self.body.left_record is not None:
            (self.progress.open, self.sums), self.body.left_record = self.body.left_record, None
            self.train.restore(self.marked_state())

    def read(self, name: str) -> Any:
        """A field of the training state, as the user sees it."""
        refuse_in_prefetch()
        return self.result[name] if self.result and name in self.result else self.train.read(name)

    def write(self, **values: Any) -> None:
        """Assigning a part of the `result` makes training go on from all of it."""
        if self.result and values.keys() & self.result.keys():
            values, self.result = self.result | values, None
        self.train.write(**values)

    def weights(self, hold: bool = False) -> TrainState:
        """The state that evaluation uses. Without `hold`, it is valid until the next step."""
        train = self.train.placed(hold)
        result = self.result and self.train.placement.fields(as_arrays(self.result))
        chosen = pick_weights(vars(train), result)
        if not result and self.train.chooses_weights:
            chosen |= self.train.chosen_weights(chosen)
        return replace(train, optimizer_state=None, ema_params=None, **chosen)

    def held_weights(self) -> Result:
        weights = self.weights(hold=True)
        return {name: new_containers(getattr(weights, name)) for name in RESULT_FIELDS}

    def present_result(self, prefer_best: bool) -> None:
        """Makes the best weights, or else the average, the `params` and `state` that users read."""
        if prefer_best and self.best is not None:
            self.result = self.best
        elif self.train.averaged or self.train.chooses_weights:
            self.result = self.held_weights()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever happens to the weights and the Python values within the block is undone."""
        result = self.result
        try:
            with self.python.borrowed(), self.train.borrowed():
                yield
        finally:
            self.result = result
