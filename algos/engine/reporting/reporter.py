"""What a run tells its writer: curves, hyperparameters and the parameter table."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .. import hosts
from ..algorithm.interface import Algorithm
from ..algorithm.step_spec import spec_of
from ..errors import require
from ..run_state import RunState
from . import writers
from .progress_bar import Bar
from .text_tables import parameter_table, text_table

LARGEST_MATRIX_SHOWN = 50


def scalars_in(row: Mapping[str, Any], but: Collection[str]) -> dict[str, float]:
    """The single numbers in a history row, leaving out the columns in `but`."""
    return {
        name: float(value)
        for name, value in row.items()
        if name not in but and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf"
    }


class NullWriter:
    """Stands in when there is no `logdir`, so that `self.writer.add_scalar(...)` still works."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("add_", "write_")) or name in ("flush", "close"):
            return lambda *args, **kwargs: None
        raise AttributeError(name)


class MutedWriter:
    """The methods of the writer `like`, doing nothing.

    Code that tests for a method must take the same branch on every host, though only one logs.
    """

    def __init__(self, like: Any) -> None:
        self._like = like

    def __getattr__(self, name: str) -> Any:
        getattr(self._like, name)
        return lambda *args, **kwargs: None


class Reporter:
    """Holds the writer, the user's or the default one, and the progress bar."""

    def __init__(self, algo: Algorithm, run: RunState) -> None:
        self._algo, self._run = algo, run
        self._given: Any = None
        self._own: Any = None
        self.muted = False  # set while the directory's run is only being looked at
        self.owns_log = False  # whether this algorithm may add to the directory's curves
        self.bar = Bar(lambda: algo.execution.progress and hosts.leads())

    @property
    def enabled(self) -> bool:
        has_writer = self._given is not None or self._algo.logdir is not None
        return has_writer and not self.muted

    @property
    def writer(self) -> Any:
        logdir, replaying = self._algo.logdir, self._run.is_replaying
        if self._given is not None:
            return self._given if hosts.leads() and not replaying else MutedWriter(self._given)
        if logdir is None or self.muted or self._algo.execution.debug or replaying:
            return NullWriter()
        if not hosts.leads():
            return MutedWriter(NullWriter())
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
        values = scalars_in(row, but=("epoch", "step", "skipped_steps"))
        self.scalars(row["step"], values)
        held_out = {name: v for name, v in values.items() if not name.startswith("train/")}
        self.bar.show(held_out, f"epoch {row['epoch']}")

    def matrices(self, split: str, metrics: Mapping[str, Any], step: int) -> None:
        """Logs small square metrics, such as a confusion matrix, as text."""
        classes = self._algo.as_dataset().classes
        for name, value in metrics.items():
            if np.ndim(value) == 2 and len(value) == len(value.T) <= LARGEST_MATRIX_SHOWN:
                labels = classes if classes and len(classes) == len(value) else range(len(value))
                rows = ([a, *(f"{v:.10g}" for v in b)] for a, b in zip(labels, value, strict=True))
                self.text(f"{split}/{name}", text_table([["", *labels], *rows]), step)

    def parameter_table(self, flops: int | None) -> str:
        algo, params = self._algo, self._run.train.peek("params")
        return parameter_table(spec_of(algo), algo.weight_decay, params, flops)

    def introduce(self, settings: Mapping[str, Any], flops: int | None) -> None:
        """Logs the parameter table and the hyperparameters, once at the start of a run."""
        self.text("parameters", self.parameter_table(flops), 0)
        writers.write_hparams(self.writer, settings)

    def note(self, text: str) -> None:
        self.bar.note(text)

    def flush(self) -> None:
        if hasattr(self._given, "flush"):
            self._given.flush()
