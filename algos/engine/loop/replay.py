"""Entering an interrupted epoch's body again, without doing anything twice.

The body starts from the variables and the training state that it first started from. Engine
calls that had finished return their recorded results, and leave the state that they left. At the
last of them, everything becomes what it was then.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..run_state import OpenEpoch
from ..step.state import TrainState
from ..tracing.python_state import Values, changes, for_next_call

if TYPE_CHECKING:
    from ..wiring import Engine

TRAIN_EPOCH = "train_epoch"
Arrival = Callable[[], None]


class Replay:
    """The record of the open epoch's body.

    Attributes:
        opening: the variables at the start of the open epoch's body.
        states: the training state then, and after each finished `train_epoch`. Empty for a body
            that never looks, such as that of `fit`, which saves the memory. One from a checkpoint
            is a function that restores it, since the body may first have to make its optimiser.
        mark: the variables at the latest engine call.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.opening: Values = {}
        self.states: list[TrainState | Arrival] = []
        self.mark: Values = {}
        self._marked_state: TrainState | None = None  # at the end of that call
        self._left: Values | None = None  # when an exception left the body
        self._awaited: Arrival | None = None
        self._served: Counter[str] = Counter()

    @property
    def active(self) -> bool:
        """Whether the body is going over ground that it has covered before."""
        return self._awaited is not None

    def start(self, keep_states: bool = False) -> None:
        self.opening = self.mark = self._engine.host.capture()
        self._served, self._left, self._marked_state = Counter(), None, None
        self.states = [self._engine.store.share()] if keep_states else []

    def expect(self, states: list[Arrival], arrival: Arrival) -> None:
        """For a body from a checkpoint, whose opening values are in place."""
        self.start()
        self.states, self._awaited = list(states), arrival

    def restart(self, epoch: OpenEpoch, keep_states: bool) -> None:
        host, store = self._engine.host, self._engine.store
        self.mark, self._served, self._left = host.capture(), Counter(), None
        if not epoch.has_begun:
            return self.start(keep_states)
        if not self.active:
            values, train = self.mark, store.share()

            def arrive() -> None:
                host.restore(values)
                store.restore(train)

            self._awaited = arrive
            host.restore(self.opening)
        self._revisit(0)

    def _revisit(self, index: int) -> None:
        store = self._engine.store
        for state in self.states[index : index + 1]:
            if isinstance(state, TrainState):
                store.restore(state)
            else:
                state()
                self.states[index] = store.share()

    def skip(self, epoch: OpenEpoch) -> None:
        """Carries on inside `epoch` without its body."""
        self._served = Counter({name: len(results) for name, results in epoch.results.items()})

    def catch_up(self) -> None:
        if self._awaited is not None:
            self._awaited()
            self._awaited = None
            self.mark = self._engine.host.capture()
            self._mark_state()

    def _mark_state(self) -> None:
        # Holding the state costs the next step a copy of it, so only where code could edit it.
        edited = self.states or self._engine.resumption.steerable
        self._marked_state = self._engine.store.share() if edited else None

    def call(self, epoch: OpenEpoch, name: str, work: Callable[[], Any]) -> dict[str, Any]:
        recorded = epoch.results.get(name, [])
        if self._served[name] < len(recorded):
            self._served[name] += 1
            if name == TRAIN_EPOCH and self.active:
                self._revisit(self._served[name])
            if not epoch.in_call and self._served.total() == sum(map(len, epoch.results.values())):
                self.catch_up()
            return dict(recorded[self._served[name] - 1])
        self.catch_up()
        epoch.in_call, self.mark, self._marked_state = True, self._engine.host.capture(), None
        result = work()
        epoch.results[name] = [*recorded, result]
        epoch.in_call = False
        self._mark_state()
        if name == TRAIN_EPOCH and self.states and self._marked_state:
            self.states.append(self._marked_state)
        self._served[name] += 1
        return dict(result)

    def marked_state(self, epoch: OpenEpoch) -> TrainState:
        """The training state that goes with `mark`."""
        if self.states and not epoch.has_begun and isinstance(self.states[0], TrainState):
            return self.states[0]
        return self._marked_state or self._engine.store.share()

    def leave(self, epoch: OpenEpoch, failed: bool) -> None:
        """What a `failed` body did to the weights since its last engine call, it will do again."""
        if failed and not self.active:
            self._engine.store.restore(self.marked_state(epoch))
        self._awaited, self._marked_state = None, None
        self.opening, self.mark = for_next_call(self.opening), for_next_call(self.mark)
        self._left = self._engine.host.capture()

    def resumable_values(self) -> Values:
        """The variables at the last engine call, and what the user assigned between runs."""
        now = self._engine.host.capture()
        if self._left is None:
            return now
        return self.mark | changes(now, self._left)
