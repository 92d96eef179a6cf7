"""Tables as plain text: any rows, and a model's parameters."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..step.masks import group_name, group_of
from ..step.optimizers import make_updaters
from ..step.spec import StepSpec
from ..step.trees import Tree, count_parameters, named_leaves


def text_table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def parameter_table(spec: StepSpec, weight_decay: float, params: Tree, flops: int | None) -> str:
    """A line for each parameter, and the totals. `flops` are those of one step, if known."""
    updaters = make_updaters(spec, params)
    decayed = named_leaves(updaters[0].decay_mask)
    trained: dict[str, list[str]] = {}
    decays: set[str] = set()
    for updater in updaters:
        for part in updater.parts:
            decay = weight_decay if part.group.weight_decay is None else part.group.weight_decay
            for path in (path for path, on in named_leaves(part.mask).items() if on):
                phase = f"{updater.phase.name}: " if len(updaters) > 1 else ""
                trained.setdefault(path, []).append(phase + part.name)
                decays |= {path} if part.decays and decay and decayed[path] else set()

    rows: list[Sequence[Any]] = [("parameter", "shape", "type", "count", "group", "decay")]
    for path, leaf in named_leaves(params).items():
        group = group_of(spec.groups, path)
        idle = f"{group_name(group)} (frozen)" if group and group.frozen else "(not trained)"
        label = ", ".join(trained.get(path, [idle]))
        count = f"{count_parameters(leaf):,}"
        rows.append((path, leaf.shape, leaf.dtype, count, label, "yes" if path in decays else "no"))
    trainable = [leaf for path, leaf in named_leaves(params).items() if path in trained]
    totals = f"{count_parameters(params):,} parameters, {count_parameters(trainable):,} trainable"
    if flops is not None:
        totals += f"; {flops:,} FLOPs per step"
    return f"{text_table(rows)}\n\n{totals}"
