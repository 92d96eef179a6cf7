"""Nested dicts of arrays, which the checks and the feeds hold flat, and the user's code nested."""

from collections.abc import Mapping
from typing import Any

from .errors import DataError


class NestedKey(str):
    """The flat key of an array in nested dicts, spelt "features.image", with its `path`."""

    path: tuple[Any, ...]

    @classmethod
    def of(cls, path: tuple[Any, ...], spelling: str | None = None) -> "NestedKey":
        key = cls(spelling or ".".join(map(str, path)))
        key.path = path
        return key


class NestedColumn(NestedKey):
    """A loader's nested column. A batch that holds one also answers to its spelling."""


class ColumnDict(dict[str, Any]):
    """Nested dicts in which `["meta.weight"]` finds `["meta"]["weight"]` too."""

    def __missing__(self, key: str) -> Any:
        return flat(self)[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in flat(self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def path_of(key: Any) -> tuple[Any, ...]:
    return key.path if isinstance(key, NestedKey) else (key,)


def root_of(key: Any) -> Any:
    """The entry of a batch that `key` lies in, such as "features"."""
    return path_of(key)[0]


def flat(split: Mapping[str, Any]) -> Any:
    """`split` with a `NestedKey` for each array of its inner dicts; itself if it has none."""
    if type(split) is not ColumnDict and not any(isinstance(v, Mapping) for v in split.values()):
        return split
    kind = NestedColumn if isinstance(split, ColumnDict) else NestedKey
    found: dict[str, Any] = {}
    for key, value in split.items():
        entries = {key: value}
        if isinstance(value, Mapping) and value:
            if not all(isinstance(name, str) for name in (key, *value)):
                raise DataError(f"The key {key!r} and the keys within it must be strings.")
            entries = {kind.of((key, *path_of(name))): a for name, a in flat(value).items()}
        if twice := found.keys() & entries.keys():
            raise DataError(f"Two arrays go by the name {min(twice)!r}; rename one.")
        found |= entries
    return found


def nested(batch: Any) -> Any:
    """The reverse of `flat`, also within inner dicts. Anything else is returned as it is."""
    if type(batch) is not dict:
        return batch
    inner = {key: nested(value) for key, value in batch.items()}
    if not any(isinstance(key, NestedKey) or inner[key] is not batch[key] for key in batch):
        return batch
    found: dict[str, Any] = {}
    for key, value in inner.items():
        *parents, last = path_of(key)
        place = found
        for name in parents:
            place = place.setdefault(name, {})
        place[last] = value
    return ColumnDict(found) if any(isinstance(key, NestedColumn) for key in batch) else found


def arrays_under(split: Mapping[str, Any], root: str) -> dict[str, Any]:
    """By flat key, the array `split[root]`, or the arrays nested in it."""
    return {key: array for key, array in flat(split).items() if root_of(key) == root}
