"""Whether a saved run is this one, and may be resumed."""

import itertools
import secrets
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import hosts
from ..errors import DifferentRun, listed, require, warn
from ..reporting.progress_bar import in_notebook
from ..run_state import Progress
from ..tracing.digests import digest
from .differences import compare, is_of_format_2
from .run_directory import writing

if TYPE_CHECKING:
    from ..wiring import Engine

OLDER_RELEASE = (
    " Release 0.1 saved it, and fixes since then have changed how some data is read and split, and "
    "what some steps compute. It still loads and predicts. To go on from its weights, warm-start "
    "a run in another folder from it (--warm-start {})."
)


def _budget_conflicts(engine: "Engine", saved: dict[str, Any]) -> list[str]:
    epochs, schedule = engine.epochs, engine.algo.schedule
    if epochs.only_evaluates or saved["progress"]["loop"]:
        return []
    unit, limit = epochs.budget
    begun = saved["progress"]["epoch"] + (saved["progress"]["open"] is not None)
    begun -= saved["progress"]["cut_short"]
    done = begun if unit == "epochs" else saved["step"]
    if limit < done:
        return [f"it has had {done} {unit}, more than the {limit} asked for"]
    if schedule and schedule.follows_budget:
        total = epochs.budget_in_steps(Progress.from_dict(saved["progress"]).stretch)
        if total < saved["total_steps"]:
            return [f"its schedule spans {saved['total_steps']} steps, not {total}"]
    return []


def policy_of(engine: "Engine") -> str:
    policy: str = engine.algo.checkpoints.on_change
    if policy == "auto":
        policy = "new" if in_notebook() else "error"
    # Each host would look for a free folder by itself.
    return "error" if policy == "new" and hosts.several() else policy


def numbered(logdir: Path) -> Iterator[Path]:
    """Where the policy "new" looks."""
    return (logdir.with_name(f"{logdir.name}-{number}") for number in itertools.count(2))


def _would_only_answer(engine: "Engine", saved: dict[str, Any]) -> bool:
    progress = Progress.from_dict(saved["progress"])
    ended = progress.finished and engine.epochs.reason_to_end(progress, saved["step"])
    return bool(ended) and not engine.epochs.only_evaluates


def admit(
    engine: "Engine",
    logdir: Path,
    saved: dict[str, Any],
    identity: dict[str, Any],
    before_run: bool = False,
) -> None:
    """Raises unless the checkpoint `saved` is this run's, and adds any doubts to its record."""
    found = compare(engine, saved, identity, before_run)
    by_hand = (
        [f"it was changed by hand: {listed(saved['by_hand'])}"] if saved.get("by_hand") else []
    )
    changes = found.certain + found.code + found.unknown
    refusals = found.certain + by_hand + _budget_conflicts(engine, saved)
    if not engine.algo.execution.debug:  # it writes nothing, and is for code with prints in it
        refusals += found.code
        refusals += found.unknown if _would_only_answer(engine, saved) and not before_run else []
    if refusals and not (policy_of(engine) == "continue" and found.weights_fit):
        remark = OLDER_RELEASE.format(logdir) if is_of_format_2(saved) else ""
        raise DifferentRun(logdir, refusals, found.weights_fit, remark)
    if before_run:
        return
    saved["steered"] += saved.pop("by_hand", [])
    doubts = changes + found.upgraded
    if saved["steered"]:
        doubts.append(f"it was changed on the way: {listed(saved['steered'])}")
    if doubts:
        warn(
            f"Resuming {logdir}, although {listed(doubts)}. It may differ from a new run "
            "with these settings."
        )
    saved["steered"] += [
        f"{change} at step {saved['step']}" for change in found.certain + found.code
    ]
    if not (found.certain or found.code or is_of_format_2(saved)):  # as the run first found them
        before = saved["identity"]
        identity["surroundings"] = before.get("surroundings", {})
        identity["code"] = identity["code"] if found.upgraded else before["code"]


def check_hosts_match(
    engine: "Engine", identity: dict[str, Any], saved: dict[str, Any] | None
) -> None:
    """Hosts that differ would hang, or average the gradients of different runs."""
    algo = engine.algo
    execution = replace(algo.execution, progress=False, max_time=None)
    facts = {
        "settings": [
            sorted(identity["settings"].items()),
            engine.epochs.budget,
            algo.checkpoints,
            algo.eval_batch_size,
            engine.reporter.enabled,
            execution,
        ],
        "data": identity["data"],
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
    """Otherwise the first checkpoint would wait for parts that lie on another disk."""
    mark = secrets.randbelow(2**31) if hosts.leads() else 0
    if hosts.leads():
        with writing(logdir):
            (logdir / f".host-{mark}").touch()
    witness = logdir / f".host-{hosts.greatest([mark])[0]}"
    (unseen,) = hosts.greatest([not witness.exists()])
    if hosts.leads():
        witness.unlink()
    require(not unseen, f"The hosts do not share {logdir}. Use a folder that all have mounted.")
