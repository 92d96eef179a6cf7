"""What identifies a comparison (data, labels, encoder), and its record in `comparison.json`.

Each pre-training is a run with an identity of its own, which covers the method's code and
settings. The stages after it are keyed by this identity and by the encoder's weights.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainalgo.data import Dataset
from trainalgo.data.preprocessing import Preprocessing

from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.errors import RunDirectoryError
from ..engine.storage.checkpoints import CheckpointFolder
from ..engine.storage.run_directory import write_json
from ..engine.tracing.digests import array_digest, describe, digest
from ..engine.tracing.user_code import UserCode
from ..runs.trained_run import COMPARISON_FILE, load_run
from ..views.drawing import in_turn
from ..views.images import ImageViews
from ..views.series import SeriesViews
from .rows import LabelledRows

FORMAT = 2
CODE = "code of the encoder"
FIRST_FOLDS = (
    "and release 0.1, which began it, held out copies, groups and rows in time order otherwise "
    "(load_run and predict still open what it finished)"
)
Identity = dict[str, Any]


def _meaning(
    classes: Sequence[str] | None, preprocessing: Preprocessing | None, columns: Sequence[str]
) -> Identity:
    """Digests of what a saved network's inputs and outputs stand for."""
    return {
        "data classes": classes and digest([repr(tuple(classes))]),
        "data encoding": digest([repr((preprocessing and preprocessing.encoding(), *columns))]),
    }


def of_data(dataset: Dataset, rows: LabelledRows | None) -> Identity:
    identity: Identity = {
        f"data {split!r}": digest(array_digest(arrays[key]) for key in sorted(arrays))
        for split, arrays in dataset.splits.items()
    }
    if rows is None:
        return identity
    ties = [array_digest(numbers) for numbers in rows.ties if numbers is not None]
    columns = dataset.feature_names
    return identity | {
        "labels": len(rows.target),
        "folds": len(rows.folds),
        "task": rows.kind,
        "held_out": len(rows.held_out_target),
        "test rows left out": (rows.test and dataset.rows("test") - len(rows.test[1])) or None,
        "data grouping": digest(ties) if ties else None,
        "inputs": " ".join(name for name in rows.inputs if name != "features") or None,
        **_meaning(rows.data.classes, dataset.preprocessing, columns),
    }


def of_encoder(model: Any) -> Identity:
    """The encoder's fields and, unless it is built in, all the code and values that it reaches."""
    bare, code = unwrapped(model), None
    if not type(bare).__module__.startswith("trainalgo.models."):
        code = _code_digest(bare, "encoder")
    return describe("model", model) | {CODE: code}


def of_views(views: Any) -> Identity:
    """The settings of the views that the labels are used with, and any user's code in them."""
    code = None
    if not all(isinstance(view, ImageViews | SeriesViews) for view in in_turn(views)):
        code = _code_digest(views, "views")
    return describe("views", views) | {"code of the views": code}


def _code_digest(value: Any, name: str) -> str:
    return digest([ascii(sorted(UserCode().follow(value, name=name).facts().items()))])


def write_record(folder: Path, identity: Identity, key: str | None) -> str:
    """Writes `comparison.json`, and returns its key: `key`, or else a new digest of `identity`.

    The key names the stages' files. It is stored, so it stays when a release rewords the identity.
    """
    # "algo" is left out, so that methods may come and go without the baselines running again.
    key = key or digest([str(sorted(fact for fact in identity.items() if fact[0] != "algo"))])
    write_json(folder / COMPARISON_FILE, {"format": FORMAT, "identity": identity, "key": key})
    return key


def _differences(before: Identity, now: Identity) -> list[str]:
    return [
        f"the {name} is different"
        if name.startswith(("data ", "code "))
        else f"{name} was {before.get(name, 'not set')} and is now {now.get(name, 'not set')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def _from_format_1(folder: Path, before: Identity, now: Identity) -> tuple[str, list[str]]:
    """Format 1 lacks some facts, which are read from its saved networks or assumed unchanged."""
    key = digest([str({name: value for name, value in before.items() if name != "algo"})])
    assumed = {n: now.get(n) for n in ("held_out", "data classes", "data encoding")}
    if "data encoder" not in before:  # each pre-training checks the code for itself
        assumed[CODE] = now.get(CODE)
    for name in now:
        if name.startswith("model") and name.endswith(".revision"):
            assumed[name] = now[name] and 1
        elif name.startswith("model") and "data encoder" in before:  # weights identified the model
            assumed[name] = now[name]
    networks = (marker.parent for marker in sorted(folder.glob("**/.stage-*")))
    if saved := next((n for n in networks if CheckpointFolder(n).load()), None):
        info = load_run(saved).info
        assumed |= _meaning(info.classes, info.preprocessing, info.require_task().columns)
    found = _differences(assumed | before, now)
    moved = any(line.startswith(("the data", "test")) for line in found)
    return key, found + [FIRST_FOLDS] * moved


def read_record(folder: Path, now: Identity) -> tuple[str | None, list[str]]:
    """The folder's key, None if it holds no comparison; and how `now` differs from its record."""
    path = folder / COMPARISON_FILE
    try:
        saved = json.loads(path.read_bytes())
        version, before = saved["format"], dict(saved["identity"])
        if version == FORMAT:
            return str(saved["key"]), _differences(before, now)
    except FileNotFoundError:
        return None, []
    except (ValueError, KeyError, TypeError) as error:
        raise RunDirectoryError(
            f"{path} is damaged, or is no comparison's. Choose another logdir."
        ) from error
    if version != 1:
        raise RunDirectoryError(
            f"{path} has format {version!r}; this trainalgo reads up to {FORMAT}. Upgrade it."
        )
    return _from_format_1(folder, before, now)
