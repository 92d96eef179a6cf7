"""Whether a saved run is this one, and may be resumed."""

import secrets
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from .. import hosts
from ..algorithm.interface import Algorithm, Budget, only_evaluates
from ..algorithm.reach import Reach
from ..budget import end_reason, total_steps
from ..errors import DifferentRun, listed, require, warn, writing
from ..progress import Progress
from ..run_state import RunState
from ..tracing.digests import digest
from .differences import compare, has_same_start
from .identity import Identity, Question, Tracer, take_identity
from .older_formats import OLDER_RELEASE, comparable, is_of_format_2
from .run_directory import policy_of


class Admission:
    """Identifies one algorithm's run, and compares it with checkpoints.

    `ask` notes the `question` before `run` changes any setting. `identify` completes the
    `identity` when the first loop begins. `admit` then accepts or refuses a checkpoint.
    """

    question: Question

    def __init__(self, algo: Algorithm, run: RunState) -> None:
        self._algo, self._run = algo, run
        self.identity: Identity = {}

    def ask(self, through_run: bool, loops: list[FrameType], values: dict[str, Any]) -> None:
        """Notes the settings, and the code that a `Reach` with these arguments finds."""
        reach = Reach(self._algo, through_run, loops, values, hashing=True)
        self.question = Question(self._algo, reach)

    def identify(self, trace: Tracer) -> None:
        self.identity = take_identity(self._algo, self._run, self.question, trace)

    def _identities(self, saved: dict[str, Any]) -> tuple[Identity, Identity]:
        return comparable(self._algo, self._run, self.question, saved, self.identity)

    def starts_like(self, saved: dict[str, Any]) -> bool:
        """Whether the saved run began from the weights that the algorithm has now."""
        return has_same_start(*self._identities(saved))

    def _budget_conflicts(self, saved: dict[str, Any], progress: Progress) -> list[str]:
        algo = self._algo
        if only_evaluates(algo) or progress.loop:
            return []
        unit, limit = Budget.of(algo)
        begun = progress.whole_epochs + (progress.open is not None)
        done = begun if unit == "epochs" else saved["step"]
        if limit < done:
            return [f"it has had {done} {unit}, more than the {limit} asked for"]
        if algo.schedule and algo.schedule.follows_budget:
            total = total_steps(algo, self._run, progress.stretch)
            if total < saved["total_steps"]:
                return [f"its schedule spans {saved['total_steps']} steps, not {total}"]
        return []

    def admit(self, logdir: Path, saved: dict[str, Any], before_run: bool = False) -> None:
        """Raises unless the checkpoint `saved` is this run's, and adds any doubts to its record."""
        algo, identity, progress = self._algo, self.identity, Progress.from_dict(saved["progress"])
        found = compare(algo, saved, *self._identities(saved), before_run)
        refusals = list(found.certain)
        if saved.get("by_hand"):
            refusals.append(f"it was changed by hand: {listed(saved['by_hand'])}")
        refusals += self._budget_conflicts(saved, progress)
        if not algo.execution.debug:  # debugging writes nothing, and is for code with prints in it
            refusals += found.code
            # A run that has ended would hand back its old result as the answer, so it must be sure.
            has_ended = progress.finished and end_reason(algo, progress, saved["step"])
            if has_ended and not (before_run or only_evaluates(algo)):
                refusals += found.unknown
        if refusals and not (policy_of(algo.checkpoints) == "continue" and found.weights_fit):
            remark = OLDER_RELEASE.format(logdir) if is_of_format_2(saved) else ""
            raise DifferentRun(logdir, refusals, found.weights_fit, remark)
        if before_run:
            return
        saved["steered"] += saved.pop("by_hand", [])
        changes = found.certain + found.code
        doubts = changes + found.unknown + found.upgraded
        if saved["steered"]:
            doubts.append(f"it was changed on the way: {listed(saved['steered'])}")
        if doubts:
            warn(
                f"Resuming {logdir}, although {listed(doubts)}. It may differ from a new run "
                "with these settings."
            )
        saved["steered"] += [f"{change} at step {saved['step']}" for change in changes]
        if not (changes or is_of_format_2(saved)):
            # Later checkpoints keep the variables as the run first found them, not as it left them.
            before = saved["identity"]
            identity["surroundings"] = before.get("surroundings", {})
            identity["code"] = identity["code"] if found.upgraded else before["code"]

    def check_hosts_match(self, saved: dict[str, Any] | None, logs: bool) -> None:
        """Raises if the hosts differ: they would hang, or average different runs' gradients."""
        algo = self._algo
        facts = {
            "settings": [
                sorted(self.identity["settings"].items()),
                Budget.of(algo),
                algo.checkpoints,
                algo.eval_batch_size,
                logs,
                replace(algo.execution, progress=False, max_time=None),
            ],
            "data": self.identity["data"],
            "checkpoints, so logdir is not one folder that all share": [
                algo.logdir is None,
                saved and saved["step"],
            ],
        }
        marks = [int(digest([str(fact)])[:7], 16) for fact in facts.values()]
        highest, lowest = hosts.greatest(marks), hosts.greatest([-mark for mark in marks])
        for name, high, low in zip(facts, highest, lowest, strict=True):
            require(high == -low, f"The hosts differ in their {name}. Start them all alike.")
        if algo.logdir is not None:
            _check_shared(algo.logdir)


def _check_shared(logdir: Path) -> None:
    """Raises unless all hosts see one `logdir`, where each writes its part of a checkpoint."""
    mark = secrets.randbelow(2**31) if hosts.leads() else 0
    if hosts.leads():
        with writing(logdir):
            (logdir / f".host-{mark}").touch()
    witness = logdir / f".host-{hosts.greatest([mark])[0]}"
    (unseen,) = hosts.greatest([not witness.exists()])
    if hosts.leads():
        witness.unlink()
    require(not unseen, f"The hosts do not share {logdir}. Use a folder that all have mounted.")
