"""One call of `run()`: the lock, signals, resuming at its start, and saving along the way."""

import itertools
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine import attributes, hosts, position
from trainalgo.algos.engine.admission import admit, check_hosts_match
from trainalgo.algos.engine.bars import in_notebook
from trainalgo.algos.engine.checkpoints import CheckpointFolder
from trainalgo.algos.engine.errors import DifferentRun, RunDirectoryError, RunPaused, warn
from trainalgo.algos.engine.files import locked, require_own, write_json
from trainalgo.algos.engine.fingerprints import describe
from trainalgo.algos.engine.identity import own_attributes, settings_of, take_identity
from trainalgo.algos.engine.placement import warn_of_unseen_gpu
from trainalgo.algos.engine.signals import Signals
from trainalgo.algos.engine.stopwatch import SAVING
from trainalgo.algos.engine.trainer import next_multiple
from trainalgo.algos.trained_rows import record_trained_rows

if TYPE_CHECKING:
    from trainalgo.algos.engine.core import Engine

MOST_OWN_HYPERPARAMETERS = 100


class Session:
    """An algorithm's hold on its run directory.

    Attributes:
        token: identifies the call in progress; None between calls.
        unsaved: whether the latest save is not known to have succeeded.
        owns_log: whether the directory's curves are this object's to add to.
    """

    def __init__(self, engine: "Engine", logdir: Path | None) -> None:
        self._engine, self._algo = engine, engine.algo
        self.logdir = logdir
        self.signals = Signals()
        self.token: object | None = None
        self.owns_log = self.unsaved = False
        self._folder = CheckpointFolder(logdir) if logdir else None
        self._identity: dict[str, Any] | None = None
        self._entry: attributes.Values | None = None
        # The checkpoints that this object's state is abreast of; None if a save was left running.
        self._known: list[Path] | None = []
        self._at_end: attributes.Values = {}
        self._steered: list[str] = []  # what the user assigned between calls
        self._final: dict[str, Any] | None = None  # the checkpoint at the end of this call's loop
        self._saving = False

    @contextmanager
    def running(self, arguments: Any = None) -> Iterator[object]:
        """Wraps `run`, called with `arguments`. Nested uses, as by `fit` within it, do nothing."""
        if self.token is not None:
            yield self.token
            return
        engine = self._engine
        with ExitStack() as self._exits:
            if self.logdir and not self._algo.execution.debug:
                self._exits.enter_context(locked(self.logdir))
            self._exits.enter_context(self.signals.installed())
            self._started = self._saved_at = time.monotonic()
            self._arguments, self._loops, self._saving = arguments, 0, False
            self._at_start = attributes.capture(self._algo)
            self._arriving: Any = None if self._entry is None else position.Bookmark.of(engine)
            if self._entry is not None and engine.store.step:
                assigned = attributes.changes(self._at_start, self._at_end)
                self._steered += [f"{n.strip('_')} at step {engine.store.step}" for n in assigned]
            self.token = object()
            try:
                yield self.token
            finally:
                self.signals.deferring = True  # the first signal must not cut the last save short
                self._leave()
            self.signals.raise_if_requested()

    def _leave(self) -> None:
        engine, self.token = self._engine, None
        never_restored = isinstance(self._arriving, dict)
        self._arriving, saving, self._saving = None, self._saving, False
        self._final = None
        engine.epochs.leave()
        self._at_end = attributes.capture(self._algo)
        engine.reporter.bar.close()
        engine.reporter.flush()
        try:
            if self._folder and not self.signals.forced:
                with engine.stopwatch.doing(SAVING):
                    self._folder.background.wait()
                self.unsaved = False
            engine.profiler.close()
        finally:
            if never_restored:  # the next call must look again, not train over the saved run
                self._known, self._entry = [], None
            elif self._folder and saving:
                self._known = None if self.signals.forced else self._folder.listing()

    def enter_loop(self) -> bool:
        """Resumes if there is something to resume. False for a loop that had already ended."""
        engine = self._engine
        if self._loops == 0:
            self._begin()
        saved = self._arriving if isinstance(self._arriving, dict) else None
        current = saved["progress"]["loop"] if saved else engine.epochs.progress.loop
        index = current if self._arguments is None else self._loops
        self._loops += 1
        if index < current:
            return False
        if saved:
            position.unpack(engine, saved)
            engine.reporter.bar.note(f"Resuming {self.logdir} from step {engine.store.step}.")
        elif self._arriving is not None:
            self._arriving.restore(engine)
        progress = engine.epochs.progress
        if index > progress.loop:
            progress.loop, progress.stopped_under, progress.early.waited = index, None, 0
        self._arriving = None
        self._saved_step, self._saved_epoch = engine.store.step, progress.epoch
        self._first = (engine.store.step, progress.epoch)
        return True

    def _begin(self) -> None:
        engine, algo = self._engine, self._algo
        is_new, saved = self._entry is None, None
        if self._folder is not None:
            if is_new or not engine.store.step:  # until it has trained, the run can be mended
                self._identity = take_identity(engine, self._at_start, self._arguments)
            if self._known not in (None, self._folder.listing()):
                saved = self._find_own_run()
        if hosts.several():
            identity = self._identity or take_identity(engine, self._at_start, self._arguments)
            check_hosts_match(engine, identity, saved)
        if is_new:
            warn_of_unseen_gpu()
            engine.reporter.bar.note(f"Devices: {engine.placement}.")
            self._entry = attributes.capture(algo)
        if saved is not None:
            self._arriving, self._steered = saved, saved["steered"]
        only_looks = engine.epochs.only_evaluates and (saved is not None or engine.store.step > 0)
        if self._folder and not only_looks:
            self._known = self._folder.listing()
        engine.reporter.muted = bool(self.logdir) and only_looks
        self.owns_log = not engine.reporter.muted and not algo.execution.debug
        if self._folder and self.logdir and self.owns_log:
            self._saving = algo.checkpoints.keep > 0
            require_own(self.logdir, [*algo.attachments, *["checkpoints"] * self._saving])
            if is_new or saved is not None:
                engine.reporter.restart(self.logdir, saved["step"] + 1 if saved else 0)
            if self._saving and hosts.leads():
                self._folder.require_writable()
            for name, content in algo.attachments.items():
                write_json(self.logdir / name, content)
            if self._saving:
                record_trained_rows(algo, self.logdir, resumed=saved is not None)
        if is_new and saved is None and not engine.store.step:
            self._introduce()
            if self.logdir and engine.epochs.only_evaluates and not engine.weights_given:
                warn(f"{self.logdir} holds no saved run, so these are untrained weights.")

    def _introduce(self) -> None:
        added = own_attributes(self._algo, self._at_start) | {"algorithm": type(self._algo)}
        extra = {k: v for name, x in added.items() for k, v in describe(name, x).items()}
        shown = dict(itertools.islice(extra.items(), MOST_OWN_HYPERPARAMETERS))
        self._engine.reporter.introduce(settings_of(self._engine) | shown)

    def begin_without_loop(self) -> None:
        """For `train_epoch` outside `epoch_loop`, which logs but neither resumes nor saves."""
        reporter = self._engine.reporter
        if self._entry is not None or self.owns_log or reporter.muted or self._algo.execution.debug:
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
        policy: str = self._algo.checkpoints.on_change
        if policy == "auto":
            policy = "new" if in_notebook() else "error"
        if policy == "new" and hosts.several():  # each would look for a free folder by itself
            policy = "error"
        first = self.logdir
        try:
            return self._load(policy)
        except DifferentRun as different:
            if policy != "new":
                raise
            summary = different.summary
        for number in itertools.count(2):
            self.logdir = first.with_name(f"{first.name}-{number}")
            self._folder = CheckpointFolder(self.logdir)
            with ExitStack() as attempt:
                try:
                    attempt.enter_context(locked(self.logdir))
                    saved = self._load(policy)
                except RunDirectoryError as error:
                    if isinstance(error.__cause__, OSError):
                        raise
                    continue
                self._exits.enter_context(attempt.pop_all())
            warn(f"{summary} Using {self.logdir} instead.")
            return saved
        raise AssertionError

    def _load(self, policy: str) -> dict[str, Any] | None:
        assert self._folder and self._identity
        saved = self._folder.load()
        if saved is not None:
            admit(self._engine, saved, self._identity, policy)
        return saved

    def next_save_step(self) -> int:
        every = self._algo.checkpoints.every_steps
        return next_multiple(self._saved_step, every) if self._saving and every else sys.maxsize

    def _save_is_due(self) -> bool:
        if not self._saving:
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
        self.save()
        if self._folder and self._saving:
            with self._engine.stopwatch.doing(SAVING):
                self._folder.background.wait()
        reason = self.signals.requested or "max_time"
        kept = (
            f"Saved in {self.logdir}; run again to resume" if self._saving else "Nothing is saved"
        )
        bar.note(f"Paused by {reason} at step {step}. {kept}.")
        self.signals.raise_if_requested()
        raise RunPaused(reason)

    def check_memory(self) -> None:
        """After the first epoch, rather than at a save that may be a long while off."""
        if self._saving and self._engine.epochs.progress.epoch == 1:
            position.check_memory(self._algo.memory)

    def save(self) -> None:
        if not (self._saving and self._folder and self._entry is not None):
            return
        engine, progress = self._engine, self._engine.epochs.progress
        engine.reporter.flush()
        self.unsaved = True
        contents = position.pack(engine, self._entry) | {
            "step": engine.store.step,
            "total_steps": engine.epochs.total_steps(),
            "identity": self._identity,
            "steered": self._steered,
            "description": engine.describe(),
        }
        self._final = contents if progress.finished else None
        self._write(contents)

    def save_returned(self, result: Any) -> None:
        """If `run` returned other weights than its loop ended with, `load_run` must get those."""
        if self._final and (contents := position.with_returned(self._final, result)):
            self._write(contents)

    def _write(self, contents: dict[str, Any]) -> None:
        assert self._folder is not None
        progress = self._engine.epochs.progress
        is_best = progress.open is None and progress.early.epoch == progress.epoch
        with self._engine.stopwatch.doing(SAVING):
            self._folder.save(contents, progress.history, is_best, self._algo.checkpoints.keep)
        self._saved_at = time.monotonic()
        self._saved_step, self._saved_epoch = contents["step"], progress.epoch
