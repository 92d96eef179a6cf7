"""The epoch loop: the budget, the history, callbacks, early stopping and plateaus."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from trainalgo.data.loaders.streams import Stream

from ..devices.array_feeds import Feed
from ..errors import require
from ..own_data import data_of
from ..reporting.timings import EVALUATING, TRAINING
from ..run_state import OpenEpoch, Progress, Stretch, column_name
from ..step.metrics import scalars
from .replay import TRAIN_EPOCH, Replay

if TYPE_CHECKING:
    from ..wiring import Engine


class Epochs:
    """Opens and closes epochs around the body that `run` supplies.

    Attributes:
        best: the weights of the best epoch so far, when early stopping is on.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine, self._algo = engine, engine.algo
        self.progress = Progress()
        self.replay = Replay(engine)
        self.best: dict[str, Any] | None = None
        self.looping = self.opened_by_loop = False
        self._refreshed: WeakSet[Feed] = WeakSet()
        self._in_body = self._own_body = False
        self._abandoned = False
        self._closing_row: dict[str, Any] | None = None

    def steps_per_epoch(self) -> int:
        return self._algo.steps_per_epoch or self._engine.trainer.feed().steps_per_pass

    def total_steps(self) -> int:
        return self.budget_in_steps(self.progress.stretch)

    def budget_in_steps(self, stretch: Stretch | None) -> int:
        algo = self._algo
        if algo.steps is not None:
            return algo.steps
        return stretch.total_steps(algo.epochs) if stretch else algo.epochs * self.steps_per_epoch()

    def _next_boundary(self) -> int:
        """Where an epoch that begins now will end."""
        engine, progress = self._engine, self.progress
        streamed = isinstance(engine.split("train"), Stream)  # it keeps its own place
        lengths = (self.steps_per_epoch(), 0 if streamed else engine.trainer.feed().steps_per_pass)
        before, done = progress.stretch or Stretch(*lengths), progress.epoch - progress.cut_short
        progress.stretch = before.followed_by(*lengths, engine.store.step, done)
        if progress.stretch is not before:
            engine.reporter.bar.resize(self.total_steps())
        return progress.stretch.boundary(engine.store.step)

    @property
    def budget(self) -> list[Any]:
        algo = self._algo
        return ["epochs", algo.epochs] if algo.steps is None else ["steps", algo.steps]

    @property
    def only_evaluates(self) -> bool:
        return self.budget[1] == 0

    def end_reason(self) -> str | None:
        """Why no further epoch should start, if so."""
        return self.reason_to_end(self.progress, self._engine.store.step)

    def reason_to_end(self, progress: Progress, step: int) -> str | None:
        stopping = self._algo.early_stopping
        patience = stopping.patience if stopping else None
        if patience is not None and progress.early.waited >= max(patience, 1):
            return f"{progress.early.column} has not improved for {progress.early.waited} epochs"
        if progress.stopped_under == self.budget:
            return "it was asked to stop"
        unit, limit = self.budget
        done = progress.epoch - progress.cut_short if unit == "epochs" else step
        if done >= limit:
            return f"its budget of {limit} {unit} is spent"
        return None

    def stop(self) -> None:
        self.progress.stopped_under = self.budget

    def loop(self, own_body: bool) -> Iterator[int]:
        """`own_body` says that the user's code runs between the engine's calls."""
        session = self._engine.session
        self.settle()
        require(not self.looping, "An epoch loop is already running; they cannot be nested.")
        with session.running() as token:
            # An exception raised while JAX traces can be swallowed by its garbage collection hook.
            with session.signals.deferred():
                self._engine.check_watched_metrics(will_compute_all=not own_body)
                if not session.enter_loop(own_body):
                    return
            self._own_body, self._refreshed = own_body, WeakSet()
            self.looping = session.signals.deferring = True
            try:
                while self._engine.resumption.revisit():
                    self._open()
                    yield self.progress.epoch
                    self._close()
                if self._engine.resumption.arrive():
                    yield from self._evaluate_once() if self.only_evaluates else self._each_epoch()
            except GeneratorExit:
                # A `break` and an exception look alike from here; `settle` tells them apart.
                self._abandoned = session.token is token
                raise
            finally:
                if session.token is token:
                    self.looping = session.signals.deferring = False
                    if not self._abandoned:
                        self._engine.host.leave_frames()

    def _each_epoch(self) -> Iterator[int]:
        engine, progress = self._engine, self.progress
        if progress.open is None and (reason := self.end_reason()):
            engine.reporter.bar.note(f"Nothing to train: {reason}.")
        else:
            engine.store.result, progress.finished = None, False
            engine.reporter.bar.open(engine.store.step, self.total_steps())
        while progress.open is not None or not self.end_reason():
            first_step, resumed = engine.store.step, progress.open is not None
            self._open()
            yield progress.epoch
            require(
                self._algo.steps is None or resumed or engine.store.step > first_step,
                "The budget is in steps, but the loop's body took none. Call train_epoch() in "
                "it, or give the budget in epochs.",
            )
            self._close()
            if not self.end_reason():
                engine.session.pause_point()
        self._finish()

    def _evaluate_once(self) -> Iterator[int]:
        self._present_result()
        row = self._new_row()
        self._closing_row = row
        try:
            yield self.progress.epoch
        finally:
            self._closing_row = None
        self.progress.history.append(row)
        self._engine.reporter.epoch(row)

    def _new_row(self) -> dict[str, Any]:
        return {"epoch": self.progress.epoch, "step": self._engine.store.step}

    def _open(self) -> None:
        keep_states = self._own_body and self.looping
        if self.progress.open is None:
            self.progress.open = OpenEpoch()
            self.replay.start(keep_states)
        else:
            self.replay.restart(self.progress.open, keep_states)
        self._in_body, self.opened_by_loop = True, self.looping

    def train_epoch(self) -> dict[str, Any]:
        self.settle()
        if self.looping:
            if self.only_evaluates:
                return {}
            require(self._in_body, "train_epoch() cannot be called from a callback.")
            return self._recorded(TRAIN_EPOCH, "train", self._train)
        # Outside a loop, each call is an epoch of its own.
        session = self._engine.session
        with session.running(), session.signals.deferred():
            session.begin_without_loop()
            if self.progress.open is None:
                self._open()
            else:
                self.replay.skip(self.progress.open)
            metrics = self._recorded(TRAIN_EPOCH, "train", self._train)
            self._close()
        return metrics

    def _train(self) -> dict[str, Any]:
        engine, epoch = self._engine, self.progress.open
        assert epoch is not None
        end = boundary = epoch.boundary = epoch.boundary or self._next_boundary()
        if self.looping and self._algo.steps is not None:
            end = min(end, self._algo.steps)
        idle = end <= engine.store.step and engine.trainer.partial is None
        with engine.stopwatch.doing(TRAINING):
            self._refresh(engine.trainer.feed())
            metrics = {} if idle else engine.trainer.train_until(end, engine.session.pause_point)
        epoch.boundary, epoch.cut_short = None, end < boundary
        return metrics

    def _refresh(self, feed: Feed) -> None:
        """Only the user's code can have changed the arrays."""
        if not self.looping or self._engine.resumption.steerable or feed not in self._refreshed:
            feed.refresh()
        self._refreshed.add(feed)

    def evaluate(self, split: str) -> dict[str, Any]:
        self.settle()
        with self._engine.stopwatch.doing(EVALUATING):
            return self._evaluate(split)

    def _evaluate(self, split: str) -> dict[str, Any]:
        engine = self._engine
        self._refresh(engine.evaluator.feed(split))
        # "train/" is taken by the means over the epoch's steps, which early stopping may watch.
        prefix = "train_evaluated" if split == "train" else split
        if self._in_body and self.looping:
            return self._recorded(
                f"evaluate/{split}",
                prefix,
                lambda: engine.evaluator.evaluate(split, engine.session.stop_if_due),
            )
        metrics = engine.evaluator.evaluate(split, lambda: None)
        if self._closing_row is not None:
            self._closing_row |= scalars(prefix, metrics)
        elif engine.session.owns_log:
            logged = self.progress.history[-1] if self.progress.history else {}
            fresh = {k: v for k, v in scalars(prefix, metrics).items() if k not in logged}
            engine.reporter.scalars(engine.store.step, fresh)
            engine.reporter.matrices(prefix, metrics, engine.store.step)
        return metrics

    def _recorded(self, call: str, prefix: str, work: Callable[[], Any]) -> dict[str, Any]:
        epoch = self.progress.open
        assert epoch is not None

        def record() -> dict[str, Any]:
            metrics = work()
            epoch.row |= scalars(prefix, metrics)
            return metrics

        return self.replay.call(epoch, call, record)

    def watched_columns(self) -> list[str]:
        stopping, schedule = self._algo.early_stopping, self._algo.schedule
        metrics = [stopping.metric] if stopping else []
        if schedule and schedule.plateau_patience is not None:
            metrics.append(schedule.plateau_metric)
        return [column_name(metric) for metric in metrics]

    def _close(self) -> None:
        """Ends the open epoch. If a callback raises, the epoch is left open as it was."""
        engine, progress, epoch = self._engine, self.progress, self.progress.open
        assert epoch is not None
        self.replay.catch_up()
        self._in_body = False
        progress.epoch += 1
        row = self._closing_row = self._new_row() | epoch.row
        row["skipped_steps"] = engine.trainer.skipped
        progress.history.append(row)
        try:
            for split in {column.partition("/")[0] for column in self.watched_columns()}:
                if f"{split}/loss" not in row and split in data_of(engine.algo):
                    self.evaluate(split)
            with engine.stopwatch.doing(EVALUATING):
                row |= self._algo.epoch_metrics()
            for callback in self._algo.callbacks:
                callback(self._algo, row)
            if engine.session.saving:
                engine.resumption.check_state(replace(progress, epoch=progress.epoch - 1))
            engine.reporter.epoch(row)
            self._judge(row)
        except BaseException:
            progress.epoch -= 1
            progress.history.pop()
            raise
        finally:
            self._closing_row = None
        progress.open, self.replay.states = None, []
        progress.cut_short += epoch.cut_short
        # A table is dear to write, so only for the epoch whose weights may be returned.
        is_best = progress.early.epoch == progress.epoch
        if is_best or (self.best is None and self.end_reason()):
            for call, results in epoch.results.items():
                if split := call.partition("/")[2]:
                    engine.reporter.matrices(split, results[-1], row["step"])

    def _judge(self, row: dict[str, Any]) -> None:
        progress, stopping, schedule = self.progress, self._algo.early_stopping, self._algo.schedule
        early, plateau = replace(progress.early), replace(progress.plateau)
        is_best = stopping and early.consider(
            row, stopping.metric, stopping.mode, stopping.min_delta, self._algo.can_be_best(row)
        )
        if schedule and schedule.plateau_patience is not None:
            plateau.consider(row, schedule.plateau_metric, schedule.plateau_mode)
            if plateau.waited > schedule.plateau_patience:
                plateau.waited = 0
                progress.plateau_scale *= schedule.plateau_factor
        progress.early, progress.plateau = early, plateau
        if is_best:
            self.best = self._engine.store.hold_evaluated()

    def _present_result(self) -> None:
        store = self._engine.store
        if self._algo.early_stopping and self.best is not None:
            store.result = self.best
        elif store.averaged:
            store.result = store.hold_evaluated()

    def _finish(self) -> None:
        progress, early, engine = self.progress, self.progress.early, self._engine
        engine.reporter.bar.close()
        ends_now, progress.finished = not progress.finished, True
        self._present_result()
        engine.trainer.report_skipped()
        if ends_now or engine.session.unsaved:
            engine.session.save()
        if ends_now and self._algo.early_stopping and early.epoch is not None:
            engine.reporter.bar.note(
                f"Stopped after epoch {progress.epoch}: {self.end_reason()}. "
                f"Keeping epoch {early.epoch}, with {early.column} {early.best:.4g}."
            )

    def settle(self, returned: bool = False) -> None:
        """Ends a loop that was left by `break` or `return`, once it is plain that it was.

        `returned` says that `run` has come back without an exception.
        """
        if returned:
            left, self.looping = self._abandoned or self.looping, False
        else:
            left = self._abandoned and sys.exc_info()[0] is None
        if left:
            self._abandoned = False
            if self.progress.open is not None:
                self._close()
                if not self._engine.resumption.is_revisiting:
                    self.stop()
                    self._finish()
                elif self._engine.resumption.arrive():
                    self._present_result()
            self._engine.host.leave_frames()
        elif returned and self.progress.open is None and self.progress.epoch:
            untouched = not self.progress.finished and self._engine.store.result is None
            if untouched:  # the epochs came from train_epoch() alone
                self._present_result()

    def leave(self, failed: bool) -> None:
        """The run is over, however it ended."""
        self.looping = self._in_body = self._abandoned = False
        self._engine.host.leave_frames()
        if self.progress.open is not None:
            self.replay.leave(self.progress.open, failed)
