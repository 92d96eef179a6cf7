"""The flags that several commands take. A command restates one only to change its default."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

import tyro

from trainalgo.algos import Checkpoints, EarlyStopping, Execution, Hosts, Optimization, Schedule
from trainalgo.algos.engine.options import check_count
from trainalgo.algos.recipes.pretrained import Tuning
from trainalgo.algos.recipes.shared import KEEP_THE_BEST

FLAT = tyro.conf.OmitArgPrefixes  # --clip-norm, and not --optimization.clip-norm


@dataclass(frozen=True)
class ScheduleFlags(Schedule):
    """How the learning rate moves over the run."""

    shape: Annotated[str, tyro.conf.arg(name="schedule")] = "cosine"
    """'constant', 'cosine', or factors such as 'constant * linear_warmup * rsqrt_decay'."""


@dataclass(frozen=True)
class ModelScheduleFlags(ScheduleFlags):
    """How the learning rate moves over the run."""

    warmup_steps: int | None = None  # type: ignore[assignment]
    """Updates over which the rate rises linearly. Default: 100, or what suits the model and a
    short run."""

    def __post_init__(self) -> None:
        if self.warmup_steps is None:
            self.filled(1)  # which checks the other fields
        else:
            super().__post_init__()

    def filled(self, warmup_steps: int) -> "ModelScheduleFlags":
        return replace(self, warmup_steps=warmup_steps) if self.warmup_steps is None else self


@dataclass(frozen=True)
class CommonFlags:
    """The flags of every training command."""

    data: str = "digits"
    """A file, a folder or a built-in name."""
    test_data: str | None = None
    """A test set. Default: a seeded share of --data."""
    target: str | None = None
    """The column to predict, or for train-supervised several: a,b. Default: the last."""
    model: str | None = None
    """The network."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: width=96 depth=6"""
    pretrained: str | None = None
    """A published encoder to start from, on the Hugging Face Hub or in a folder: for images
    facebook/dinov2-small, and for text sentence-transformers/all-MiniLM-L6-v2."""
    epochs: int | None = None
    """The budget, in epochs."""
    steps: int | None = None
    """Overrides --epochs. 0 only evaluates."""
    batch_size: int | None = None
    """Rows per update."""
    eval_batch_size: int | None = None
    """Rows per batch of evaluation. Default: --batch-size."""
    optimizer: str | None = "adamw"
    """adamw, adam (no decay), sgd, momentum, rmsprop, lion or muon."""
    learning_rate: float | None = None
    """The peak of the schedule."""
    weight_decay: float | None = None
    """Decoupled weight decay."""
    seed: int = 0
    """Decides the initial weights, the order of the data, and dropout and other noise."""
    data_seed: int | None = None
    """Decides the splits and generated data. Default: --seed, or a warm start's on its own data."""
    logdir: str | None = None
    """The run directory, or a URL such as s3://bucket/run. Default: a new one under runs/."""
    config: str | None = None
    """A run's config.json, whose settings become the defaults."""
    writer: tuple[Literal["mlflow", "wandb"], ...] = ()
    """Trackers to log to, beside TensorBoard. Each is set up by its own environment variables."""
    optimization: Annotated[Optimization, FLAT] = field(default_factory=Optimization)
    execution: Annotated[Execution, FLAT] = field(default_factory=Execution)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)

    def __post_init__(self) -> None:
        check_count("--batch-size", self.batch_size, optional=True)
        check_count("--data-seed", self.data_seed, least=0, optional=True)

    @property
    def seed_of_data(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    @property
    def resumed(self) -> str | None:
        """The folder whose run goes on, if it holds one."""
        return None if self.checkpoints.restart else self.logdir


@dataclass(frozen=True)
class SingleRunFlags(CommonFlags):
    """The flags of the commands that train one model."""

    steps_per_epoch: int | None = None
    """Steps between evaluations. Default: one pass."""
    early_stopping: Annotated[EarlyStopping, FLAT] = KEEP_THE_BEST
    hosts: Annotated[Hosts, FLAT] = field(default_factory=Hosts)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("--steps-per-epoch", self.steps_per_epoch, optional=True)


@dataclass(frozen=True)
class LabelFlags(SingleRunFlags):
    """The flags of the commands that train one model on labels."""

    label_smoothing: float | None = 0.0
    """The share of each label that is spread over all classes."""
    sigmoid: bool = False
    """Score each class against the rest, as the AdaTape paper does, in place of a softmax."""
    class_weights: tuple[str, ...] = ()
    """'balanced', or LABEL=WEIGHT pairs."""
    mixup: float = 0.0
    """The parameter of mixup's Beta distribution, such as 0.2. Series must be of one length."""
    views: bool = False
    """Train on random views of images or series, as train-pretext does."""
    view_args: tuple[str, ...] = ()
    """Changes to those views, as in: crop=0.5 flip=false. It implies --views."""
    top_k: int = 5
    """With more classes than this, top-k accuracy is reported too."""
    warm_start: str | None = None
    """A run directory whose parameters are copied wherever they fit. The data is encoded as it
    was there, and rows that it was trained on are not scored."""
    new_rows: bool = False
    """Vouch that a warm start whose training rows cannot be known has seen none of this data."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters that are not trained, such as dense_0 or embed."""
    tuning: Tuning | None = None
    """What learns with --pretrained: a head on the frozen encoder, adapters too, or all weights.
    Default: frozen on a CPU, otherwise lora."""
