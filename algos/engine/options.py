"""Groups of settings. They double as the scripts' flags, so this module imports no JAX."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from .errors import nearest, require

FACTORS = (
    "constant",
    "linear_warmup",
    "rsqrt_decay",
    "rsqrt_normalized_decay",
    "linear_decay",
    "cosine_decay",
)

Rule = str | tuple[str, ...] | Callable[[str], bool]
Mode = Literal["auto", "min", "max"]
Precision = Literal["float32", "bfloat16"]
OnChange = Literal["auto", "error", "new", "continue"]
Loop = Literal["auto", "compiled", "python"]


def python_number(value: Any) -> Any:
    """A NumPy scalar as Python's own number, which JSON can hold. Any other value as it is."""
    return value.item() if isinstance(value, np.generic) else value


class _Options:
    def __post_init__(self) -> None:
        vars(self).update({name: python_number(value) for name, value in vars(self).items()})


def check_count(name: str, value: Any, least: int = 1, optional: bool = False) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    require(
        (optional and value is None) or (whole and value >= least),
        f"{name} must be a whole number, {least} or more; got {value!r}.",
    )


def check_amount(name: str, value: Any, positive: bool = False, below: float = math.inf) -> None:
    """Accepts None, or a number from zero up to but excluding `below`."""
    if value is None:
        return
    number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    bounds = "above 0" if positive else "0 or more"
    bounds += f" and below {below:g}" if below < math.inf else ""
    require(
        number and 0 <= value < below and not (positive and value == 0),
        f"{name} must be a finite number, {bounds}; got {value!r}.",
    )


def check_choice(name: str, value: Any, choices: Any) -> None:
    known = get_args(choices)
    require(value in known, f"{name} cannot be {value!r}. {nearest(str(value), known)}")


@dataclass(frozen=True)
class Schedule(_Options):
    """How the learning rate moves over the run."""

    shape: str = "constant"
    """'constant', 'cosine', or factors such as 'constant * linear_warmup * rsqrt_decay'."""
    warmup_steps: int = 0
    """Updates over which the rate rises linearly."""
    decay_steps: int | None = None
    """Updates over which the rate falls after the warm-up. Default: the rest of the budget."""
    min_rate: float = 0.0
    """Where 'cosine' ends, and the floor for reductions on a plateau."""
    plateau_patience: int | None = None
    """Cut the rate after more than this many epochs without improvement. Default: never."""
    plateau_factor: float = 0.2
    """What each cut multiplies the rate by."""
    plateau_metric: str = "validation/loss"
    """The history column that is watched for a plateau."""
    plateau_mode: Mode = "auto"
    """Whether that metric should fall or rise; 'auto' tells from its name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("warmup_steps", self.warmup_steps, least=0)
        check_count("decay_steps", self.decay_steps, optional=True)
        check_count("plateau_patience", self.plateau_patience, least=0, optional=True)
        check_amount("min_rate", self.min_rate)
        check_amount("plateau_factor", self.plateau_factor, positive=True, below=1)
        check_choice("plateau_mode", self.plateau_mode, Mode)
        has_floor = self.shape.strip() == "cosine" or self.plateau_patience is not None
        require(
            has_floor or not self.min_rate,
            "min_rate cannot take effect: only the 'cosine' shape and plateau_patience use it.",
        )
        for factor in self.factors:
            hint = nearest(factor, FACTORS if "*" in self.shape else (*FACTORS, "cosine"))
            require(factor in FACTORS, f"The schedule has no factor {factor!r}. {hint}")
            require(
                self.warmup_steps or factor not in ("linear_warmup", "rsqrt_normalized_decay"),
                f"The factor {factor} needs warmup_steps of 1 or more.",
            )

    @property
    def factors(self) -> tuple[str, ...]:
        """The parts of a factor string; empty for the two named shapes."""
        if self.shape.strip() in ("constant", "cosine"):
            return ()
        return tuple(factor.strip() for factor in self.shape.split("*"))

    @property
    def follows_budget(self) -> bool:
        """Whether a different budget gives a different curve."""
        return self.decay_steps is None and ("cosine" in self.shape or "linear_decay" in self.shape)


@dataclass(frozen=True)
class Group(_Options):
    """Parameters that are optimised in their own way. A leaf joins the first group it matches.

    Attributes:
        match: a pattern for consecutive parts of a path, such as "encoder", "Dense_0/kernel" or
            "block_*"; several of them; or a function of the path.
        optimizer: as for `TrainingAlgo`. Default: the algorithm's.
        learning_rate: a rate or an Optax schedule. Default: the algorithm's.
        rate_factor: multiplies that rate.
        weight_decay: default: the algorithm's.
        frozen: weights and the matching collections, such as batch statistics, never change.
        name: shown in the parameter table and in TensorBoard. Default: the pattern.
    """

    match: Rule
    optimizer: Any = None
    learning_rate: float | Callable[[Any], Any] | None = None
    rate_factor: float = 1.0
    weight_decay: float | None = None
    frozen: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.match, list):
            object.__setattr__(self, "match", tuple(self.match))
        if not callable(self.learning_rate):
            check_amount("learning_rate", self.learning_rate)
        check_amount("rate_factor", self.rate_factor)
        check_amount("weight_decay", self.weight_decay)
        own = (self.optimizer, self.learning_rate, self.weight_decay or None, self.rate_factor)
        require(
            not self.frozen or own == (None, None, None, 1.0),
            f"The group {self.match!r} is frozen, so it takes no optimiser, rate or decay.",
        )


@dataclass(frozen=True)
class Optimization(_Options):
    """How gradients become updates."""

    clip_norm: float | None = None
    """Scale the gradients down to this global norm."""
    microbatches: int = 1
    """Accumulate each batch's gradient over this many equal parts, to save memory."""
    ema_decay: float | None = None
    """Evaluate and return a moving average of the weights with this decay, such as 0.999."""
    precision: Precision = "float32"
    """The type that the model computes in. Weights stay float32."""
    max_skipped: int = 20
    """Stop with an error after this many non-finite steps in a row."""
    rematerialize: bool = False
    """Save memory: keep only each block's inputs, and compute it again in the backward pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_amount("clip_norm", self.clip_norm, positive=True)
        check_count("microbatches", self.microbatches)
        check_amount("ema_decay", self.ema_decay, positive=True, below=1)
        check_choice("precision", self.precision, Precision)
        check_count("max_skipped", self.max_skipped)


@dataclass(frozen=True)
class EarlyStopping(_Options):
    """Return the weights of the best epoch, and stop once none has been better for a while."""

    metric: str = "validation/loss"
    """A history column. A bare name such as 'accuracy' means the validation split's."""
    mode: Mode = "auto"
    """Whether the metric should fall or rise; 'auto' tells from its name."""
    patience: int | None = 10
    """Stop after this many epochs in a row without improvement; 0 acts as 1. None: never."""
    min_delta: float = 0.0
    """An improvement must be larger than this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("mode", self.mode, Mode)
        check_count("patience", self.patience, least=0, optional=True)
        check_amount("min_delta", self.min_delta)


@dataclass(frozen=True)
class Checkpoints(_Options):
    """When the run is saved. It is also saved when it ends or is interrupted."""

    every_seconds: float | None = 60.0
    """Save when this much time has passed since the last save."""
    every_steps: int | None = None
    """Save at multiples of this step."""
    every_epochs: int | None = None
    """Save at multiples of this epoch."""
    keep: int = 3
    """How many of the newest checkpoints stay, beside the best. 0 turns saving off."""
    on_change: OnChange = "auto"
    """If the folder holds a different run: 'error'; 'new' trains in a numbered folder beside it;
    'continue' carries on from its checkpoint regardless. 'auto' is 'new' in a notebook and
    'error' elsewhere."""
    restart: str | None = None
    """A label, such as 'second-try'. The first run with it starts afresh, and moves what earlier
    runs wrote to earlier-N within the folder. Later runs with it, such as requeued jobs, resume."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_amount("every_seconds", self.every_seconds, positive=True)
        check_count("every_steps", self.every_steps, optional=True)
        check_count("every_epochs", self.every_epochs, optional=True)
        check_count("keep", self.keep, least=0)
        check_choice("on_change", self.on_change, OnChange)
        require(
            self.restart is None or (isinstance(self.restart, str) and self.restart.strip()),
            f"restart must be a label, such as 'second-try'; got {self.restart!r}. A folder starts "
            "afresh once for each label, so that a requeued job resumes.",
        )


@dataclass(frozen=True)
class Execution(_Options):
    """How the run is carried out and reported."""

    loop: Loop = "auto"
    """'compiled' runs many steps per dispatch, 'python' one; 'auto' picks from the step."""
    device_data_mb: float = 2048.0
    """A split up to this size stays on the device; a larger one is prefetched, as on a CPU is any
    that is read from disk."""
    log_every_steps: int | None = None
    """Write training curves this often, and at the end of every epoch. Default: 100, or 1,000 if
    a step is under 10 MFLOP."""
    progress: bool = True
    """Show a progress bar and notes on standard error."""
    max_time: float | None = None
    """Save and exit with status 75 after this many seconds of training."""
    debug: bool = False
    """Run the loss eagerly on one device, stop at the first NaN, and write nothing."""
    devices: int | None = None
    """How many devices share each batch. Default: all that JAX sees."""
    shard_parameters: bool = False
    """Divide the parameters and the optimiser's state among the devices too."""
    profile_steps: tuple[int, int] | None = None
    """Write a JAX profiler trace to the run directory, from the first step up to the second."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (steps := self.profile_steps) is not None:
            whole = isinstance(steps, tuple | list) and all(isinstance(n, int) for n in steps)
            require(
                whole and len(steps) == 2 and 0 <= steps[0] < steps[1],
                f"profile_steps must be a step and a later one, such as (100, 110); got {steps!r}.",
            )
        check_count("devices", self.devices, optional=True)
        check_choice("loop", self.loop, Loop)
        check_amount("device_data_mb", self.device_data_mb)
        check_count("log_every_steps", self.log_every_steps, optional=True)
        check_amount("max_time", self.max_time, positive=True)
