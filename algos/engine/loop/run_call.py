"""One call of `run()`: the lock, signals, resuming at its start, and saving along the way."""

import contextlib
import itertools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from ...runs.trained_rows import record_trained_rows
from .. import hosts
from ..devices.placement import warn_of_unseen_gpu
from ..errors import DifferentRun, DivergenceError, RunDirectoryError, RunPaused, warn
from ..reporting.timings import SAVING
from ..storage import run_state_format
from ..storage.admission import admit, check_hosts_match, numbered, policy_of
from ..storage.checkpoints import CheckpointFolder
from ..storage.identity import ARGUMENTS, Question, described, settings_of, take_identity
from ..storage.run_directory import locked, require_own, write_json
from ..tracing import files_read
from ..tracing.reach import Reach, own_attributes
from ..tracing.user_code import own_function
from .signals import Signals
from .training import next_multiple

if TYPE_CHECKING:
    from ..wiring import Engine

MOST_OWN_HYPERPARAMETERS = 100


class Session:
    """An algorithm's hold on its run directory.

    Attributes:
        token: identifies the call in progress; None between calls.
        unsaved: whether the latest save is not known to have succeeded.
        saving: whether this call writes checkpoints.
        owns_log: whether the directory's curves are this object's to add to.
        question: what was asked of the run that is being identified.
    """

    question: Question

    def __init__(self, engine: "Engine", logdir: Path | None) -> None:
        self._engine, self._algo = engine, engine.algo
        self.logdir = logdir
        self.signals = Signals()
        self.token: object | None = None
        self.owns_log = self.unsaved = self.saving = False
        self._folder = CheckpointFolder(logdir) if logdir else None
        self._identity: dict[str, Any] | None = None
        # The checkpoints that this object's state is abreast of; None if a save was left running.
        self._known: list[Path] | None = []
        self._final: dict[str, Any] | None = None  # the checkpoint at the end of this call's loop

    @property
    def has_begun(self) -> bool:
        """Whether a loop has been entered."""
        return self._engine.resumption.baseline is not None

    @contextmanager
    def running(self, arguments: Any = None, caller: FrameType | None = None) -> Iterator[object]:
        """Wraps `run`, which `caller` gives `arguments`. Nested uses, as by `fit`, do nothing."""
        if self.token is not None:
            yield self.token
            return
        with ExitStack() as self._exits:
            if self.logdir and not self._algo.execution.debug:
                self._exits.enter_context(locked(self.logdir))
            self._exits.enter_context(self.signals.installed())
            self._started = self._saved_at = time.monotonic()
            self._caller, self.saving, self._paused = caller, False, False
            self._given = own_attributes(self._algo)
            self._engine.resumption.start_call(arguments)
            if caller is not None:
                self._ask([], {ARGUMENTS: arguments} if any(arguments) else {})
            self.token, failed = object(), False
            try:
                yield self.token
            except BaseException as error:
                self.signals.deferring = True
                # Outside `run`, a `break` and an exception both close the loop's generator.
                failed = not isinstance(error, GeneratorExit)
                if not isinstance(error, DivergenceError):
                    self._save_what_is_whole()
                raise
            finally:
                self.signals.deferring = True  # the first signal must not cut the last save short
                self._leave(failed)
            self.signals.raise_if_requested()

    def _ask(self, loops: list[FrameType], values: dict[str, Any]) -> None:
        is_open = not (self.has_begun and self._engine.store.step)  # until then it can be mended
        if (self._folder and is_open) or hosts.several():
            reach = Reach(self._algo, self._caller is not None, loops, values, hashing=True)
            self.question = Question.of(self._engine, reach)
            if self._caller is not None and own_function(self._algo.run):
                files_read.start_listening()

    def _save_what_is_whole(self) -> None:
        epochs = self._engine.epochs
        is_due = epochs.progress.open and epochs.opened_by_loop and self._engine.store.step
        # The other hosts would not take part.
        if is_due and not (self._paused or self.signals.forced or hosts.several()):
            with contextlib.suppress(Exception):  # the first error is the one to report
                if self.save():
                    self._wait()
                    self._engine.reporter.bar.note(
                        f"Saved step {self._saved_step} in {self.logdir}."
                    )

    def _wait(self) -> None:
        if self._folder:
            with self._engine.stopwatch.doing(SAVING):
                self._folder.background.wait()

    def _leave(self, failed: bool) -> None:
        engine, self.token, self._caller = self._engine, None, None
        saving, self.saving, self._final = self.saving, False, None
        files_read.stop_listening()
        is_whole = engine.resumption.end_call(failed)
        engine.reporter.bar.close()
        engine.reporter.flush()
        try:
            if self._folder and not self.signals.forced:
                self._wait()
                self.unsaved = False
            engine.profiler.close()
        finally:
            if not is_whole:  # the next call must look again, not train over the saved run
                self._known = []
            elif self._folder and saving:
                self._known = None if self.signals.forced else self._folder.listing()

    def enter_loop(self, own_body: bool) -> bool:
        """Finds what there is to resume. False for a loop that had already ended."""
        resumption = self._engine.resumption
        loops = resumption.watch_variables(self._caller, own_body)
        if not resumption.loops:
            if self._caller is None:
                self._ask(loops, {})
            self._begin()
        return resumption.enter_loop(numbered=self._caller is not None)

    def count_from_here(self) -> None:
        """For the next save that is due, and the progress that `max_time` waits for."""
        self._first = self._engine.store.step, self._engine.epochs.progress.epoch
        self._saved_step, self._saved_epoch = self._first

    def _begin(self) -> None:
        engine, algo = self._engine, self._algo
        is_new, saved, opened = not self.has_begun, None, files_read.stop_listening()
        if self._folder is not None:
            if is_new or not engine.store.step:
                self.question.files = files_read.digests(opened, self.logdir)
                self._identity = take_identity(engine, self.question)
            if self._known not in (None, self._folder.listing()):
                saved = self._find_own_run()
        if hosts.several():
            check_hosts_match(engine, self._identity or take_identity(engine, self.question), saved)
        if is_new:
            warn_of_unseen_gpu()
            engine.reporter.bar.note(f"Devices: {engine.placement}.")
        engine.resumption.begin(saved)
        only_looks = engine.epochs.only_evaluates and (saved is not None or engine.store.step > 0)
        if self._folder and not only_looks:
            self._known = self._folder.listing()
        engine.reporter.muted = bool(self.logdir) and only_looks
        self.owns_log = not engine.reporter.muted and not algo.execution.debug
        if self._folder and self.logdir and self.owns_log:
            self.saving = algo.checkpoints.keep > 0
            require_own(self.logdir, [*algo.attachments, *["checkpoints"] * self.saving])
            if is_new or saved is not None:
                engine.reporter.restart(self.logdir, saved["step"] + 1 if saved else 0)
            if self.saving and hosts.leads():
                self._folder.require_writable()
            for name, content in algo.attachments.items():
                write_json(self.logdir / name, content)
            if self.saving and self._identity:
                record_trained_rows(algo, self.logdir, self._identity["data"], saved is not None)
        if is_new and saved is None and not engine.store.step:
            self._introduce()
            if self.logdir and engine.epochs.only_evaluates and not engine.weights_given:
                warn(f"{self.logdir} holds no saved run, so these are untrained weights.")

    def _introduce(self) -> None:
        if self._engine.reporter.enabled:
            extra = described(self._given | {"algorithm": type(self._algo)})
            shown = dict(itertools.islice(extra.items(), MOST_OWN_HYPERPARAMETERS))
            self._engine.reporter.introduce(settings_of(self._engine) | shown)

    def begin_without_loop(self) -> None:
        """For `train_epoch` outside `epoch_loop`, which logs but neither resumes nor saves."""
        reporter = self._engine.reporter
        if self.has_begun or self.owns_log or reporter.muted or self._algo.execution.debug:
            return
        if self._folder and self._folder.listing():
            reporter.muted = True
            warn(
                f"{self.logdir} holds a saved run. Outside epoch_loop(), train_epoch() does not "
                "resume it, and logs nothing there."
            )
            return
        self.owns_log = True
        if self.logdir:
            reporter.restart(self.logdir, 0)
        self._introduce()

    def _find_own_run(self) -> dict[str, Any] | None:
        """The checkpoint to resume, from a numbered folder beside `logdir` if need be."""
        assert self.logdir is not None
        try:
            return self._load()
        except DifferentRun as different:
            if policy_of(self._engine) != "new":
                raise
            summary = different.summary
        for logdir in numbered(self.logdir):
            self.logdir, self._folder = logdir, CheckpointFolder(logdir)
            with ExitStack() as attempt:
                try:
                    attempt.enter_context(locked(self.logdir))
                    saved = self._load()
                except RunDirectoryError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    continue
                self._exits.enter_context(attempt.pop_all())
            warn(f"{summary} Using {self.logdir} instead.")
            return saved
        raise AssertionError

    def _load(self) -> dict[str, Any] | None:
        assert self._folder and self._identity and self.logdir
        saved = self._folder.load()
        if saved is not None:
            admit(self._engine, self.logdir, saved, self._identity)
        return saved

    def next_save_step(self) -> int:
        every = self._algo.checkpoints.every_steps
        return next_multiple(self._saved_step, every) if self.saving and every else sys.maxsize

    def _save_is_due(self) -> bool:
        if not self.saving:
            return False
        options, engine = self._algo.checkpoints, self._engine
        seconds, epochs = options.every_seconds, options.every_epochs
        return bool(
            engine.store.step >= self.next_save_step()
            or (seconds and time.monotonic() - self._saved_at >= seconds)
            or (epochs and engine.epochs.progress.epoch >= next_multiple(self._saved_epoch, epochs))
            or (self._folder and self._folder.background.failed)
        )

    def _out_of_time(self) -> bool:
        limit = self._algo.execution.max_time
        return limit is not None and time.monotonic() - self._started >= limit

    def _agree(self) -> tuple[bool, bool, bool]:
        """Whether any host was signalled, is out of time, or finds a save due."""
        requested = self.signals.requested
        own = [
            signal.Signals[requested] if requested else 0,
            self._out_of_time(),
            self._save_is_due(),
        ]
        number, late, due = hosts.greatest(own)
        if number:
            self.signals.requested = self.signals.requested or signal.Signals(number).name
        return bool(number), bool(late), bool(due)

    def wants_pause(self) -> bool:
        return any(self._agree())

    def pause_point(self) -> None:
        """Saves if a save is due, and stops if that was asked for."""
        signalled, late, due = self._agree()
        if signalled or late:
            self._stop()
        if due:
            self.save()

    def stop_if_due(self) -> None:
        """For evaluation. `max_time` waits for some progress, or requeueing could make none."""
        moved = self._first != (self._engine.store.step, self._engine.epochs.progress.epoch)
        signalled, late, _ = self._agree()
        if signalled or (moved and late):
            self._stop()

    def _stop(self) -> None:
        bar, step = self._engine.reporter.bar, self._engine.store.step
        bar.close()
        self._paused = True
        if self.save():
            self._wait()
        reason = self.signals.requested or "max_time"
        kept = f"Saved in {self.logdir}; run again to resume" if self.saving else "Nothing is saved"
        bar.note(f"Paused by {reason} at step {step}. {kept}.")
        self.signals.raise_if_requested()
        raise RunPaused(reason)

    def save(self) -> bool:
        """False if there is nothing to save, or nowhere."""
        engine = self._engine
        if not self.saving or engine.resumption.is_replaying:
            return False
        engine.reporter.flush()
        self.unsaved = True
        contents = engine.resumption.pack() | {
            "step": engine.store.step,
            "total_steps": engine.epochs.total_steps(),
            "identity": self._identity,
            "description": engine.describe(),
        }
        self._final = contents if engine.epochs.progress.finished else None
        self._write(contents)
        return True

    def save_returned(self, result: Any) -> None:
        """If `run` returned other weights than its loop ended with, `load_run` must get those."""
        if self._final and (contents := run_state_format.with_returned(self._final, result)):
            self._write(contents)

    def _write(self, contents: dict[str, Any]) -> None:
        assert self._folder is not None
        progress = self._engine.epochs.progress
        is_best = progress.open is None and progress.early.epoch == progress.epoch
        with self._engine.stopwatch.doing(SAVING):
            self._folder.save(contents, progress.history, is_best, self._algo.checkpoints.keep)
        self._saved_at = time.monotonic()
        self._saved_step, self._saved_epoch = contents["step"], progress.epoch
