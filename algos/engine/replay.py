"""Entering an interrupted epoch's body again, without doing anything twice.

The body starts from the attributes and the training state that it first started from. Engine
calls that had finished return their recorded results, and leave the state that they left. At the
point of interruption, everything becomes what it was then.
"""

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine import attributes
from trainalgo.algos.engine.attributes import Values
from trainalgo.algos.engine.progress import OpenEpoch
from trainalgo.algos.engine.state import TrainState

if TYPE_CHECKING:
    from trainalgo.algos.engine.core import Engine

TRAIN_EPOCH = "train_epoch"


class Replay:
    """The record of the open epoch's body.

    Attributes:
        opening: the attributes at the start of the open epoch's body.
        states: the training state then, and after each finished `train_epoch`. Empty for a body
            that never looks, such as that of `fit`, which saves the memory.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.opening: Values = {}
        self.states: list[TrainState] = []
        self._mark: Values = {}  # at the start of the latest engine call
        self._left: Values | None = None  # when an exception left the body
        self._awaited: tuple[Values, TrainState] | None = None
        self._served: Counter[str] = Counter()

    @property
    def active(self) -> bool:
        """Whether the body is going over ground that it has covered before."""
        return self._awaited is not None

    def start(self, keep_states: bool = False) -> None:
        self.opening = self._mark = attributes.capture(self._engine.algo)
        self._served, self._left = Counter(), None
        self.states = [self._engine.store.share()] if keep_states else []

    def restart(self, epoch: OpenEpoch) -> None:
        algo = self._engine.algo
        self._mark, self._served, self._left = attributes.capture(algo), Counter(), None
        if epoch.in_call or epoch.results:
            self._awaited = (self._mark, self._engine.store.share())
            attributes.restore(algo, self.opening)
            self._revisit(0)

    def _revisit(self, index: int) -> None:
        if index < len(self.states):
            self._engine.store.restore(self.states[index])

    def skip(self, epoch: OpenEpoch) -> None:
        """Carries on inside `epoch` without its body."""
        self._served = Counter({name: len(results) for name, results in epoch.results.items()})

    def catch_up(self) -> None:
        if self._awaited is not None:
            (values, train), self._awaited = self._awaited, None
            attributes.restore(self._engine.algo, values)
            self._engine.store.restore(train)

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
        epoch.in_call, self._mark = True, attributes.capture(self._engine.algo)
        result = work()
        epoch.results[name] = [*recorded, result]
        epoch.in_call = False
        if name == TRAIN_EPOCH and self.states:
            self.states.append(self._engine.store.share())
        self._served[name] += 1
        return dict(result)

    def leave(self) -> None:
        self.catch_up()
        self._left = attributes.capture(self._engine.algo)

    def resumable_values(self) -> Values:
        """The attributes at the last engine call, and what the user assigned between runs."""
        now = attributes.capture(self._engine.algo)
        if self._left is None:
            return now
        return self._mark | attributes.changes(now, self._left)
