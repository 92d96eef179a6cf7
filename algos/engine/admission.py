"""Whether a saved run is this one, and may be resumed."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine import hosts
from trainalgo.algos.engine.errors import DifferentRun, listed, require, warn
from trainalgo.algos.engine.files import writing
from trainalgo.algos.engine.fingerprints import UNCOMPARED, digest
from trainalgo.algos.engine.identity import compare
from trainalgo.algos.engine.progress import Progress

if TYPE_CHECKING:
    from trainalgo.algos.engine.core import Engine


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


def admit(engine: "Engine", saved: dict[str, Any], identity: dict[str, Any], policy: str) -> None:
    """Raises unless the checkpoint `saved` may be resumed, and adds any doubts to its record."""
    logdir = engine.session.logdir
    assert logdir is not None
    progress, before = saved["progress"], saved["identity"]
    changed_itself = len(saved["attributes"]["values"]) > 1 or bool(progress["stopped_under"])
    found = compare(before, identity, changed_itself)
    refusals = found.certain + _budget_conflicts(engine, saved)
    # An unfinished run whose run() was edited has most likely had a crash fixed.
    if policy == "new" or (progress["finished"] and not engine.algo.execution.debug):
        refusals += found.possible
    # Weights mean nothing in another model, or on features that are encoded in another way.
    usable = all(before[name] == identity[name] for name in ("shapes", "preprocessing"))
    if refusals and not (policy == "continue" and usable):
        raise DifferentRun(logdir, refusals, usable)
    changes = found.certain + found.possible
    doubts = changes + found.upgraded
    if progress["finished"] and any(UNCOMPARED in entry for entry in identity["data"].values()):
        doubts.append("its data, a stream in random order, could not be compared")
    if saved["steered"]:
        doubts.append(f"it was changed by hand: {listed(saved['steered'])}")
    if doubts:
        warn(
            f"Resuming {logdir}, although {listed(doubts)}. It may differ from a new run "
            "with these settings."
        )
    saved["steered"] += [f"{change} at step {saved['step']}" for change in changes]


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
