"""The epoch loop: opening and closing epochs around the body that `run` supplies."""

import enum
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

from ..algorithm.interface import Algorithm, Budget, only_evaluates
from ..budget import end_reason, steps_per_epoch, total_steps
from ..devices.feeds import Feed
from ..errors import require
from ..progress import EpochLengths, OpenEpoch
from ..reporting.reporter import Reporter
from ..reporting.timings import EVALUATING, TRAINING, Stopwatch
from ..run_state import RunState
from ..step.metrics import scalars
from ..storage.run_state_format import check_memory
from .evaluation import Evaluator
from .pins import pin_epoch
from .replay import TRAIN_EPOCH, Replay
from .resumption import Resumption
from .saving import Saver
from .signals import Signals
from .training import Trainer
from .watched_metrics import judge, watched_columns

Metrics = dict[str, Any]


class LoopPhase(enum.Enum):
    IDLE = enum.auto()
    BETWEEN_BODIES = enum.auto()  # callbacks run here
    IN_BODY = enum.auto()
    ABANDONED = enum.auto()  # left by a `break` or an exception; `settle` tells which


@dataclass(eq=False, repr=False)
class Epochs:
    """One algorithm's epochs: their history rows, callbacks and end.

    Attributes:
        opened_by_loop: whether the open epoch is a loop's, and not a lone `train_epoch`'s.
    """

    _algo: Algorithm
    _run: RunState
    _trainer: Trainer
    _evaluator: Evaluator
    _resumption: Resumption
    _saver: Saver
    _reporter: Reporter
    _stopwatch: Stopwatch
    _signals: Signals

    def __post_init__(self) -> None:
        self._replay, self._phase = Replay(self._run), LoopPhase.IDLE
        self._call = object()  # replaced when a call of `run` ends, which outdates its generators
        self.opened_by_loop = self._own_body = False
        self._refreshed: WeakSet[Feed] = WeakSet()
        self._closing_row: dict[str, Any] | None = None  # the row that evaluations now go into

    @property
    def looping(self) -> bool:
        return self._phase in (LoopPhase.BETWEEN_BODIES, LoopPhase.IN_BODY)

    def _end_reason(self) -> str | None:
        return end_reason(self._algo, self._run.progress, self._run.step)

    def stop(self) -> None:
        self._run.progress.stopped_under = list(Budget.of(self._algo))

    def start_call(self, arguments: Any) -> None:
        self._resumption.start_call(arguments, self._replay.resumable_values)

    def end_call(self, failed: bool) -> bool:
        """A call of `run` is over. Returns whether the state had reached its checkpoint's."""
        has_arrived = self._resumption.abandon_goal()
        self._phase, self._call = LoopPhase.IDLE, object()
        self._run.python.leave_frames()
        if self._run.progress.open is not None:
            self._replay.leave(failed)
        self._resumption.end_call()
        return has_arrived

    def loop(self, own_body: bool) -> Iterator[int]:
        """`own_body` says that the user's code runs between the engine's calls."""
        call, ending = self._call, LoopPhase.IDLE
        self._own_body, self._refreshed = own_body, WeakSet()
        self._phase, self._signals.deferring = LoopPhase.BETWEEN_BODIES, True
        try:
            while self._resumption.revisit():
                self._open()
                yield self._run.progress.epoch
                self._close()
            if self._arrive():
                yield from (
                    self._evaluate_once() if only_evaluates(self._algo) else self._train_all()
                )
        except GeneratorExit:
            ending = LoopPhase.ABANDONED
            raise
        finally:
            if self._call is call:
                self._phase, self._signals.deferring = ending, False
                if ending is LoopPhase.IDLE:
                    self._run.python.leave_frames()

    def _arrive(self) -> bool:
        with self._signals.deferred():
            if has_arrived := self._resumption.arrive():
                self._saver.count_from_here()
        return has_arrived

    def _train_all(self) -> Iterator[int]:
        run, progress = self._run, self._run.progress
        if progress.open is None and (reason := self._end_reason()):
            self._reporter.note(f"Nothing to train: {reason}.")
        else:
            run.result, progress.finished = None, False
            self._reporter.bar.open(run.step, total_steps(self._algo, run))
        while progress.open is not None or not self._end_reason():
            first_step, resumed = run.step, progress.open is not None
            self._open()
            yield progress.epoch
            require(
                self._algo.steps is None or resumed or run.step > first_step,
                "The budget is in steps, but the loop's body took none. Call train_epoch() in "
                "it, or give the budget in epochs.",
            )
            self._close()
            if not self._end_reason():
                self._saver.pause_point()
        self._finish()

    def _evaluate_once(self) -> Iterator[int]:
        self._present_result()
        row = self._closing_row = self._new_row()
        try:
            yield self._run.progress.epoch
        finally:
            self._closing_row = None
        self._run.progress.history.append(row)
        self._reporter.epoch(row)

    def _new_row(self) -> dict[str, Any]:
        return {"epoch": self._run.progress.epoch, "step": self._run.step}

    def _open(self) -> None:
        progress = self._run.progress
        progress.open = progress.open or OpenEpoch()
        self._replay.enter(progress.open, keep_states=self._own_body and self.looping)
        self.opened_by_loop = self.looping
        if self.looping:
            self._phase = LoopPhase.IN_BODY

    def train_epoch(self) -> Metrics:
        """In a loop, a call of its body. Outside one, an epoch of its own."""
        if self.looping:
            if only_evaluates(self._algo):
                return {}
            in_body = self._phase is LoopPhase.IN_BODY
            require(in_body, "train_epoch() cannot be called from a callback.")
            return self._recorded(TRAIN_EPOCH, "train", self._train)
        if self._run.progress.open is None:
            self._open()
        else:
            self._replay.skip(self._run.progress.open)
        metrics = self._recorded(TRAIN_EPOCH, "train", self._train)
        self._close()
        return metrics

    def _next_boundary(self) -> int:
        """Where an epoch that begins now will end."""
        run, progress = self._run, self._run.progress
        lengths = (steps_per_epoch(self._algo, run), run.feed().shuffled_steps)
        before = progress.stretch or EpochLengths(*lengths)
        progress.stretch = before.followed_by(*lengths, run.step, progress.whole_epochs)
        if progress.stretch is not before:
            self._reporter.bar.resize(total_steps(self._algo, run))
        return progress.stretch.boundary(run.step)

    def _train(self) -> Metrics:
        run, epoch = self._run, self._run.progress.open
        assert epoch is not None
        end = boundary = epoch.boundary = epoch.boundary or self._next_boundary()
        if self.looping and self._algo.steps is not None:
            end = min(end, self._algo.steps)
        idle = end <= run.step and run.sums is None
        with self._stopwatch.doing(TRAINING):
            self._refresh(run.feed())
            metrics = {} if idle else self._trainer.train_until(end, self._is_left_alone)
        epoch.boundary, epoch.cut_short = None, end < boundary
        return metrics

    @property
    def _is_left_alone(self) -> bool:
        """Whether no code of the user's can change the data between the engine's calls."""
        return self.looping and not self._run.python.steerable

    def _refresh(self, feed: Feed) -> None:
        if not (self._is_left_alone and feed in self._refreshed):
            feed.refresh()
        self._refreshed.add(feed)

    def evaluate(self, split: str) -> Metrics:
        self.settle()
        with self._stopwatch.doing(EVALUATING):
            return self._evaluate(split)

    def _evaluate(self, split: str) -> Metrics:
        run, evaluate = self._run, self._evaluator.evaluate
        self._refresh(run.feeds.evaluated(split))
        # "train/" is taken by the means over the epoch's steps, which early stopping may watch.
        prefix = "train_evaluated" if split == "train" else split
        if self._phase is LoopPhase.IN_BODY:
            poll = self._saver.stop_if_due
            return self._recorded(f"evaluate/{split}", prefix, lambda: evaluate(split, poll))
        metrics = evaluate(split, lambda: None)
        if self._closing_row is not None:
            self._closing_row |= scalars(prefix, metrics)
        elif self._reporter.owns_log:
            logged = run.progress.history[-1] if run.progress.history else {}
            fresh = {k: v for k, v in scalars(prefix, metrics).items() if k not in logged}
            self._reporter.scalars(run.step, fresh)
            self._reporter.matrices(prefix, metrics, run.step)
        return metrics

    def _recorded(self, call: str, prefix: str, work: Callable[[], Metrics]) -> Metrics:
        """An engine call of the body, which is done once however often the body is entered."""
        epoch = self._run.progress.open
        assert epoch is not None

        def record() -> Metrics:
            metrics = work()
            epoch.row |= scalars(prefix, metrics)
            return metrics

        return self._replay.call(epoch, call, record)

    def _close(self) -> None:
        """Ends the open epoch. If a callback raises, the epoch is left open as it was."""
        run, progress, epoch = self._run, self._run.progress, self._run.progress.open
        assert epoch is not None
        self._replay.catch_up()
        if self.looping:
            self._phase = LoopPhase.BETWEEN_BODIES
        progress.epoch += 1
        row = self._closing_row = self._new_row() | epoch.row | {"skipped_steps": run.skipped}
        progress.history.append(row)
        try:
            self._complete(row)
        except BaseException:
            progress.epoch -= 1
            progress.history.pop()
            raise
        finally:
            self._closing_row = None
        progress.open, run.body.states = None, []
        progress.cut_short += epoch.cut_short
        # Matrices are slow to log, so only the epoch whose weights may be returned has them.
        is_best = progress.early.epoch == progress.epoch
        if is_best or (run.best is None and self._end_reason()):
            for call, results in epoch.results.items():
                if split := call.partition("/")[2]:
                    self._reporter.matrices(split, results[-1], row["step"])

    def _complete(self, row: dict[str, Any]) -> None:
        """Fills in the history row, and hands it to callbacks, writer and early stopping."""
        algo, run = self._algo, self._run
        for split in {column.partition("/")[0] for column in watched_columns(algo)}:
            if f"{split}/loss" not in row and split in algo.as_dataset():
                self.evaluate(split)
        with self._stopwatch.doing(EVALUATING):
            row |= algo.epoch_metrics()
        for callback in algo.callbacks:
            callback(algo, row)
        # What a checkpoint cannot hold is refused now, not at a save that may be a long while off.
        if self._saver.enabled and run.baseline and not run.revisiting:
            if run.progress.epoch == 1:
                check_memory(algo.memory)
            if run.python.steerable and self.looping:
                pin_epoch(algo, run, replace(run.progress, epoch=run.progress.epoch - 1))
        self._reporter.epoch(row)
        judge(algo, run, row)

    def _present_result(self) -> None:
        self._run.present_result(prefer_best=self._algo.early_stopping is not None)

    def _finish(self) -> None:
        progress, early = self._run.progress, self._run.progress.early
        self._reporter.bar.close()
        ends_now, progress.finished = not progress.finished, True
        self._present_result()
        self._trainer.report_skipped()
        if ends_now or self._saver.unsaved:
            self._saver.save()
        if ends_now and self._algo.early_stopping and early.epoch is not None:
            self._reporter.note(
                f"Stopped after epoch {progress.epoch}: {self._end_reason()}. "
                f"Keeping epoch {early.epoch}, with {early.column} {early.best:.4g}."
            )

    def settle(self) -> None:
        """Ends a loop that was left by `break`: one that is abandoned with no exception in flight.

        Whatever reads the run's outcome calls it first.
        """
        if self._phase is LoopPhase.ABANDONED and sys.exc_info()[0] is None:
            self._end_early()

    def returned(self) -> None:
        """`run` has come back without an exception, perhaps from inside its loop."""
        progress = self._run.progress
        if self._phase is not LoopPhase.IDLE:
            self._end_early()
        elif progress.epoch and not (progress.open or progress.finished or self._run.result):
            self._present_result()  # the epochs came from train_epoch() alone

    def _end_early(self) -> None:
        self._phase = LoopPhase.IDLE
        if self._run.progress.open is not None:
            self._close()
            if not self._run.revisiting:
                self.stop()
                self._finish()
            elif self._arrive():
                self._present_result()
        self._run.python.leave_frames()
