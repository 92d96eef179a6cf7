"""What happens as a call's first loop begins: finding the run to resume, and starting the log."""

import contextlib
import itertools
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from .. import hosts
from ..algorithm.interface import Algorithm, only_evaluates
from ..algorithm.reach import own_attributes
from ..devices.feed_cache import drawn_splits
from ..devices.placement import warn_of_unseen_gpu
from ..devices.step_programs import EvalProgram, Programs, StepProgram
from ..errors import listed, require, warn
from ..reporting.reporter import Reporter
from ..run_state import RunState
from ..storage import fresh_start
from ..storage.admission import Admission
from ..storage.identity import ARGUMENTS, settings_of
from ..storage.run_directory import RunDirectory
from ..storage.stored_settings import own_settings
from ..storage.trained_rows import TrainedRows
from ..tracing import files_read
from ..tracing.user_code import own_function
from .evaluation import Evaluator
from .resumption import Resumption
from .saving import Saver
from .training import Trainer
from .watched_metrics import check_columns_exist, check_directions

MOST_OWN_HYPERPARAMETERS = 100


@dataclass(eq=False, repr=False)
class Startup:
    """Takes one algorithm from a call of `run` to the first epoch of each of its loops."""

    _algo: Algorithm
    _run: RunState
    _programs: Programs
    _directory: RunDirectory | None
    _rows: TrainedRows
    _trainer: Trainer
    _evaluator: Evaluator
    _resumption: Resumption
    _saver: Saver
    _reporter: Reporter

    def __post_init__(self) -> None:
        self._admission = Admission(self._algo, self._run)
        self._caller: FrameType | None = None
        # The folder's checkpoints when this object last read or wrote one; while they stay the
        # same, nothing need be loaded. None after a save that was left running.
        self._known: list[Path] | None = []
        self._restart: str | None = None  # the label that the folder is known to have seen

    def start_call(self, arguments: Any, caller: FrameType | None) -> None:
        """`caller` is the frame that called `run`; None if a loop was entered directly."""
        self._caller, self._given = caller, own_attributes(self._algo)
        if self._directory and self._algo.checkpoints.restart not in (None, self._restart):
            self._start_afresh(self._directory.path, self._algo.checkpoints.restart)
        if self._directory and self._algo.checkpoints.keep:
            self._programs.on_use = self._admission.metrics.note
        if caller is not None:
            self._ask([], {ARGUMENTS: arguments} if any(arguments) else {})

    def _start_afresh(self, folder: Path, label: str | None) -> None:
        algo, run = self._algo, self._run
        if algo.execution.debug:
            return
        if fresh_start.is_due(folder, label):
            require(
                not (run.baseline or run.step),
                f"restart={label!r} cannot take effect, as this algorithm has trained already. "
                "Construct a new one with it.",
            )
            require(
                not only_evaluates(algo),
                f"restart={label!r} would set aside the run in {folder}, but a budget of 0 only "
                "evaluates. Leave out one of the two.",
            )
        if place := fresh_start.start_afresh(folder, label):
            self._reporter.note(f"Starting afresh. The earlier run is now in {place}.")
        self._restart = label

    def end_call(self, has_arrived: bool, saved: bool, unfinished: bool) -> None:
        """`saved` says whether the call wrote checkpoints; the last may be `unfinished`."""
        self._caller = self._programs.on_use = None
        files_read.stop_listening()
        if not has_arrived:  # the next call must look again, not train over the saved run
            self._known = []
        elif self._directory and saved:
            self._known = None if unfinished else self._directory.checkpoints.listing()

    def _ask(self, loops: list[FrameType], values: dict[str, Any]) -> None:
        if (self._directory and not self._run.is_under_way) or hosts.several():
            self._admission.ask(self._caller is not None, loops, values)
            if self._caller is not None and own_function(self._algo.run):
                files_read.start_listening()

    def enter_loop(self, own_body: bool) -> bool:
        """Finds what there is to resume. False for a loop that had already ended."""
        algo = self._algo
        # A body of the user's, or a callback, may add columns of its own.
        if not (own_body or algo.callbacks or algo.execution.debug):
            check_columns_exist(algo, self._metric_names)
        check_directions(algo)
        loops = self._resumption.watch_variables(self._caller, own_body)
        if not self._resumption.loops:
            if self._caller is None:
                self._ask(loops, {})
            self._begin()
        return self._resumption.enter_loop(numbered=self._caller is not None)

    def _metric_names(self, split: str) -> tuple[list[str], list[str]]:
        if split == "train":
            return self._trainer.program()[0].layout.names, []
        program = self._evaluator.program(split)[0]
        return program.layout.names, list(program.collected)

    def _traced_programs(self) -> list[StepProgram | EvalProgram]:
        if (step := self._trainer.standard_program()) is None:
            return []
        held_out = [
            name for name in self._algo.as_dataset() if name not in drawn_splits(self._algo)
        ]
        # A split that the loss cannot take is reported when it is evaluated, if ever.
        with contextlib.suppress(Exception):
            for split in held_out[:1]:
                return [step, self._evaluator.program(split, self._run.feed().batch_size)[0]]
        return [step]

    def _find_saved_run(self) -> dict[str, Any] | None:
        """The checkpoint to resume, unless there is none or the state is already that far."""
        admission, directory, opened = self._admission, self._directory, files_read.stop_listening()
        if directory is None:
            return None
        if not self._run.is_under_way:
            admission.question.files = files_read.digests(opened, directory.path)
            admission.identify(self._traced_programs)
        if self._known in (None, directory.checkpoints.listing()):
            return None
        if self._algo.execution.debug and fresh_start.is_due(
            directory.path, self._algo.checkpoints.restart
        ):
            return None

        def load() -> dict[str, Any] | None:
            if (saved := directory.checkpoints.load()) is not None:
                admission.admit(directory.path, saved)
            return saved

        return directory.claim(load, self._algo.checkpoints)

    def _begin(self) -> None:
        algo, run, directory, reporter = self._algo, self._run, self._directory, self._reporter
        is_new, saved = run.baseline is None, self._find_saved_run()
        if hosts.several():
            if directory is None:
                self._admission.identify(self._traced_programs)
            self._admission.check_hosts_match(saved, reporter.enabled)
        if is_new:
            warn_of_unseen_gpu()
            reporter.note(f"Devices: {run.train.placement}.")
        if saved and self._admission.added:
            reporter.note(
                f"New metrics, which earlier epochs lack: {listed(self._admission.added)}."
            )
        self._resumption.begin(saved)
        only_looks = only_evaluates(algo) and (saved is not None or run.step > 0)
        if directory and not only_looks:
            self._known = directory.checkpoints.listing()
        reporter.muted = bool(directory) and only_looks
        reporter.owns_log = not reporter.muted and not algo.execution.debug
        if directory and reporter.owns_log:
            self._start_writing(directory, saved, is_new)
        goes_on = saved is not None and algo.checkpoints.on_change == "continue"
        notes = {"own": None, "metrics": None}  # entries that vary within one run
        is_changed = bool(
            saved and goes_on and saved["identity"] | notes != self._admission.identity | notes
        )
        reporter.track(self._hyperparameters, saved["step"] if saved else None, is_changed)
        if is_new and saved is None and not run.step:
            self._introduce()
            if directory and only_evaluates(algo) and not run.train.weights_given:
                warn(f"{directory.path} holds no saved run, so these are untrained weights.")

    def _start_writing(
        self, directory: RunDirectory, saved: dict[str, Any] | None, is_new: bool
    ) -> None:
        algo, identity = self._algo, self._admission.identity
        if saves := algo.checkpoints.keep > 0:
            self._saver.enable(identity)
        directory.reserve([*algo.attachments, *["checkpoints"] * saves])
        if is_new or saved is not None:
            self._reporter.restart(directory.path, saved["step"] + 1 if saved else 0)
        if saves and hosts.leads():
            directory.checkpoints.require_writable()
        directory.attach(algo.attachments)
        if saves:
            self._rows.record(directory.path, identity["data"], saved is not None)

    def _hyperparameters(self) -> dict[str, Any]:
        extra = own_settings(self._given | {"algorithm": type(self._algo)})
        shown = dict(itertools.islice(extra.items(), MOST_OWN_HYPERPARAMETERS))
        return settings_of(self._algo) | shown

    def _introduce(self) -> None:
        if self._reporter.enabled and not self._algo.execution.debug:
            program = self._trainer.standard_program()
            self._reporter.introduce(self._hyperparameters(), program.flops if program else None)

    def begin_without_loop(self) -> None:
        """For `train_epoch` outside `epoch_loop`, which logs but neither resumes nor saves."""
        directory, reporter = self._directory, self._reporter
        if self._run.baseline or reporter.owns_log or reporter.muted or self._algo.execution.debug:
            return
        if directory and directory.checkpoints.listing():
            reporter.muted = True
            warn(
                f"{directory.path} holds a saved run. Outside epoch_loop(), train_epoch() does not "
                "resume it, and logs nothing there."
            )
            return
        reporter.owns_log = True
        if directory:
            reporter.restart(directory.path, 0)
        reporter.track(self._hyperparameters)
        self._introduce()
