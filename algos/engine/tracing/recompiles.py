"""Warnings for functions that are compiled again, with what changed."""

import inspect
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ..errors import listed, warn
from ..step.trees import named_leaves

Shapes = dict[str, tuple[str, tuple[int, ...]]]
# Splits have batch sizes of their own, and each may end in a short batch.
ROW_COUNTS_EXPECTED = 6
# The names by which users know these private attributes.
ATTRIBUTES = {"_adapter": "model", "_optimizer_spec": "optimizer", "_converted": "dataset"}


def _show(entry: tuple[str, tuple[int, ...]] | None) -> str:
    return "absent" if entry is None else f"{entry[0]}{list(entry[1])}"


def _without_rows(shapes: Shapes) -> Shapes:
    return {name: (kind, shape[1:]) for name, (kind, shape) in shapes.items()}


class Recompiles:
    """Warns one algorithm's user of repeated compilations, once for each cause."""

    def __init__(self) -> None:
        self._shapes: dict[Hashable, list[Shapes]] = {}
        self._changes: Counter[str] = Counter()
        self._reported: set[Hashable] = set()

    def traced(
        self, what: str, arrays: Mapping[str, Any], rows_vary: bool, key: Any = (), free: int = 1
    ) -> None:
        """Notes a trace of `what` for `arrays`. `key` tells apart its uses, such as two modes.

        The first `free` shapes cause no warning.
        """
        shapes = {name: (str(a.dtype), tuple(a.shape)) for name, a in arrays.items()}
        seen = self._shapes.setdefault((what, key), [])
        if shapes in seen:
            return
        seen.append(shapes)
        only_rows = _without_rows(shapes) == _without_rows(seen[0])
        expected = only_rows and len(seen) <= ROW_COUNTS_EXPECTED
        if len(seen) <= free or (rows_vary and expected) or what in self._reported:
            return
        self._reported.add(what)
        before = seen[-2]
        changes = (
            f"{name} was {_show(before.get(name))} and is now {_show(shapes.get(name))}"
            for name in before | shapes
            if before.get(name) != shapes.get(name)
        )
        changed = listed(changes, most=3)
        warn(
            f"Compiling {what} again, for its shape number {len(seen)}: {changed}. If that happens "
            "often, pad the batches to a few fixed shapes."
        )

    def traced_call(self, what: str, function: Any, args: Any, kwargs: Any) -> None:
        """Notes a trace of a user's function, naming the arrays after its parameters."""
        named = inspect.signature(function).bind(*args, **kwargs).arguments
        leaves = named_leaves(dict(named))
        arrays = {name: leaf for name, leaf in leaves.items() if hasattr(leaf, "dtype")}
        static = [(name, repr(leaf)) for name, leaf in leaves.items() if name not in arrays]
        self.traced(what, arrays, rows_vary=True, key=(*arrays, *static))

    def attributes_changed(self, names: Iterable[str]) -> None:
        """Warns at an attribute's second change. A single one is deliberate, as in unfreezing."""
        for name in names:
            self._changes[name] += 1
            if self._changes[name] == 2:
                warn(
                    f"Compiling again, since {ATTRIBUTES.get(name, name)} has changed a second "
                    "time. A number on self that is named in traced_settings can change for free."
                )
