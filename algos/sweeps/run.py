"""`sweep`: training the members, in turn or several at once."""

import functools
import itertools
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax

from ..base import TrainingAlgo
from ..engine import hosts
from ..engine.errors import DivergenceError, RunPaused, listed, require, warn
from ..engine.options import check_count
from ..engine.reporting.progress_bar import Bar
from ..engine.reporting.timings import Stopwatch
from ..engine.storage.locations import local_path, mirrored
from ..engine.storage.run_directory import RunDirectory
from ..engine.tracing.sharing import shared_compilation
from ..engine.tracing.snapshots import snapshot
from . import table
from .members import Builder, Member, list_members
from .vmapped import SHARED_VARIABLES, VmappedGroup

if TYPE_CHECKING:
    import pandas as pd

# Limits on a vmapped step. A larger model keeps an accelerator busy, and fills its memory, alone.
MOST_LANES, MOST_FLOPS = 32, 1e11


def sweep(
    build: Callable[..., TrainingAlgo],
    logdir: str | os.PathLike[str] | None = None,
    *,
    seeds: int | Iterable[int] = 1,
    at_once: int | None = None,
    **grid: Iterable[Any],
) -> "pd.DataFrame":
    """Trains every combination of the values in `grid` with every seed, on one compilation.

    Args:
        build: `build(logdir, seed)` returns a new algorithm. A swept setting that it has an
            argument for is passed to it; any other is assigned to the algorithm.
        logdir: each member gets a run directory in it. The same call resumes the sweep.
        seeds: how many, or which.
        at_once: how many members a vmapped step trains together; 1 trains them in turn. Default:
            up to 32 on one accelerator, for small steps of a `run` that calls `fit`; otherwise 1.
        **grid: the values to try, as in `learning_rate=[1e-3, 1e-2]`.

    Returns:
        A row per setting. Each history column, at the epoch whose weights were returned, has its
        mean over the seeds and, as "..._std", its standard deviation. "seeds" counts the members
        that ended and "diverged" the others. "runs" lists their folders, or with no `logdir` the
        algorithms themselves.
    """
    return Sweep(build, logdir, seeds, at_once, grid).run()


def _run_calls_fit(kind: type) -> bool:
    """Whether the bytecode of `run`, in `kind` or a base, mentions `fit`."""
    runs = [vars(base)["run"] for base in kind.__mro__ if "run" in vars(base)]
    codes = (getattr(getattr(run, "__wrapped__", run), "__code__", None) for run in runs)
    return any(code and "fit" in code.co_names for code in codes)


class _MemberBar(Bar):
    """A member's progress bar, which only adds its steps to the sweep's bar."""

    def __init__(self, whole: "Sweep") -> None:
        super().__init__(lambda: False)
        self._whole, self._counted = whole, 0

    def advance(self, step: int) -> None:
        self._whole.has_trained = True
        self.count_up_to(step)

    def count_up_to(self, step: int) -> None:
        self._whole.steps += step - self._counted
        self._counted = step
        self._whole.bar.advance(self._whole.steps)


class Sweep:
    """Carries out `sweep`. `after` is called with each algorithm that ended, and `passed` names
    settings that `build` gets even if its signature does not list them."""

    def __init__(
        self,
        build: Callable[..., TrainingAlgo],
        logdir: str | os.PathLike[str] | None,
        seeds: int | Iterable[int],
        at_once: int | None,
        grid: Mapping[str, Any],
        after: Callable[[TrainingAlgo], None] = lambda algo: None,
        passed: Collection[str] = (),
    ) -> None:
        check_count("at_once", at_once, optional=True)
        self._root = None if logdir is None else local_path(logdir)
        self._members = list_members(seeds, grid)
        self._build = Builder(build, self._members, self._root, passed)
        self._at_once, self._after = at_once, after
        self._watch = Stopwatch()
        self.steps, self.has_trained = 0, False

    def run(self) -> "pd.DataFrame":
        self._started = time.monotonic()
        with mirrored(self._root), shared_compilation(), self._watch.running():
            if self._root:
                table.check_folder(self._root)
            self._start_and_train()
        self.bar.note(str(self._watch))
        if diverged := [member for member in self._members if member.error]:
            warn(
                f"{len(diverged)} of {len(self._members)} runs diverged, and are left out of the "
                f"means: {listed((member.name for member in diverged), most=4)}."
            )
        for name in table.without_effect(self._members):
            warn(f"Every value of {name} gave the same scores. {self._build.advice_on(name)}")
        return table.summarize(self._members)

    def _start_and_train(self) -> None:
        first = self._build(self._members[0])
        directory = RunDirectory(self._root) if self._root else None
        if directory:
            directory.reserve([table.RECORD])
        lanes, shown = self._lanes(first), first.execution.progress and hosts.leads()
        self.bar = Bar(lambda: shown)
        manner = f"{lanes} at once" if lanes > 1 else "in turn"
        controls = first.controls()
        runs = f"{len(self._members)} runs, {manner}" if self._members[1:] else "one run"
        self.bar.note(f"Sweeping {runs}. Devices: {controls.placement}.")
        self.bar.open(0, len(self._members) * controls.total_steps)
        try:
            with directory.held() if directory else nullcontext():
                self._train_all([first], lanes)
        except (KeyboardInterrupt, RunPaused):
            self.bar.note("Paused. " + "The same call resumes the sweep." * bool(self._root))
            raise
        finally:
            self.bar.close()

    def _lanes(self, algo: TrainingAlgo) -> int:
        """How many members train at once."""
        controls = algo.controls()
        must_be_alone = algo.execution.debug or algo.execution.profile_steps
        possible = controls.placement.count == 1 and not must_be_alone
        if self._at_once is not None:
            require(
                possible or self._at_once == 1,
                "at_once needs one device, and neither debug nor profile_steps. Pass "
                "Execution(devices=1), or leave at_once out.",
            )
            return min(self._at_once, len(self._members))
        if jax.default_backend() == "cpu" or not (possible and self._build.one_program):
            return 1
        if not (_run_calls_fit(type(algo)) and controls.has_resident_batches):
            return 1
        fitting = int(MOST_FLOPS / max(controls.trace(), 1))
        rounds = math.ceil(len(self._members) / max(min(fitting, MOST_LANES), 1))
        return math.ceil(len(self._members) / rounds)  # equal rounds leave the fewest spare lanes

    def _train_all(self, built: list[TrainingAlgo], lanes: int) -> None:
        """`built` holds the algorithms of the first members, if they exist already."""
        group, waiting = VmappedGroup(lanes, self._watch), self._members
        while waiting and lanes > 1:
            if not (built := self._build_together(waiting[:lanes], built)):
                break
            pairs = zip(waiting, built, strict=False)
            group.run([(a.controls(), functools.partial(self._train, m, a)) for m, a in pairs])
            waiting, built = waiting[lanes:], []
        for member in waiting:
            algo = built.pop() if built else self._build(member)
            with self._watch.doing(None):
                self._train(member, algo)

    def _build_together(
        self, members: list[Member], built: list[TrainingAlgo]
    ) -> list[TrainingAlgo]:
        """The members' algorithms; none if building one changes a variable that another reads."""
        algos, seen = [], []
        for algo in itertools.chain(built, map(self._build, members[len(built) :])):
            variables = algo.controls().outer_variables()
            algos.append(algo)
            seen += [(variable, snapshot(variable.get())) for variable in variables]
        moved = {variable.name for variable, was in seen if snapshot(variable.get()) != was}
        require(not moved or self._at_once is None, SHARED_VARIABLES.format(listed(sorted(moved))))
        return [] if moved else algos

    def _train(self, member: Member, algo: TrainingAlgo) -> None:
        if (limit := algo.execution.max_time) is not None:  # the limit is the whole sweep's
            left = limit - (time.monotonic() - self._started)
            if left <= 0 and self.has_trained:  # a requeued job must make some progress
                raise RunPaused("max_time")
            algo.execution = replace(algo.execution, max_time=max(left, 1e-9))
        bar, controls = _MemberBar(self), algo.controls()
        try:
            with controls.progress_to(bar), controls.tracking():
                algo.run()
                require(
                    algo.history_rows,
                    "A sweep needs a run() that uses fit(), epoch_loop() or train_epoch().",
                )
                member.scores = table.scores_of(algo.history_rows, algo.best_epoch)
                self._after(algo)
        except DivergenceError as error:
            member.error = str(error)
        member.run = algo.logdir or algo
        self._watch.add(algo.timings)
        losses = [name for name in table.LOSSES if name in member.scores]
        outcome = f"{losses[0]} {member.scores[losses[0]]:.4g}" if losses else "done"
        self.bar.note(f"{member.name}: {'diverged' if member.error else outcome}")
        if self._root:
            table.write_record(self._root, self._members)
        bar.count_up_to(controls.total_steps)
