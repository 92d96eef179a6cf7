"""How far a run has come: its history, and the counters behind early stopping and plateaus."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .errors import ConfigError, nearest

RISING = re.compile(r"accuracy|(^|_)(acc|auc|ari|m?iou|f1|r2|precision|recall|reward)(_|$)")
FALLING = re.compile(r"loss|error|perplexity|(^|_)(mae|mse|rmse|nll)(_|$)")


def column_name(metric: str) -> str:
    return metric if "/" in metric else f"validation/{metric}"


def direction(metric: str, mode: str) -> int:
    """1 if the metric should rise, -1 if it should fall."""
    if mode != "auto":
        return 1 if mode == "max" else -1
    name = metric.rpartition("/")[2].lower()
    if FALLING.search(name):
        return -1
    if RISING.search(name):
        return 1
    raise ConfigError(f"Is a higher {metric!r} better? Say so with mode 'max', or else 'min'.")


def missing_metric(column: str, known: Iterable[str]) -> ConfigError:
    columns = [name for name in known if "/" in name]
    return ConfigError(f"There is no metric {column!r} to watch. {nearest(column, columns)}")


@dataclass
class BestSoFar:
    """The best value of one history column so far, and the epochs waited since."""

    column: str = ""
    best: float | None = None
    epoch: int | None = None
    waited: int = 0

    def consider(
        self, row: dict[str, Any], metric: str, mode: str, margin: float = 0.0, fit: bool = True
    ) -> bool:
        """Counts the epoch of `row`; True if it is the best. It never is if NaN or not `fit`."""
        column = column_name(metric)
        if column not in row:
            raise missing_metric(column, row)
        if column != self.column:
            self.column, self.best, self.epoch, self.waited = column, None, None, 0
        value, sign = float(row[column]), direction(metric, mode)
        improved = self.best is None or sign * (value - self.best) > margin
        if fit and improved and math.isfinite(value):
            self.best, self.epoch, self.waited = value, row["epoch"], 0
            return True
        self.waited += 1
        return False


@dataclass
class OpenEpoch:
    """An epoch whose body has begun. A resumed body gets `results` back, and repeats no work."""

    row: dict[str, Any] = field(default_factory=dict)  # the history row so far
    results: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of its engine calls
    in_call: bool = False  # whether a further engine call was under way
    boundary: int | None = None  # the step at which the `train_epoch` under way ends
    cut_short: bool = False  # whether a budget in steps ended the epoch before its boundary

    @property
    def has_begun(self) -> bool:
        """Whether the body has come as far as an engine call."""
        return self.in_call or bool(self.results)


@dataclass
class EpochLengths:
    """The epochs since their length last changed, as it does with the batch size or the data."""

    epoch_steps: int
    pass_steps: int  # the steps of one pass over the data; 0 for a stream
    step: int = 0  # the steps done before the first of these epochs
    epochs: int = 0  # the epochs done before it
    shift: int = 0  # added to a step, makes the passes begin at multiples of `pass_steps`

    def boundary(self, step: int) -> int:
        """The end of the epoch that `step` lies in."""
        return step + self.epoch_steps - (step - self.step) % self.epoch_steps

    def total_steps(self, epochs: int) -> int:
        return self.step + max(epochs - self.epochs, 0) * self.epoch_steps

    def followed_by(
        self, epoch_steps: int, pass_steps: int, step: int, epochs: int
    ) -> "EpochLengths":
        """The lengths for an epoch that begins at `step`. A pass of another length begins anew."""
        if (epoch_steps, pass_steps) == (self.epoch_steps, self.pass_steps):
            return self
        shift = self.shift
        if pass_steps != self.pass_steps:
            begun = math.ceil((step + shift) / self.pass_steps) if self.pass_steps else 0
            shift = begun * pass_steps - step
        return EpochLengths(epoch_steps, pass_steps, step, epochs, shift)


@dataclass
class Progress:
    """The counters and the history of a run. A checkpoint stores the fields by their names."""

    epoch: int = 0  # epochs completed
    cut_short: int = 0  # how many a budget in steps ended early; a budget in epochs omits these
    history: list[dict[str, Any]] = field(default_factory=list)
    open: OpenEpoch | None = None
    loop: int = 0  # which of the run's `epoch_loop` calls is current
    finished: bool = False
    # The budget when `stop()` or `break` ended the loop. Under another budget, training goes on.
    stopped_under: list[Any] | None = None
    early: BestSoFar = field(default_factory=BestSoFar)
    plateau: BestSoFar = field(default_factory=BestSoFar)
    plateau_scale: float = 1.0
    stretch: EpochLengths | None = None  # the lengths of the latest epoch

    @property
    def whole_epochs(self) -> int:
        return self.epoch - self.cut_short

    def to_dict(self) -> dict[str, Any]:
        """All fields but the history, which has a file of its own."""
        return {n: getattr(v, "__dict__", v) for n, v in vars(self).items() if n != "history"}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Progress":
        kinds = {
            "early": BestSoFar,
            "plateau": BestSoFar,
            "open": OpenEpoch,
            "stretch": EpochLengths,
        }
        nested = {name: kind(**saved[name]) for name, kind in kinds.items() if saved.get(name)}
        return cls(**saved | nested)
