"""Bringing an epoch loop to where its run left off, from a checkpoint or an earlier call."""

import inspect
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..errors import require
from ..run_state import Progress
from ..storage import run_state_format
from ..tracing.bytecode import counting_wrapper
from ..tracing.frames import local_variables, own_callers
from ..tracing.python_state import LOCAL, OUTER, Values, changes
from ..tracing.reach import Reach, has_own_hooks
from ..tracing.snapshots import snapshot
from ..tracing.user_code import UserCode
from .pins import Pins

if TYPE_CHECKING:
    from ..wiring import Engine


class Resumption:
    """The loops of one algorithm's run, over all calls of `run`.

    Attributes:
        baseline: None until a loop has been entered.
        steerable: whether code of the user's that could change the run is part of the loop.
        is_revisiting: whether the state is not yet the checkpoint's, but a pinned epoch's.
        loops: how many the present call has entered.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.baseline: run_state_format.Baseline | None = None
        self.steerable = self.is_revisiting = False
        self.loops = 0
        self._pins = Pins(engine)
        self._starts: dict[int, Values] = {}
        self._goal: dict[str, Any] | run_state_format.Bookmark | None = None
        self._at_end: Values = {}
        self._arguments: Any = None
        self._callbacks: Any = None
        self._by_hand: dict[str, None] = {}  # what the user changed between calls
        self._steered: list[str] = []  # changes that on_change="continue" let through

    def start_call(self, arguments: Any) -> None:
        arguments, before = snapshot(arguments), self._arguments
        self._arguments, self._goal, self.loops = arguments, None, 0
        if self.baseline is None:
            return
        changed = [*changes(self._engine.host.capture(), self._at_end)]
        if arguments != before and snapshot(None) not in (arguments, before):
            changed.append("the arguments of run()")
        self.note_changed(changed)
        bookmark = self._goal = run_state_format.Bookmark.of(self._engine)
        if changed:  # `run` works its other locals out anew, from what is different now
            carried = changes(bookmark.values, self.baseline.first)
            kept = {n: v for n, v in bookmark.values.items() if not n.startswith(LOCAL)}
            bookmark.values = kept | carried

    def end_call(self, failed: bool) -> bool:
        """Whether the state is whole, and not short of a checkpoint's."""
        engine = self._engine
        is_short = isinstance(self._goal, dict) or engine.epochs.replay.active
        if is_short and not (self.is_revisiting or engine.store.step):
            self.baseline = None
        self._goal, self.is_revisiting = None, False
        engine.epochs.leave(failed)
        self._at_end = engine.host.capture() if self.baseline else {}
        return not is_short

    def note_changed(self, names: Iterable[str]) -> None:
        """The constructor alone no longer describes a run that was changed between calls."""
        if self.baseline and (step := self._engine.store.step):
            self._by_hand |= {
                f"{run_state_format.shown([name])} at step {step}": None for name in names
            }

    def watch_variables(self, caller: FrameType | None, own_body: bool) -> list[FrameType]:
        """Finds the state that the loop's code can change. `caller` is the frame that called `run`.

        Without one, returns the frames that hold the loop.
        """
        algo, host = self._engine.algo, self._engine.host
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
        host.watch(reach.outer_variables(), local)
        host.classes = reach.code.classes
        self.steerable = bool((own_body and frames) or reach.steering or has_own_hooks(algo))
        if not self.loops:
            functions = UserCode(hashing=False).follow(*reach.steering).functions
            callbacks, before = {function.__code__ for function in functions}, self._callbacks
            self._callbacks = callbacks
            self.note_changed(["callbacks"] * (before not in (None, callbacks)))
        return loops

    def begin(self, saved: dict[str, Any] | None) -> None:
        """At a call's first loop, with the checkpoint to go on from."""
        if self.baseline is None:
            first = self._engine.host.capture()
            self.baseline, self._starts = run_state_format.Baseline(first, first, set()), {}
        if saved is not None:
            self._goal, self._steered, self._by_hand = saved, saved["steered"], {}
            self.baseline.altered |= saved["attributes"]["values"].keys()
            self._pins.kept = saved.get("pins", [])

    def enter_loop(self, numbered: bool) -> bool:
        """False for a loop that had already ended. Only the loops of `run` are `numbered`."""
        engine, saved = self._engine, self._goal if isinstance(self._goal, dict) else None
        self._reached = saved["progress"]["loop"] if saved else engine.epochs.progress.loop
        self._index = self.loops if numbered else self._reached
        self.loops += 1
        assert self.baseline is not None
        if self._index not in self._starts:  # a later call on this object finds a used state
            self._starts[self._index] = engine.host.capture()
        self.baseline.start = self._starts[self._index]
        self._pinned = []
        if saved and not engine.epochs.only_evaluates:
            self._pinned = self._pins.positions(saved, self._index)
        return self._index >= self._reached or bool(self._pinned)

    def revisit(self) -> bool:
        """Restores this loop's next pinned epoch, if it has one, for the body to be entered."""
        if not self._pinned:
            return False
        self.is_revisiting = True
        run_state_format.unpack(self._engine, self._pinned.pop(0), pinned=True)
        return True

    def arrive(self) -> bool:
        """Restores the run. False if it had gone on to a later loop."""
        engine, goal = self._engine, self._goal
        if self._index < self._reached:
            return False
        with engine.session.signals.deferred():
            if isinstance(goal, dict):
                self.is_revisiting = True
                run_state_format.unpack(engine, goal)
                engine.reporter.bar.note(f"Resuming {engine.algo.logdir} from step {goal['step']}.")
            elif goal is not None:
                goal.restore(engine)
        self._goal, self.is_revisiting = None, False
        progress = engine.epochs.progress
        if self._index > progress.loop:
            progress.loop, progress.stopped_under, progress.early.waited = self._index, None, 0
        engine.session.count_from_here()
        return True

    @property
    def is_replaying(self) -> bool:
        """Whether code runs that has run before, so that nothing is to be logged or saved."""
        return self.is_revisiting or self._engine.epochs.replay.active

    def check_state(self, progress: Progress) -> None:
        """As an epoch ends, rather than at a save that may be a long while off."""
        if self.baseline and not self.is_revisiting:
            if not progress.epoch:
                run_state_format.check_memory(self._engine.algo.memory)
            if self.steerable and self._engine.epochs.looping:
                self._pins.note_epoch(self.baseline, progress)

    def pack(self) -> dict[str, Any]:
        """The entries of a checkpoint that `begin` and `arrive` read."""
        engine, baseline = self._engine, self.baseline
        assert baseline is not None
        packed = run_state_format.pack(engine, baseline, engine.epochs.progress)
        live, code = engine.host.live(), UserCode()
        moved = [name for name in baseline.altered if name.startswith(OUTER) and name in live]
        return packed | {
            "pins": self._pins.kept,
            "left": {name.removeprefix(OUTER): code.mark(live[name]) for name in moved},
            "by_hand": list(self._by_hand),
            "steered": self._steered,
        }
