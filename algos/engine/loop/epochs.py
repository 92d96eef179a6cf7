"""The epoch loop: opening and closing epochs around the body that `run` supplies."""

import enum
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

from ..algorithm.interface import Algorithm, Budget, only_evaluates
from ..budget import end_reason, steps_per_epoch, total_steps
from ..devices.feeds import EvalFeed, Feed
from ..devices.joined_feeds import STEPS_WITHOUT_DATA
from ..errors import require
from ..progress import EpochLengths, OpenEpoch
from ..reporting.reporter import Reporter
from ..reporting.timings import EVALUATING, TRAINING, Stopwatch
from ..run_state import RunState
from ..step.metrics import scalars
from ..step.trees import Batch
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
        if failed:
            self._trainer.forget_steps()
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
                "The budget is in steps, but the loop's body took none. Train in it, or "
                "give the budget in epochs.",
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

    def train(self, steps: int | None) -> Metrics:
        """`steps` on the feed's batches, or an epoch's. Outside a loop, they make an epoch."""
        if self.looping and only_evaluates(self._algo):
            return {}
        epoch = self._epoch_for("train_epoch" if steps is None else "train_steps")
        if steps is not None and self.looping and self._replay.is_full:
            self._replay.stop_recording(epoch)
        metrics = self._replay.call(epoch, TRAIN_EPOCH, lambda: self._train(epoch, steps))
        if not self.looping:
            self._close()
        return metrics

    def train_step(self, batch: Batch) -> Metrics:
        """One step on `batch`. Outside a loop, `steps_per_epoch` of them make an epoch."""
        algo, run = self._algo, self._run
        if self.looping and only_evaluates(algo):
            return self._trainer.peek(batch)
        epoch = run.progress.open
        if not (epoch and run.body.left_record and self._phase is LoopPhase.IN_BODY):
            epoch = self._epoch_for("train_step")
            if self.looping:
                self._replay.stop_recording(epoch)
        if self.looping and algo.steps is not None and run.step >= algo.steps:
            epoch.cut_short = True
            return self._trainer.peek(batch)
        with self._stopwatch.doing(TRAINING):
            metrics = self._trainer.step(batch)
        if not self.looping and run.step % (algo.steps_per_epoch or STEPS_WITHOUT_DATA) == 0:
            self._close()
        return metrics

    def _epoch_for(self, call: str) -> OpenEpoch:
        """The epoch that a training `call` belongs to. Outside a loop, it is opened if need be."""
        algo, progress = self._algo, self._run.progress
        require(
            self._phase is not LoopPhase.BETWEEN_BODIES,
            f"{call}() cannot be called from a callback.",
        )
        knows_length = algo.steps is not None or algo.steps_per_epoch is not None
        if call == "train_epoch":
            require(
                knows_length or algo.dataset is not None,
                "Without a dataset there are no passes to count. Give the budget as steps=.",
            )
        elif algo.schedule and algo.schedule.follows_budget:
            require(
                knows_length,
                f"The schedule spans the budget, and with {call}() the number of epochs does not "
                "tell its steps. Give the budget as steps=, or the Schedule its decay_steps.",
            )
        if not self.looping:
            if progress.open is None:
                self._open()
            else:
                self._replay.skip(progress.open)
        assert progress.open is not None
        return progress.open

    def _next_boundary(self) -> int:
        """Where an epoch that begins now will end."""
        run, progress = self._run, self._run.progress
        lengths = (steps_per_epoch(self._algo, run), run.feed().shuffled_steps)
        before = progress.stretch or EpochLengths(*lengths)
        progress.stretch = before.followed_by(*lengths, run.step, progress.whole_epochs)
        if progress.stretch is not before:
            self._reporter.bar.resize(total_steps(self._algo, run))
        return progress.stretch.boundary(run.step)

    def _train(self, epoch: OpenEpoch, steps: int | None) -> Metrics:
        """The epoch's row gets the means over all its steps; `train_epoch` starts them afresh."""
        run, trainer = self._run, self._trainer
        if epoch.boundary is None:  # and otherwise this call was interrupted
            epoch.boundary = self._next_boundary() if steps is None else run.step + steps
            if run.sums is not None:
                run.sums.before_call = run.sums.totals
        end = boundary = epoch.boundary
        if self.looping and self._algo.steps is not None:
            end = min(end, self._algo.steps)
        with self._stopwatch.doing(TRAINING):
            self._refresh(run.feed())
            idle = end <= run.step and run.sums is None
            if not idle:
                trainer.train_until(end, self._is_left_alone)
        metrics = trainer.means(run.sums.before_call if run.sums else None)
        epoch.row |= scalars("train", trainer.means())
        epoch.boundary, epoch.cut_short = None, end < boundary
        if steps is None:
            run.sums = None
        return metrics

    @property
    def _is_left_alone(self) -> bool:
        """Whether no code of the user's can change the data between the engine's calls."""
        return self.looping and not self._run.python.steerable

    def _refresh(self, feed: Feed) -> None:
        if not (self._is_left_alone and feed in self._refreshed):
            feed.refresh()
        self._refreshed.add(feed)

    def evaluate(self, split: str, rows: Batch | None = None, most: int | None = None) -> Metrics:
        """Of the split or, if given, of `rows` under its name; at `most` so many batches."""
        self.settle()
        with self._stopwatch.doing(EVALUATING):
            return self._evaluate(split, self._run.feeds.evaluated(split, rows), most)

    def _evaluate(self, split: str, feed: EvalFeed, most: int | None) -> Metrics:
        run, evaluate = self._run, functools.partial(self._evaluator.evaluate, split, feed, most)
        self._refresh(feed)
        # "train/" is taken by the means over the epoch's steps, which early stopping may watch.
        prefix = "train_evaluated" if split == "train" else split
        if self._phase is LoopPhase.IN_BODY and (epoch := run.progress.open):

            def record() -> Metrics:
                metrics = evaluate(self._saver.stop_if_due)
                epoch.row |= scalars(prefix, metrics)
                return metrics

            return self._replay.call(epoch, f"evaluate/{split}", record)
        metrics = evaluate(lambda: None)
        if self._closing_row is not None:
            self._closing_row |= scalars(prefix, metrics)
        elif self._reporter.owns_log:
            logged = run.progress.history[-1] if run.progress.history else {}
            fresh = {k: v for k, v in scalars(prefix, metrics).items() if k not in logged}
            self._reporter.scalars(run.step, fresh)
            self._reporter.matrices(prefix, metrics, run.step)
        return metrics

    def _close(self) -> None:
        """Ends the open epoch. If a callback raises, the epoch is left open as it was."""
        run, progress, epoch = self._run, self._run.progress, self._run.progress.open
        assert epoch is not None
        self._replay.catch_up()
        if run.sums is not None:  # `train_step` leaves its metrics on the device until now
            self._trainer.read_steps()
            means = scalars("train", self._trainer.means())
            epoch.row = means | epoch.row | means  # the training columns come first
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
        progress.open, run.sums, run.body.states, run.body.left_record = None, None, [], None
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
            return self._end_early()
        if progress.open and self._run.sums and not self.opened_by_loop:
            self._close()  # the last calls of train_step() make a short epoch
        if progress.epoch and not (progress.open or progress.finished or self._run.result):
            self._present_result()  # the epochs came from calls outside a loop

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
