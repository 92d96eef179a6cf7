"""Whether a saved run is this one, and may be resumed."""

import secrets
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from .. import hosts
from ..algorithm.interface import Algorithm, Budget, only_evaluates
from ..algorithm.outside_loss import OutsideLoss
from ..algorithm.reach import Reach
from ..budget import end_reason, total_steps
from ..errors import DifferentRun, listed, require, warn, writing
from ..progress import Progress
from ..run_state import RunState
from ..tracing.digests import digest
from .added_metrics import Addition, MetricRecord, without_loss
from .differences import OTHER_TRACE, Differences, compare, has_same_start
from .identity import Identity, Question, Tracer, take_identity
from .older_formats import OLDER_RELEASE, comparable, is_of_format_2
from .run_directory import policy_of


class Admission:
    """Identifies one algorithm's run, and compares it with checkpoints.

    `ask` notes the `question` before `run` changes any setting. `identify` completes the
    `identity` when the first loop begins. `admit` then accepts or refuses a checkpoint.

    Attributes:
        metrics: the record by which a later edit can be shown only to add metrics.
        added: the metrics that the admitted checkpoint's loss did not have.
    """

    question: Question

    def __init__(self, algo: Algorithm, run: RunState) -> None:
        self._algo, self._run = algo, run
        self.identity: Identity = {}
        self.metrics = MetricRecord(algo, run)
        self.added: list[str] = []

    def ask(self, through_run: bool, loops: list[FrameType], values: dict[str, Any]) -> None:
        """Notes the settings, and the code that a `Reach` with these arguments finds."""
        reach = Reach(self._algo, through_run, loops, values, hashing=True)
        self.question = Question(self._algo, reach)
        self._outside = OutsideLoss(self._algo, reach, through_run, loops, values)

    def identify(self, trace: Tracer) -> None:
        self.identity = take_identity(self._algo, self._run, self.question, trace)
        self.metrics.stored.update(code=self._outside.facts, held=self._outside.held)
        self.identity["metrics"] = self.metrics.stored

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

    def _compare(
        self, saved: dict[str, Any], before_run: bool
    ) -> tuple[Differences, Addition | None, str]:
        """The differences, leaving out an edit that only adds metrics. If such an edit must count
        all the same, the text says why."""
        algo, (before, now), outside = self._algo, self._identities(saved), self._outside
        found, record = compare(algo, saved, before, now, before_run), before.get("metrics", {})
        is_edit = (found.certain or found.code) and found.certain in ([], [OTHER_TRACE])
        if not is_edit or found.upgraded or algo.execution.debug or "metrics" not in before:
            return found, None, ""
        rest = compare(algo, saved, *without_loss(before, now, outside), before_run)
        if rest.certain or rest.code or not record["programs"]:
            return found, None, ""
        if (addition := self.metrics.addition(record["programs"])) is None:
            return found, None, ""
        obstacle = outside.obstacle(addition.names)
        if record["held"] != outside.held and any("(" in name for name in saved["left"]):
            obstacle = "the loss reaches further objects, among which the saved ones cannot be told"
        if obstacle:
            remark = f" It may only have gained {listed(addition.names)}, but {obstacle}."
            return found, None, remark
        return rest, addition, ""

    def admit(self, logdir: Path, saved: dict[str, Any], before_run: bool = False) -> None:
        """Raises unless the checkpoint `saved` is this run's, and adds any doubts to its record."""
        algo, identity, progress = self._algo, self.identity, Progress.from_dict(saved["progress"])
        found, addition, remark = self._compare(saved, before_run)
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
            remark = OLDER_RELEASE.format(logdir) if is_of_format_2(saved) else remark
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
        before, self.added = saved["identity"], addition.names if addition else []
        record = {} if changes or found.upgraded else before.get("metrics", {})
        self.metrics.join(addition.programs if addition else record.get("programs"))
        if not (changes or is_of_format_2(saved)):
            # Later checkpoints keep the variables as the run first found them, not as it left them.
            identity["surroundings"] = before.get("surroundings", {})
            self.metrics.stored["code"] = record.get("code", self._outside.facts)
            if addition:
                values = self._outside.values & before["code"].keys()
                identity["code"] = identity["code"] | {
                    name: before["code"][name] for name in values
                }
                for position in (saved, *(pin["position"] for pin in saved.get("pins", ()))):
                    addition.widen(position)
            elif not found.upgraded:
                identity["code"] = before["code"]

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
