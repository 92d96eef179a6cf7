"""A sweep's results, as a DataFrame and as `sweep.json`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.errors import DivergenceError, RunDirectoryError
from ..engine.reporting.reporter import scalars_in
from ..engine.storage.run_directory import write_json
from .members import Member

if TYPE_CHECKING:
    import pandas as pd

FORMAT, RECORD = 1, "sweep.json"
LOSSES = ("validation/loss", "train/loss")


def scores_of(history: list[dict[str, Any]], best_epoch: int | None) -> dict[str, float]:
    """The numbers of the best epoch or, without early stopping, of the last."""
    row = next((row for row in history if row["epoch"] == best_epoch), history[-1])
    for name in LOSSES:
        if not np.isfinite(row.get(name, 0)):  # early stopping can come before max_skipped does
            raise DivergenceError(f"Its {name} is {row[name]}.")
    return scalars_in(row, but=["step"])


def without_effect(members: list[Member]) -> list[str]:
    """The settings whose values all gave the very same scores."""
    idle = []
    for name in members[0].values:
        alike: dict[Any, list[Any]] = {}
        for member in members:
            others = (member.seed, *(v for n, v in member.values.items() if n != name))
            alike.setdefault(others, []).append(member.scores)
        if all(s[0] and s[1:] and s.count(s[0]) == len(s) for s in alike.values()):
            idle.append(name)
    return idle


def summarize(members: list[Member]) -> "pd.DataFrame":
    import pandas as pd

    names = list(members[0].values)
    settings: dict[tuple[Any, ...], list[Member]] = {}
    for member in members:
        settings.setdefault(tuple(member.values.values()), []).append(member)
    metrics = dict.fromkeys(name for member in members for name in member.scores)
    metrics = metrics or dict.fromkeys(LOSSES)  # if all diverged
    rows = []
    for seeds in settings.values():
        ended = [member.scores for member in seeds if member.error is None]
        scores, row = pd.DataFrame(ended, columns=list(metrics), dtype=float), {}
        for name in sorted(metrics, key=lambda name: ("/" not in name, name.startswith("train"))):
            row[name] = scores[name].mean(skipna=False)
            row[f"{name}_std"] = scores[name].std(skipna=False)
        counts = {"seeds": len(ended), "diverged": len(seeds) - len(ended)}
        rows.append(row | counts | {"runs": [member.run for member in seeds]})
    index: Any = None
    if len(names) == 1:
        index = pd.Index([values[0] for values in settings], name=names[0], tupleize_cols=False)
    elif names:
        index = pd.MultiIndex.from_tuples(list(settings), names=names)
    return pd.DataFrame(rows, index=index)


def check_folder(root: Path) -> None:
    if (root / "checkpoints").exists():
        raise RunDirectoryError(f"{root} holds a single run. Give the sweep a folder of its own.")
    try:
        newer = json.loads((root / RECORD).read_bytes())["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):  # the members resume without this record
        newer = False
    if newer:
        raise RunDirectoryError(f"{root} was written by a newer trainalgo. Upgrade to open it.")


def write_record(root: Path, members: list[Member]) -> None:
    entries = [
        vars(member) | {"run": member.run.name} for member in members if member.run is not None
    ]
    write_json(root / RECORD, {"format": FORMAT, "members": entries})
