"""`Checkpoints(restart=)`: moving a folder's run aside, once for each label.

A plain switch would also act each time that a scheduler requeued the job. So the folder records
the labels that it has seen, and a label that is among them resumes as usual.
"""

import itertools
import json
from pathlib import Path

from .. import hosts
from ..errors import RunDirectoryError, writing
from .files import atomic_path
from .locations import changing, fetch
from .run_directory import OWNED, RECORDS, write_json

RECORD, FORMAT = "restarts.json", 1
MOVING = ".moving"  # marks an earlier run's new folder until all of it is there
EVENTS = "events.out.tfevents.*.trainalgo"
EMBEDDINGS = ("embeddings.csv", ".embeddings.csv.sha256")  # a comparison's, and its receipt
RESULTS = ("checkpoints", "comparison.json", "sweep.json")
USUAL = (*RESULTS, "config.json", "preprocessing.json", "summary.json", "trained_rows.json")


def _labels(folder: Path) -> list[str]:
    if not (path := folder / RECORD).exists():
        return []
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, and {FORMAT} is read")
        return list(saved["labels"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunDirectoryError(
            f"{path} cannot be read ({error}), so it is unknown whether this run has started "
            "afresh already. Leave out restart to resume, or delete that file to start afresh."
        ) from None


def is_due(folder: Path, label: str | None) -> bool:
    """Whether a run with this label would set aside what `folder` holds."""
    return label is not None and label not in _labels(folder)


def _written_by_runs(folder: Path) -> list[str]:
    listing = folder / OWNED
    names = set(listing.read_text(encoding="utf-8").splitlines()) if listing.exists() else set()
    # Release 0.1 kept no list, and one that was made for such a folder later names all it held.
    if not listing.exists() or ".lock" in names:
        is_run = any(any(folder.glob(pattern)) for pattern in RECORDS)
        stages = {path.parent.name for path in folder.glob("*/.stage-*")}
        stages |= {"stages"} if (folder / "comparison.json").exists() else set()
        names = {*USUAL, *stages} if is_run else set()
    names |= {path.name for path in folder.glob(EVENTS)}
    if "comparison.json" in names and (folder / EMBEDDINGS[1]).exists():
        names |= {*EMBEDDINGS}
    held = {path.name for path in folder.glob("*")}
    # The results go last, so that a move that is cut short leaves a run that can still be resumed.
    return sorted(names & held - {RECORD}, key=lambda name: (name in RESULTS, name))


def _free_folder(folder: Path, names: list[str]) -> Path:
    """The first `earlier-N` that does not exist, or into which a move was cut short."""

    def is_free(place: Path) -> bool:
        is_begun = (place / MOVING).exists() and not any((place / n).exists() for n in names)
        return is_begun or not place.exists()

    return next(filter(is_free, (folder / f"earlier-{number}" for number in itertools.count(1))))


def _move(folder: Path, names: list[str]) -> Path:
    place = _free_folder(folder, names)
    place.mkdir(exist_ok=True)
    (place / MOVING).touch()
    with (place / OWNED).open("a", encoding="utf-8") as listing:
        listing.writelines(f"{name}\n" for name in names)
    # A URL follows its mirror, which must hold all that moves. Its list may shrink only afterwards.
    with changing(fetch(folder)):
        for name in names:
            (folder / name).rename(place / name)
    with changing(folder):
        with atomic_path(folder / OWNED) as partial:
            partial.write_text(RECORD, encoding="utf-8")
        (place / MOVING).unlink()
    return place


def start_afresh(folder: Path, label: str | None) -> Path | None:
    """For a `folder` that is held. Returns where its run went, if it had one and `label` is new."""
    place = None
    if hosts.leads() and is_due(folder, label):
        with writing(folder):
            names = _written_by_runs(folder)
            if any(name in RESULTS or Path(name).match(EVENTS) for name in names):
                place = _move(folder, names)
        write_json(folder / RECORD, {"format": FORMAT, "labels": [*_labels(folder), label]})
    if label is not None:
        hosts.greatest([0])  # a barrier: no host may read the earlier run's checkpoints
    return place
