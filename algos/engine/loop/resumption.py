"""Bringing an epoch loop to where its run left off, from a checkpoint or an earlier call."""

import inspect
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..algorithm.interface import Algorithm, only_evaluates
from ..algorithm.reach import Reach, has_own_hooks
from ..errors import require
from ..reporting.reporter import Reporter
from ..run_state import Baseline, RunState
from ..step.state import TrainState
from ..storage import run_state_format
from ..storage.identity import ARGUMENTS
from ..tracing.bytecode import counting_wrapper
from ..tracing.frames import local_variables, own_callers
from ..tracing.python_state import LOCAL, Values, changes
from ..tracing.snapshots import snapshot
from ..tracing.user_code import UserCode
from .pins import pinned_positions


class Bookmark(NamedTuple):
    """Where a run was when `run()` was called again, before that set its variables anew."""

    values: Values
    train: TrainState


class Resumption:
    """The loops of one algorithm's run, over all calls of `run`.

    Attributes:
        loops: how many the present call has entered.
    """

    def __init__(self, algo: Algorithm, run: RunState, reporter: Reporter) -> None:
        self._algo, self._run, self._reporter = algo, run, reporter
        self.loops = 0
        self._starts: dict[int, Values] = {}  # the values at the start of each loop
        self._goal: dict[str, Any] | Bookmark | None = None  # where `arrive` takes the run
        self._at_end: Values = {}  # the values when the latest call ended
        self._arguments: Any = None
        self._callbacks: set[CodeType] | None = None

    def start_call(self, arguments: Any, resumable: Callable[[], Values]) -> None:
        """`resumable` gives the values from which a run that has begun is to go on."""
        run, arguments, before = self._run, snapshot(arguments), self._arguments
        self._arguments, self._goal, self.loops = arguments, None, 0
        if run.baseline is None:
            return
        changed = [*changes(run.python.capture(), self._at_end)]
        if arguments != before and snapshot(None) not in (arguments, before):
            changed.append(ARGUMENTS)
        self.note_changed(changed)
        values = resumable()
        if changed:  # `run` works its other locals out anew, from what is different now
            carried = changes(values, run.baseline.first)
            values = {n: v for n, v in values.items() if not n.startswith(LOCAL)} | carried
        self._goal = Bookmark(values, run.train.share())

    def abandon_goal(self) -> bool:
        """As a call ends. Returns whether the state had reached the checkpoint's, if any."""
        run = self._run
        is_short = isinstance(self._goal, dict) or run.body.arrival is not None
        if is_short and not (run.revisiting or run.step):
            run.baseline = None
        self._goal, run.revisiting = None, False
        return not is_short

    def end_call(self) -> None:
        self._at_end = self._run.python.capture() if self._run.baseline else {}

    def note_changed(self, names: Iterable[str]) -> None:
        """Records changes between calls: the constructor then no longer describes the run."""
        run = self._run
        if run.is_under_way:
            shown = (run_state_format.shown([name]) for name in names)
            run.by_hand |= {f"{name} at step {run.step}": None for name in shown}

    def watch_variables(self, caller: FrameType | None, own_body: bool) -> list[FrameType]:
        """Finds the state that the loop's code can change. `caller` is the frame that called `run`.

        Without one, returns the frames that hold the loop.
        """
        algo, python = self._algo, self._run.python
        frames = own_callers(algo, caller) if caller or own_body else []
        if own_body and algo.logdir and algo.checkpoints.keep:
            for frame in frames[:1]:
                require(
                    not (wrapper := counting_wrapper(frame.f_code, frame.f_lasti)),
                    f"A checkpoint cannot hold how far {wrapper}() has come, so a resumed run "
                    "would start it again. epoch_loop() yields the epoch's number, from 0: count "
                    "or index with that.",
                )
        plain = [not frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames]
        loops = [] if caller else frames[: [*plain, True].index(True) + 1]
        local = local_variables(frames) if caller else []
        held = {variable.name: variable.get() for variable in local}
        reach = Reach(algo, caller is not None, loops, held, hashing=False)
        python.watch(reach.outer_variables(), local)
        python.classes = reach.code.classes
        python.steerable = bool((own_body and frames) or reach.steering or has_own_hooks(algo))
        if not self.loops:
            functions = UserCode(hashing=False).follow(*reach.steering).functions
            callbacks, before = {function.__code__ for function in functions}, self._callbacks
            self._callbacks = callbacks
            self.note_changed(["callbacks"] * (before not in (None, callbacks)))
        return loops

    def begin(self, saved: dict[str, Any] | None) -> None:
        """At a call's first loop, with the checkpoint to go on from."""
        run = self._run
        if run.baseline is None:
            first = run.python.capture()
            run.baseline, self._starts = Baseline(first, first, set()), {}
        if saved is not None:
            self._goal, run.steered, run.by_hand = saved, saved["steered"], {}
            run.baseline.altered |= saved["attributes"]["values"].keys()
            run.pins = saved.get("pins", [])

    def enter_loop(self, numbered: bool) -> bool:
        """False for a loop that had already ended. Only the loops of `run` are `numbered`."""
        run, saved = self._run, self._goal if isinstance(self._goal, dict) else None
        self._reached = saved["progress"]["loop"] if saved else run.progress.loop
        self._index = self.loops if numbered else self._reached
        self.loops += 1
        assert run.baseline is not None
        if self._index not in self._starts:  # a later call on this object finds a used state
            self._starts[self._index] = run.python.capture()
        run.baseline.start = self._starts[self._index]
        self._pinned = []
        if saved and not only_evaluates(self._algo):
            self._pinned = pinned_positions(run, saved["history"], self._index)
        return self._index >= self._reached or bool(self._pinned)

    def revisit(self) -> bool:
        """Restores this loop's next pinned epoch, if it has one, for the body to be entered."""
        if not self._pinned:
            return False
        self._run.revisiting = True
        run_state_format.unpack(self._algo, self._run, self._pinned.pop(0), pinned=True)
        return True

    def arrive(self) -> bool:
        """Restores the run. False if it had gone on to a later loop."""
        run, goal = self._run, self._goal
        if self._index < self._reached:
            return False
        if isinstance(goal, Bookmark):
            run.python.restore(goal.values)
            run.train.restore(goal.train)
        elif goal is not None:
            run.revisiting = True
            run_state_format.unpack(self._algo, run, goal)
            self._reporter.note(f"Resuming {self._algo.logdir} from step {goal['step']}.")
        self._goal, run.revisiting = None, False
        progress = run.progress
        if self._index > progress.loop:
            progress.loop, progress.stopped_under, progress.early.waited = self._index, None, 0
        return True
