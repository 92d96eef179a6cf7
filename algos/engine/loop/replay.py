"""Entering an interrupted epoch's body again, without doing anything twice.

The body starts from the variables and the training state that it first started from. Engine
calls that had finished return their recorded results, and leave the state that they left. At the
last of them, everything becomes what it was then.

`train_step` is called too often for that. From the first such step on, nothing more of the epoch is
recorded, and a resumed run takes those steps again.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..progress import OpenEpoch
from ..run_state import BodyRecord, RunState
from ..step.state import TrainState
from ..tracing.python_state import Values, changes, for_next_call

TRAIN_EPOCH = "train_epoch"  # the name under which `train_steps` is recorded too
MOST_RECORDED = 4  # calls of `train_steps` in one body. Each keeps a copy of the training state.


class Replay:
    """Keeps a run's `BodyRecord`, and serves the calls of the open epoch's body from it."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._left: Values | None = None  # the values when an exception left the body
        self._served: Counter[str] = Counter()  # the calls of this pass through the body, by name

    def enter(self, epoch: OpenEpoch, keep_states: bool) -> None:
        """At the start of the body. If `epoch` had begun, the run goes back to its opening."""
        run, body, now = self._run, self._run.body, self._run.python.capture()
        self._served, self._left = Counter(), None
        if not epoch.has_begun:
            states = [run.train.share()] if keep_states else []
            run.body = BodyRecord(now, now, list(states), arrival=body.arrival)
            return
        body.mark = now
        if body.arrival is None:
            train = run.train.share()

            def arrive() -> None:
                run.python.restore(now)
                run.train.restore(train)

            body.arrival = arrive
            run.python.restore(body.opening)
        self._restore_state(0)

    def _restore_state(self, index: int) -> None:
        holder, states = self._run.train, self._run.body.states
        for state in states[index : index + 1]:
            if isinstance(state, TrainState):
                holder.restore(state)
            else:
                state()
                states[index] = holder.share()

    def skip(self, epoch: OpenEpoch) -> None:
        """Carries on inside `epoch` without its body."""
        self._served = Counter({name: len(results) for name, results in epoch.results.items()})

    def catch_up(self) -> None:
        """Ends the replay, if there is one."""
        body = self._run.body
        if body.arrival is not None:
            body.arrival()
            body.arrival, body.mark = None, self._run.python.capture()
            self._mark_state()

    def _mark_state(self) -> None:
        # Holding the state costs the next step a copy of it, so only where code could edit it.
        run = self._run
        is_editable = run.body.states or run.python.steerable
        run.body.marked_state = run.train.share() if is_editable else None

    def call(
        self, epoch: OpenEpoch, name: str, work: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """The recorded result of the body's next call of this `name`, or else that of `work`."""
        body, recorded = self._run.body, epoch.results.get(name, [])
        if body.left_record is not None:
            epoch.results[name] = [work()]
            return dict(epoch.results[name][0])
        if self._served[name] < len(recorded):
            self._served[name] += 1
            if name == TRAIN_EPOCH and body.arrival is not None:
                self._restore_state(self._served[name])
            if not epoch.in_call and self._served.total() == sum(map(len, epoch.results.values())):
                self.catch_up()
            return dict(recorded[self._served[name] - 1])
        self.catch_up()
        epoch.in_call, body.mark, body.marked_state = True, self._run.python.capture(), None
        result = work()
        epoch.results[name] = [*recorded, result]
        epoch.in_call = False
        self._mark_state()
        if name == TRAIN_EPOCH and body.states and body.marked_state:
            body.states.append(body.marked_state)
        self._served[name] += 1
        return dict(result)

    @property
    def is_full(self) -> bool:
        return self._served[TRAIN_EPOCH] >= MOST_RECORDED

    def stop_recording(self, epoch: OpenEpoch) -> None:
        """Before a step that is not recorded. `RunState.rewind` comes back to the latest call."""
        run = self._run
        if run.body.left_record is None:
            self.catch_up()
            run.body.marked_state = run.marked_state()
            before = replace(epoch, row=dict(epoch.row), results=dict(epoch.results))
            run.body.left_record = before, run.sums and replace(run.sums)

    def leave(self, failed: bool) -> None:
        """Undoes what a `failed` body did to the weights since its last engine call."""
        run, body = self._run, self._run.body
        if failed:
            run.rewind()
        if failed and body.arrival is None:
            run.train.restore(run.marked_state())
        body.arrival = body.marked_state = body.left_record = None
        body.opening, body.mark = for_next_call(body.opening), for_next_call(body.mark)
        self._left = run.python.capture()

    def resumable_values(self) -> Values:
        """The values at the last engine call, and what the user has assigned between runs."""
        now = self._run.python.capture()
        if self._left is None or self._run.progress.open is None:
            return now
        return self._run.body.mark | changes(now, self._left)
