"""One call of `run()`: the lock, signals, resuming at its start, and saving along the way."""

import contextlib
import inspect
import itertools
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine import hosts, position
from trainalgo.algos.engine.admission import admit, check_hosts_match, numbered, policy_of
from trainalgo.algos.engine.attributes import LOCAL, OUTER, Values, changes
from trainalgo.algos.engine.checkpoints import CheckpointFolder
from trainalgo.algos.engine.errors import (
    DifferentRun,
    DivergenceError,
    RunDirectoryError,
    RunPaused,
    warn,
)
from trainalgo.algos.engine.files import locked, require_own, write_json
from trainalgo.algos.engine.frames import local_variables, own_callers
from trainalgo.algos.engine.identity import (
    ARGUMENTS,
    Question,
    described,
    settings_of,
    take_identity,
)
from trainalgo.algos.engine.pins import Pins
from trainalgo.algos.engine.placement import warn_of_unseen_gpu
from trainalgo.algos.engine.progress import Progress
from trainalgo.algos.engine.reach import Reach, has_own_hooks, own_attributes
from trainalgo.algos.engine.signals import Signals
from trainalgo.algos.engine.snapshots import snapshot
from trainalgo.algos.engine.stopwatch import SAVING
from trainalgo.algos.engine.trainer import next_multiple
from trainalgo.algos.engine.user_code import UserCode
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
        steerable: whether code of the user's that could change the run is part of the loop.
        question: what was asked of the run that is being identified.
    """

    question: Question

    def __init__(self, engine: "Engine", logdir: Path | None) -> None:
        self._engine, self._algo = engine, engine.algo
        self.logdir = logdir
        self.signals = Signals()
        self.token: object | None = None
        self.owns_log = self.unsaved = self.steerable = False
        self._folder = CheckpointFolder(logdir) if logdir else None
        self._identity: dict[str, Any] | None = None
        self._baseline: position.Baseline | None = None
        self._starts: dict[int, Values] = {}
        self._pins = Pins(engine)
        # The checkpoints that this object's state is abreast of; None if a save was left running.
        self._known: list[Path] | None = []
        self._at_end: Values = {}
        self._by_hand: dict[str, None] = {}  # what the user assigned between calls
        self._steered: list[str] = []  # changes that on_change="continue" let through
        self._final: dict[str, Any] | None = None  # the checkpoint at the end of this call's loop
        self._arriving: Any = None  # the checkpoint or the bookmark that the loop goes on from
        self._saving = self.is_revisiting = False
        self._last_arguments: Any = None
        self._caller: FrameType | None = None

    @property
    def has_begun(self) -> bool:
        """Whether a loop has been entered."""
        return self._baseline is not None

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
            self._caller, self._loops, self._saving, self._paused = caller, 0, False, False
            self._given = own_attributes(self._algo)
            self._arriving = self._bookmark(arguments) if self.has_begun else None
            self._last_arguments = snapshot(arguments)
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

    def _bookmark(self, arguments: Any) -> position.Bookmark:
        assert self._baseline is not None
        assigned = changes(self._engine.host.capture(), self._at_end)
        self.note_assigned(assigned)
        bookmark = position.Bookmark.of(self._engine)
        if assigned or snapshot(arguments) != self._last_arguments:
            # `run` works its other locals out anew, from what is different now.
            carried = changes(bookmark.values, self._baseline.first)
            kept = {n: v for n, v in bookmark.values.items() if not n.startswith(LOCAL)}
            bookmark.values = kept | carried
        return bookmark

    def note_assigned(self, names: Iterable[str]) -> None:
        """The constructor alone no longer describes a run that was changed between calls."""
        if self.token is None and self.has_begun and (step := self._engine.store.step):
            self._by_hand |= {f"{position.shown([name])} at step {step}": None for name in names}

    def _ask(self, loops: list[FrameType], values: dict[str, Any]) -> None:
        is_open = not (self.has_begun and self._engine.store.step)  # until then it can be mended
        if (self._folder and is_open) or hosts.several():
            reach = Reach(self._algo, self._caller is not None, loops, values, hashing=True)
            self.question = Question.of(self._engine, reach)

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
        untouched = isinstance(self._arriving, dict) and not self.is_revisiting
        half_restored = self.is_revisiting or engine.epochs.replay.active
        saving, self._saving, self.is_revisiting = self._saving, False, False
        self._arriving = self._final = None
        engine.epochs.leave(failed)
        self._at_end = engine.host.capture()
        engine.reporter.bar.close()
        engine.reporter.flush()
        try:
            if self._folder and not self.signals.forced:
                self._wait()
                self.unsaved = False
            engine.profiler.close()
        finally:
            if untouched or half_restored:  # the next call must look again, not train over the run
                self._known = []
                self._baseline = None if untouched and not engine.store.step else self._baseline
            elif self._folder and saving:
                self._known = None if self.signals.forced else self._folder.listing()

    def watch_variables(self, own_body: bool = False) -> list[FrameType]:
        """Finds the state that the loop's code can change. Returns its frames outside `run`."""
        algo, host, in_run = self._algo, self._engine.host, bool(self.token and self._caller)
        frames = own_callers(algo, self._caller) if in_run or own_body else []
        loops: list[FrameType] = []
        if not in_run:  # as far as the function that has the loop, through any generators
            for frame in frames:
                loops.append(frame)
                if not frame.f_code.co_flags & inspect.CO_GENERATOR:
                    break
        local = local_variables(frames) if in_run else []
        held = {variable.name: variable.get() for variable in local}
        reach = Reach(algo, in_run, loops, held, hashing=False)
        host.watch(reach.outer_variables(), local)
        host.classes = reach.code.classes
        self.steerable = bool((own_body and frames) or reach.steering or has_own_hooks(algo))
        return loops

    def enter_loop(self, own_body: bool) -> bool:
        """Finds what there is to resume. False for a loop that had already ended."""
        engine = self._engine
        loops = self.watch_variables(own_body)
        if self._loops == 0:
            if self._caller is None:
                self._ask(loops, {})
            self._begin()
        saved = self._arriving if isinstance(self._arriving, dict) else None
        self._current = saved["progress"]["loop"] if saved else engine.epochs.progress.loop
        self._index = self._current if self._caller is None else self._loops
        self._loops += 1
        assert self._baseline is not None
        if self._index not in self._starts:  # a later call on this object finds a used state
            self._starts[self._index] = engine.host.capture()
        self._baseline.start = self._starts[self._index]
        self._pinned = self._pins.positions(saved, self._index) if saved else []
        if engine.epochs.only_evaluates:
            self._pinned = []
        return self._index >= self._current or bool(self._pinned)

    def revisit(self) -> bool:
        """Restores this loop's next pinned epoch, if it has one, for the body to be entered."""
        if not self._pinned:
            return False
        self.is_revisiting = self._engine.reporter.muted = True
        position.unpack(self._engine, self._pinned.pop(0), pinned=True)
        return True

    def arrive(self) -> bool:
        """Restores the run. False if it had gone on to a later loop."""
        engine, saved = self._engine, self._arriving
        if self._index < self._current:
            return False
        with self.signals.deferred():
            step = saved["step"] if isinstance(saved, dict) else None
            if step is not None:
                self.is_revisiting = True
                position.unpack(engine, saved)
                engine.reporter.muted, self.is_revisiting = self._only_looks, False
                engine.reporter.bar.note(f"Resuming {self.logdir} from step {step}.")
            elif saved is not None:
                saved.restore(engine)
        progress = engine.epochs.progress
        if self._index > progress.loop:
            progress.loop, progress.stopped_under, progress.early.waited = self._index, None, 0
        self._arriving = None
        self._saved_step, self._saved_epoch = engine.store.step, progress.epoch
        self._first = (engine.store.step, progress.epoch)
        return True

    def _begin(self) -> None:
        engine, algo = self._engine, self._algo
        is_new, saved = not self.has_begun, None
        if self._folder is not None:
            if is_new or not engine.store.step:
                self._identity = take_identity(engine, self.question)
            if self._known not in (None, self._folder.listing()):
                saved = self._find_own_run()
        if hosts.several():
            check_hosts_match(engine, self._identity or take_identity(engine, self.question), saved)
        if is_new:
            warn_of_unseen_gpu()
            engine.reporter.bar.note(f"Devices: {engine.placement}.")
            first = engine.host.capture()
            self._baseline, self._starts = position.Baseline(first, first, set()), {}
        if saved is not None and self._baseline:
            self._arriving, self._steered, self._by_hand = saved, saved["steered"], {}
            self._baseline.altered |= saved["attributes"]["values"].keys()
            self._pins.kept = saved.get("pins", [])
        only_looks = engine.epochs.only_evaluates and (saved is not None or engine.store.step > 0)
        if self._folder and not only_looks:
            self._known = self._folder.listing()
        engine.reporter.muted = self._only_looks = bool(self.logdir) and only_looks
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
        self._paused = True
        if self.save():
            self._wait()
        reason = self.signals.requested or "max_time"
        kept = (
            f"Saved in {self.logdir}; run again to resume" if self._saving else "Nothing is saved"
        )
        bar.note(f"Paused by {reason} at step {step}. {kept}.")
        self.signals.raise_if_requested()
        raise RunPaused(reason)

    def check_state(self, progress: Progress) -> None:
        """As an epoch ends, rather than at a save that may be a long while off."""
        if self._saving and self._baseline and not self.is_revisiting:
            if not progress.epoch:
                position.check_memory(self._algo.memory)
            if self.steerable and self._engine.epochs.looping:
                self._pins.note_epoch(self._baseline, progress)

    def save(self) -> bool:
        engine, baseline, progress = self._engine, self._baseline, self._engine.epochs.progress
        if not (self._saving and baseline) or self.is_revisiting or engine.epochs.replay.active:
            return False
        engine.reporter.flush()
        self.unsaved = True
        contents = position.pack(engine, baseline, progress)
        live, code = engine.host.live(), UserCode()
        moved = [name for name in baseline.altered if name.startswith(OUTER) and name in live]
        contents |= {
            "step": engine.store.step,
            "total_steps": engine.epochs.total_steps(),
            "pins": self._pins.kept,
            "identity": self._identity,
            "left": {name.removeprefix(OUTER): code.mark(live[name]) for name in moved},
            "by_hand": list(self._by_hand),
            "steered": self._steered,
            "description": engine.describe(),
        }
        self._final = contents if progress.finished else None
        self._write(contents)
        return True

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
