"""The question that a comparison answers, and its record in `comparison.json`.

Each pre-training is a run with an identity of its own, which covers the method's code and
settings. The stages after it are keyed by this identity and by the encoder's weights.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from trainalgo.data import Dataset
from trainalgo.data.preprocessing import Preprocessing

from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.errors import RunDirectoryError
from ..engine.storage.checkpoints import CheckpointFolder
from ..engine.storage.run_directory import write_json
from ..engine.tracing.digests import array_digest, describe, digest
from ..engine.tracing.user_code import UserCode
from ..runs.trained_run import COMPARISON_FILE, load_run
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
        code = digest([ascii(sorted(UserCode().follow(bare, name="encoder").facts().items()))])
    return describe("model", model) | {CODE: code}


class Record(NamedTuple):
    """The contents of `comparison.json`.

    `key` names the stages' files. It is stored, so it stays when a release rewords the identity.
    """

    identity: Identity
    key: str
    format: int = FORMAT

    @classmethod
    def new(cls, identity: Identity) -> "Record":
        # Methods may come and go without the baselines running again.
        facts = sorted((name, value) for name, value in identity.items() if name != "algo")
        return cls(identity, digest([str(facts)]))

    def differences(self, now: Identity) -> list[str]:
        before = self.identity
        found = [
            f"the {name} is different"
            if name.startswith(("data ", "code "))
            else f"{name} was {before.get(name, 'not set')} and is now {now.get(name, 'not set')}"
            for name in sorted(before.keys() | now.keys())
            if before.get(name) != now.get(name)
        ]
        moved = self.format == 1 and any(line.startswith(("the data", "test")) for line in found)
        return found + [FIRST_FOLDS] * moved

    def write(self, folder: Path) -> None:
        write_json(
            folder / COMPARISON_FILE, {"format": FORMAT, "identity": self.identity, "key": self.key}
        )


def _from_format_1(folder: Path, before: Identity, now: Identity) -> Record:
    """Format 1 recorded fewer facts. They come from its networks, or are assumed unchanged."""
    key = digest([str({name: value for name, value in before.items() if name != "algo"})])
    assumed = {n: now.get(n) for n in ("held_out", "data classes", "data encoding")}
    if "data encoder" not in before:  # each pre-training checks the code for itself
        assumed[CODE] = now.get(CODE)
    for name in now:
        if name.startswith("model") and name.endswith(".revision"):
            assumed[name] = now[name] and 1
        elif name.startswith("model") and "data encoder" in before:  # the weights identified it
            assumed[name] = now[name]
    networks = (marker.parent for marker in sorted(folder.glob("**/.stage-*")))
    if saved := next((n for n in networks if CheckpointFolder(n).load()), None):
        info = load_run(saved).info
        assumed |= _meaning(info.classes, info.preprocessing, info.require_task().columns)
    return Record(assumed | before, key, 1)


def read_record(folder: Path, now: Identity) -> Record | None:
    """The folder's record, or None if it holds no comparison."""
    path = folder / COMPARISON_FILE
    try:
        saved = json.loads(path.read_bytes())
        version, before = saved["format"], dict(saved["identity"])
        if version == FORMAT:
            return Record(before, str(saved["key"]))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise RunDirectoryError(
            f"{path} is damaged, or is no comparison's. Choose another logdir."
        ) from error
    if version != 1:
        raise RunDirectoryError(
            f"{path} has format {version!r}; this trainalgo reads up to {FORMAT}. Upgrade it."
        )
    return _from_format_1(folder, before, now)
