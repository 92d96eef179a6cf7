"""The parts of the engine for one algorithm object. Each gets what it needs; none gets `Engine`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .algorithm.interface import PER_RUN, Algorithm
from .controls import EarlyStoppingState, RunControls
from .devices.feed_cache import FeedCache
from .devices.state_holder import StateHolder
from .devices.step_programs import Programs
from .loop.epochs import Epochs
from .loop.evaluation import Evaluator
from .loop.manual_updates import ManualUpdates
from .loop.resumption import Resumption
from .loop.run_call import RunCall
from .loop.saving import Saver
from .loop.signals import Signals
from .loop.startup import Startup
from .loop.training import Trainer
from .reporting.profiler import Profiler
from .reporting.reporter import Reporter
from .reporting.timings import Stopwatch
from .run_state import RunState
from .storage.run_directory import RunDirectory
from .storage.run_state_format import unpack_result
from .storage.saved_weights import SavedRun
from .storage.tracked_runs import TrackedRuns
from .storage.trained_rows import TrainedRows
from .tracing.python_state import PythonState
from .tracing.sharing import current_pool
from .tracing.snapshots import Opaque


class Engine(Opaque):
    """Builds the parts in order. A part can hold only earlier ones, so there is no cycle."""

    def __init__(self, algo: Algorithm, logdir: Path | None, seed: int) -> None:
        self.seed, self._algo, pool = seed, algo, current_pool()

        # What a run is, and what it compiles.
        run = RunState(StateHolder(algo), PythonState(algo, PER_RUN), FeedCache(algo, pool))
        programs = Programs(algo)
        self.run, self.programs = run, programs

        # Where it is kept, and what it shows.
        directory = None if logdir is None else RunDirectory(logdir)
        self.directory, self.rows = directory, TrainedRows(algo, pool)
        self._saved_run = SavedRun(algo, run)
        reporter = Reporter(algo, run, TrackedRuns(directory))
        stopwatch, signals = Stopwatch(), Signals()
        profiler = Profiler(algo, run.train, reporter.note)
        self.reporter, self.stopwatch, self.signals = reporter, stopwatch, signals

        # The loop, from the inside out.
        saver = Saver(algo, run, directory, reporter, stopwatch, signals)
        trainer = Trainer(algo, run, programs, saver, reporter, profiler, stopwatch, signals)
        evaluator = Evaluator(algo, run, programs)
        manual = ManualUpdates(algo, run, programs, signals)
        resumption = Resumption(algo, run, reporter)
        loop = (trainer, evaluator, resumption, saver, reporter)
        epochs = Epochs(algo, run, *loop, stopwatch, signals)
        startup = Startup(algo, run, programs, directory, self.rows, *loop)
        shown = (reporter, profiler, stopwatch)
        self.call = RunCall(algo, run, directory, startup, epochs, manual, saver, *shown, signals)
        self.trainer, self.manual = trainer, manual
        self.resumption, self.epochs = resumption, epochs

        # Public handles.
        self.early_stopping = EarlyStoppingState(algo, run, epochs)
        self.controls = RunControls(algo, run, trainer, evaluator, reporter, signals)

    @contextmanager
    def saved_weights(self) -> Iterator[None]:
        """Within the block, an algorithm that has not run yet is as the run in its folder ended."""
        run = self.run
        is_fresh = not (self.call.active or run.baseline or run.step or self.manual.calls)
        if not (is_fresh and (saved := self._saved_run.find())):
            yield
            return
        self.resumption.watch_variables(None, own_body=False)
        with run.borrowed():
            unpack_result(self._algo, run, saved)
            yield
