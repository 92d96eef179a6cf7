"""Converting what an algorithm takes in place of a `Dataset`: a loader, a dict or getters."""

from collections.abc import Mapping
from typing import Any

from .dataset import Dataset
from .loaders.libraries import is_source
from .split import VALIDATION_NAMES

PRETEXT_GETTERS = {"train": "get_pretext_ds", "validation": "get_pretext_validation_ds"}
LABELLED_GETTERS = {
    "train": "get_train_ds",
    "validation": "get_validation_ds",
    "test": "get_test_epoch_iterator",
}


def _has(given: Any, getters: Mapping[str, str]) -> bool:
    return callable(getattr(given, getters["train"], None))


def as_dataset(given: Any, pretext: bool) -> Dataset | None:
    """`given` as a `Dataset`, or None if its kind is unknown. `pretext` prefers unlabelled rows."""
    if isinstance(given, Dataset):
        return given
    if _has(given, PRETEXT_GETTERS) and (pretext or not _has(given, LABELLED_GETTERS)):
        return Dataset(**_offered(given, PRETEXT_GETTERS))
    if _has(given, LABELLED_GETTERS):
        count = given.get_num_classes() if hasattr(given, "get_num_classes") else None
        classes = range(count) if count and count > 1 else None
        return Dataset(**_offered(given, LABELLED_GETTERS), classes=classes)
    if isinstance(given, Mapping) and "train" in given:
        held_out = next((name for name in VALIDATION_NAMES if name in given), None)
        return Dataset(**{"validation" if n == held_out else str(n): s for n, s in given.items()})
    return Dataset(given) if is_source(given) else None


def _offered(given: Any, getters: Mapping[str, str]) -> dict[str, Any]:
    """The getters by split, uncalled, since a getter may return an iterator that lasts one pass."""
    methods = {split: getattr(given, name, None) for split, name in getters.items()}
    return {s: get for s, get in methods.items() if get and (s == "train" or get() is not None)}
