"""One call of `run()`: it holds the run directory and the signals, and saves if it fails."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from ..algorithm.interface import Algorithm
from ..errors import DivergenceError, require, warn
from ..reporting.profiler import Profiler
from ..reporting.reporter import Reporter
from ..reporting.timings import Stopwatch
from ..run_state import RunState
from ..step.trees import shapes
from ..storage.run_directory import RunDirectory
from .epochs import Epochs, Metrics
from .manual_updates import ManualUpdates
from .saving import Saver
from .signals import Signals
from .startup import Startup

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class RunCall:
    """The ways into the loop: `run`, and `epoch_loop` or a training call made without it.

    Attributes:
        active: whether a call is in progress.
    """

    _algo: Algorithm
    _run: RunState
    _directory: RunDirectory | None
    _startup: Startup
    _epochs: Epochs
    _manual: ManualUpdates
    _saver: Saver
    _reporter: Reporter
    _profiler: Profiler
    _stopwatch: Stopwatch
    _signals: Signals
    active: bool = False

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a subclass's `run`, and returns its result."""
        if self.active:  # through super()
            return function(*args, **kwargs)
        algo, run, manual = self._algo, self._run, self._manual
        self._profiler.check()
        tracking = self._reporter.trackers.open()
        with self._stopwatch.running(), tracking, self._running((args, kwargs), sys._getframe()):
            first = run.train.peek("params")
            result = function(*args, **kwargs)
            last = run.train.peek("params")
            self._epochs.returned()
            manual.report()
            is_pair = type(result) is tuple and len(result) == 2
            # `return self.params, self.state` inside the loop comes before the best are chosen.
            if run.result and is_pair and result[0] is last:
                result = run.result["params"], run.result["state"]
            self._saver.save_returned(result)
            if manual.calls and last is first and is_pair:
                self._adopt(*result)
        if run.step or manual.calls:
            self._reporter.note(str(self._stopwatch))
        self._profiler.warn_if_missed()
        expects_epochs = (algo.early_stopping and not run.stops_by_default) or algo.callbacks
        if expects_epochs and not run.progress.history:
            warn(
                "early_stopping and callbacks had no effect: they act at the end of an epoch, and "
                "run() used none of fit(), epoch_loop() and train_epoch()."
            )
        return result

    def _adopt(self, params: Any, state: Any) -> None:
        """A loop by hand may keep its weights in local variables, and only return them."""
        if shapes(params) == shapes(self._run.train.peek("params")):
            self._algo.params = params
            if isinstance(state, Mapping):
                self._algo.state = state

    def epoch_loop(self, own_body: bool) -> Iterator[int]:
        """`own_body` says that the user's code runs between the engine's calls."""
        self._epochs.settle()
        require(
            not self._epochs.looping, "An epoch loop is already running; they cannot be nested."
        )
        with self._reporter.trackers.open(), self._running():
            # An exception raised while JAX traces can be swallowed by its garbage collection hook.
            with self._signals.deferred():
                if not self._startup.enter_loop(own_body):
                    return
            yield from self._epochs.loop(own_body)

    def train(self, call: Callable[[T], Metrics], argument: T) -> Metrics:
        """Makes one of the training calls of `Epochs`, in a loop or outside one."""
        self._epochs.settle()
        if self._epochs.looping:
            return call(argument)
        with self._running(), self._signals.deferred():
            self._startup.begin_without_loop()
            return call(argument)

    @contextmanager
    def _running(self, arguments: Any = None, caller: FrameType | None = None) -> Iterator[None]:
        """`caller` gave `run` these `arguments`. Within another call, it does nothing."""
        if self.active:
            yield
            return
        run, signals, locks = self._run, self._signals, not self._algo.execution.debug
        with self._directory.held(locks) if self._directory else nullcontext(), signals.installed():
            self._saver.start_call()
            self._epochs.start_call(arguments)
            self._startup.start_call(arguments, caller)
            self.active, failed = True, False
            try:
                yield
            except BaseException as error:
                signals.deferring = True
                # Outside `run`, a `break` and an exception both close the loop's generator.
                failed = not isinstance(error, GeneratorExit)
                is_in_epoch = run.progress.open and self._epochs.opened_by_loop and run.step
                if is_in_epoch and not isinstance(error, DivergenceError):
                    self._saver.save_after_error()
                raise
            finally:
                signals.deferring = True  # the first signal must not cut the last save short
                self._leave(failed)
            signals.raise_if_requested()

    def _leave(self, failed: bool) -> None:
        saved, self.active = self._saver.enabled, False
        self._saver.disable()
        has_arrived = self._epochs.end_call(failed)
        self._reporter.bar.close()
        self._reporter.flush(trackers=False)  # a lone `train_step` must not wait for a server
        try:
            if not self._signals.forced:
                self._saver.wait()
            self._profiler.close()
        finally:
            self._startup.end_call(has_arrived, saved, unfinished=self._signals.forced)
