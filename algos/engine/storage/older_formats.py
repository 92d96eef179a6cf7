"""Reading what checkpoints of earlier formats hold in other terms."""

from typing import Any

import numpy as np

from ..tracing.python_state import Values
from ..tracing.value_copies import Copy, part_of

LEAVES = "<leaves>"  # the kind of a value that is stored as the leaves of its pytree
RECORDS_IN_MEMORY = ("supervised", "pretext", "linear_head", "slot_attention", "reading", "levels")


def with_run_records(saved: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, the built-in algorithms kept their `run_records` in `memory`."""
    for position in (saved, *(pin["position"] for pin in saved.get("pins", ()))):
        for packed in filter(None, (position["attributes"], position["opening"])):
            memory = packed["values"].get("memory", {})
            if records := {name: memory[name] for name in RECORDS_IN_MEMORY if name in memory}:
                packed["values"]["run_records"] = records
    return saved


def values_of_format_2(packed: dict[str, Any], live: Values) -> dict[str, Any]:
    """Format 2 named no classes, and refilled each dict, list, record and generator in place."""
    values = packed["values"] | packed["fields"] | packed["leaves"]
    kinds, in_place = dict.fromkeys(packed["leaves"], LEAVES), []

    def visit(value: Any, held: Any, path: str) -> None:
        if not isinstance(held, Copy) or held.kind is np.ndarray or path in kinds:
            return
        in_place.append(path)
        if type(value) is dict and type(held.parts) is dict:
            kinds[path] = held.kind.__qualname__
            for key, item in value.items():
                visit(item, part_of(held, key), f"{path}[{key!r}]")

    for name, value in values.items():
        visit(value, live.get(name), name)
    return {"values": values, "kinds": kinds, "in_place": in_place, "marks": {}}
