"""What a run tells its writer: curves, hyperparameters and the parameter table."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import hosts
from ..errors import require
from ..own_data import data_of
from ..step.optimizers import group_name, group_of, make_updaters
from ..step.trees import count_parameters, named_leaves
from ..tracing.jaxprs import count_flops
from . import writers
from .progress_bar import Bar

if TYPE_CHECKING:
    from ..wiring import Engine

LARGEST_MATRIX_SHOWN = 50


class NullWriter:
    """Stands in when there is no `logdir`, so that `self.writer.add_scalar(...)` still works."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("add_", "write_")) or name in ("flush", "close"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)


class Unheard:
    """A writer's methods, doing nothing. Other hosts must still compute what the leader logs."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def __getattr__(self, name: str) -> Any:
        getattr(self._like, name)
        return lambda *args, **kwargs: None


def text_table(rows: Iterable[Sequence[Any]]) -> str:
    cells = [[" ".join(str(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def parameter_table(engine: "Engine", with_flops: bool = True) -> str:
    algo, params = engine.algo, engine.store.peek("params")
    updaters = make_updaters(algo, params)
    decayed = named_leaves(updaters[0].decay_mask)
    trained: dict[str, list[str]] = {}
    decays: set[str] = set()
    for updater in updaters:
        for part in updater.parts:
            decay = (
                algo.weight_decay if part.group.weight_decay is None else part.group.weight_decay
            )
            for path in (path for path, on in named_leaves(part.mask).items() if on):
                phase = f"{updater.phase.name}: " if len(updaters) > 1 else ""
                trained.setdefault(path, []).append(phase + part.name)
                decays |= {path} if part.decays and decay and decayed[path] else set()

    rows: list[Sequence[Any]] = [("parameter", "shape", "type", "count", "group", "decay")]
    for path, leaf in named_leaves(params).items():
        group = group_of(algo.groups, path)
        idle = f"{group_name(group)} (frozen)" if group and group.frozen else "(not trained)"
        label = ", ".join(trained.get(path, [idle]))
        count = f"{count_parameters(leaf):,}"
        rows.append((path, leaf.shape, leaf.dtype, count, label, "yes" if path in decays else "no"))
    trainable = [leaf for path, leaf in named_leaves(params).items() if path in trained]
    totals = f"{count_parameters(params):,} parameters, {count_parameters(trainable):,} trainable"
    if with_flops:
        totals += f"; {count_flops(engine.trainer.program()[0].jaxpr):,} FLOPs per step"
    return f"{text_table(rows)}\n\n{totals}"


class Reporter:
    """The writer and the progress bar.

    Attributes:
        muted: set while the directory belongs to a run that is only being looked at.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._given: Any = None
        self._own: Any = None
        self.muted = False
        self.bar = Bar(lambda: engine.algo.execution.progress and hosts.leads())

    @property
    def enabled(self) -> bool:
        has_writer = self._given is not None or self._engine.session.logdir is not None
        return has_writer and not self.muted

    @property
    def writer(self) -> Any:
        logdir, replaying = self._engine.session.logdir, self._engine.resumption.is_replaying
        if self._given is not None:
            return self._given if hosts.leads() and not replaying else Unheard(self._given)
        if logdir is None or self.muted or self._engine.algo.execution.debug or replaying:
            return NullWriter()
        if not hosts.leads():
            return Unheard(NullWriter())
        if self._own is None:
            from .tensorboard import EventWriter

            self._own = EventWriter(logdir)
        return self._own

    @writer.setter
    def writer(self, writer: Any) -> None:
        require(
            writer is None or hasattr(writer, "add_scalar") or hasattr(writer, "write_scalars"),
            "writer must have add_scalar(tag, value, step), as tensorboardX's has, or "
            f"write_scalars(step, values); got {writer!r:.80}.",
        )
        self._given = writer

    def restart(self, logdir: Path, purge_step: int) -> None:
        if self.writer is self._own:
            self._own.restart(logdir, purge_step)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self.enabled and values:
            writers.write_scalars(self.writer, values, step)

    def text(self, tag: str, text: str, step: int) -> None:
        if self.enabled:
            # Indented, so that Markdown shows a user's names and labels as they are.
            indented = "\n".join(f"    {line}" for line in text.splitlines())
            writers.write_text(self.writer, tag, indented, step)

    def epoch(self, row: Mapping[str, Any]) -> None:
        values = {
            name: float(value)
            for name, value in row.items()
            if name not in ("epoch", "step", "skipped_steps")
            and np.ndim(value) == 0
            and np.asarray(value).dtype.kind in "biuf"
        }
        self.scalars(row["step"], values)
        held_out = {name: v for name, v in values.items() if not name.startswith("train/")}
        self.bar.show(held_out, f"epoch {row['epoch']}")

    def matrices(self, split: str, metrics: Mapping[str, Any], step: int) -> None:
        """Small square metrics, such as a confusion matrix, as text."""
        classes = data_of(self._engine.algo).classes
        for name, value in metrics.items():
            if np.ndim(value) == 2 and len(value) == len(value.T) <= LARGEST_MATRIX_SHOWN:
                labels = classes if classes and len(classes) == len(value) else range(len(value))
                rows = ([a, *(f"{v:.10g}" for v in b)] for a, b in zip(labels, value, strict=True))
                self.text(f"{split}/{name}", text_table([["", *labels], *rows]), step)

    def introduce(self, settings: Mapping[str, Any]) -> None:
        """The parameter table and the hyperparameters, once at the start of a run."""
        if not self.enabled or self._engine.algo.execution.debug:
            return
        self.text("parameters", parameter_table(self._engine, self._engine.standard_loss), 0)
        writers.write_hparams(self.writer, settings)

    def flush(self) -> None:
        if self._given is not None and hasattr(self._given, "flush"):
            self._given.flush()
