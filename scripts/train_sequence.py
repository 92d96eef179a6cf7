"""Train S5, FNet, a Transformer or AdaTape on time series, audio, text or pixel sequences."""

import functools
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from trainalgo import algos
from trainalgo.algos import Optimization, Schedule
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.options import check_amount, check_count
from trainalgo.algos.engine.storage.run_directory import write_json
from trainalgo.algos.s5_presets import OptConfig
from trainalgo.data import Dataset, SequenceOptions, SequencePreprocessing, load_sequences
from trainalgo.data.sequences.reader import BUILT_IN

from ._shared.command import filled_in, run_command, training_arguments
from ._shared.config import to_config
from ._shared.flags import LabelFlags
from ._shared.parsing import FLAT, ScheduleFlags, build_model, keyword_values, parse
from ._shared.summary import summarize
from ._shared.supervised_run import (
    build_supervised,
    epoch_steps,
    epochs_for,
    read_unseen,
    warm_source,
)
from .sequence_recipes import MODELS, SETTINGS, inherited_fields, model_defaults

PAPERS = ("s5-smnist", "s5-listops", "s5-retrieval", "s5-speech", "fnet-base", "adatape-parity")
DEFAULT_STEPS, FEWEST_EPOCHS = 1500, 2
STEPS_PER_EVALUATED_BATCH = 1 << 15
BUCKETED_FROM, DEFAULT_BUCKETS = 64, 3
S5_FLAGS = ("ssm_learning_rate", "opt_config", "dt_global", "test_stride")
FOLLOW = {
    "model": (*S5_FLAGS, *SETTINGS["s5"], "length_buckets"),
    "optimizer": ("adam_epsilon", "weight_decay"),
}
CLIPPED = Optimization(clip_norm=1.0)


@dataclass(frozen=True)
class SequenceSchedule(ScheduleFlags):
    """How the learning rate moves over the run."""

    def __post_init__(self) -> None:
        """It is checked once --warmup-epochs has been turned into steps."""


@dataclass(frozen=True)
class Flags(LabelFlags):
    """Train on labelled sequences. The same command on the same --logdir resumes it."""

    data: str = "digits"
    """A .ts or ARFF file, a table of series or texts, a folder of WAV or IDX files, a folder that
    names its splits, or one of the built-in 'digits', 'listops' and 'parity'."""
    target: str | None = None
    """The column of a table to predict. Guessed by default."""
    model: Literal["s5", "fnet", "transformer", "adatape"] = "s5"
    """The Transformer is FNet with attention in every block."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: width=96 depth=6 bidirectional=true"""
    epochs: int | None = None
    """Default: enough for 1,500 steps, but between 2 and 150."""
    batch_size: int = 32
    """Examples per update."""
    eval_batch_size: int | None = None
    """Default: up to 256, fewer of long sequences."""
    length_buckets: int | None = None
    """Batch examples of like length, cut to one of this many lengths; each is compiled. Default: 3
    for S5 and the Transformer on long examples of varying length, otherwise 1."""
    adam_epsilon: float | None = None
    """For adamw. Default: 1e-6 for FNet and the Transformer, otherwise 1e-8."""
    learning_rate: float | None = None
    """The peak of the schedule. Default: 0.01 for S5, otherwise 0.002."""
    weight_decay: float | None = None
    """Default: 0.01 for FNet and the Transformer, otherwise 0.05; 0 for adam."""
    warmup_epochs: float | None = None
    """Default: one, or a tenth of the run if that is less. --warmup-steps overrides it."""
    ssm_learning_rate: float | None = None
    """S5's rate for its eigenvalues, time steps and norms. Default: a quarter of the other."""
    opt_config: OptConfig = "standard"
    """Which of S5's matrices get that rate, and which are decayed."""
    dt_global: bool = False
    """Give S5's time steps the ordinary rate and decay."""
    test_stride: int = 1
    """Above 1, also test S5 on every so-many-th step, with and without step_rescale."""
    pretrain_steps: int = 0
    """Steps of masked-token pre-training on the training texts, before the labels are used."""
    warm_start: str | None = None
    """A run directory, or its pretraining folder, whose parameters are copied wherever they fit.
    Its model's fields become the defaults, and the data is encoded as it was there."""
    config: str | None = None
    """A run's config.json, or a paper's settings: s5-smnist, s5-listops, s5-retrieval, s5-speech,
    fnet-base or adatape-parity."""
    reading: Annotated[SequenceOptions, FLAT] = field(default_factory=SequenceOptions)
    schedule: Annotated[SequenceSchedule, FLAT] = field(default_factory=SequenceSchedule)
    optimization: Annotated[Optimization, FLAT] = CLIPPED


def read_flags(argv: list[str] | None) -> Flags:
    flags = parse(Flags(), argv, "trainalgo train-sequence", PAPERS, FOLLOW)
    check_count("--test-stride", flags.test_stride)
    check_count("--pretrain-steps", flags.pretrain_steps, least=0)
    check_amount("--warmup-epochs", flags.warmup_epochs)
    check_amount("--adam-epsilon", flags.adam_epsilon, positive=True)
    for name in S5_FLAGS if flags.model != "s5" else ():
        unset = getattr(flags, name) == getattr(Flags, name)
        require(unset, f"--{name.replace('_', '-')} is for --model s5; leave it out.")
    require(
        flags.optimizer == "adamw" or flags.adam_epsilon is None,
        "--adam-epsilon is for --optimizer adamw; leave it out.",
    )
    require(
        not (flags.pretrain_steps and flags.warm_start),
        "--pretrain-steps and --warm-start both give the first weights; keep one.",
    )
    return flags


def _preprocessing(dataset: Dataset) -> SequencePreprocessing:
    assert isinstance(dataset.preprocessing, SequencePreprocessing)
    return dataset.preprocessing


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    data, per_epoch = _preprocessing(dataset), epoch_steps(flags, dataset)
    epochs = epochs_for(DEFAULT_STEPS, flags, dataset, FEWEST_EPOCHS)
    budget = flags.steps / per_epoch if flags.steps is not None else flags.epochs or epochs
    # FNet pads every input to one length, so shorter batches would save it nothing.
    bucketed = flags.model in ("s5", "transformer") and data.ragged and data.length >= BUCKETED_FROM
    defaults: dict[str, Any] = SETTINGS[flags.model] | {
        "epochs": epochs,
        "warmup_epochs": min(1.0, budget / 10),
        "eval_batch_size": min(max(STEPS_PER_EVALUATED_BATCH // data.length // 8, 1) * 8, 256),
        "length_buckets": DEFAULT_BUCKETS if bucketed else 1,
    }
    if flags.optimizer != "adamw":
        del defaults["adam_epsilon"]
    if flags.optimizer == "adam":
        defaults["weight_decay"] = 0.0
    return filled_in(flags, defaults, BUILT_IN)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    source = warm_source(flags)
    fields = inherited_fields(flags.model, source) | keyword_values(
        "--model-args", flags.model_args
    )
    apart = flags.model == "s5" and fields.get("paired", True) and not flags.pretrain_steps

    def read(seed: int) -> Dataset:
        return load_sequences(
            flags.data,
            flags.test_data,
            flags.target,
            seed=seed,
            options=flags.reading,
            pairs="apart" if apart else "joined",
            gaps="timesteps" if flags.model == "s5" else "channel",
            preprocessing=source and source.preprocessing,
        )

    flags, dataset = read_unseen(flags, source, read)
    return with_defaults(flags, dataset), dataset


def _model(flags: Flags, data: SequencePreprocessing, outputs: int | None, **inherited: Any) -> Any:
    defaults = model_defaults(flags.model, data, pretrains=flags.pretrain_steps > 0)
    kind = MODELS[flags.model]
    return build_model(
        flags, kind, defaults | inherited, outputs=outputs, vocabulary=data.vocabulary
    )


def _optimizer_arguments(flags: Flags) -> dict[str, Any]:
    import optax

    arguments: dict[str, Any] = {"length_buckets": flags.length_buckets}
    if flags.adam_epsilon is not None:  # the engine adds the decay
        arguments["optimizer"] = functools.partial(optax.adam, eps=flags.adam_epsilon)
    if flags.model == "s5":
        rate = flags.ssm_learning_rate
        rate = (flags.learning_rate or 0) / 4 if rate is None else rate
        arguments["groups"] = algos.s5_groups(rate, flags.opt_config, flags.dt_global)
    return arguments


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SupervisedTraining":
    """With --pretrain-steps, this carries out the pre-training."""
    data, source = _preprocessing(dataset), warm_source(flags)
    require(
        flags.test_stride == 1 or ("test" in dataset and data.vocabulary is None),
        "--test-stride needs a test split of measurements or audio; leave it out.",
    )
    require(
        not flags.pretrain_steps or (data.special_tokens and flags.model != "adatape"),
        "--pretrain-steps is for text or ListOps, with --model fnet, transformer or s5.",
    )
    warmup = math.ceil((flags.warmup_epochs or 0) * epoch_steps(flags, dataset))
    warmup = flags.schedule.warmup_steps or warmup
    schedule = Schedule(**vars(replace(flags.schedule, warmup_steps=warmup)))
    model = _model(
        flags, data, len(dataset.classes or [0]), **inherited_fields(flags.model, source)
    )
    arguments = _optimizer_arguments(flags)
    algo = build_supervised(flags, dataset, logdir, model, schedule=schedule, **arguments)
    if flags.pretrain_steps:
        source = pretrain(flags, dataset, algo.logdir)
    if source:
        algo.warm_start(source)
    return algo


def _record_pretraining(flags: Flags, logdir: Path) -> None:
    """The run itself writes config.json only later, and `--steps 0` needs it after an interrupt."""
    config = logdir / "config.json"
    if config.exists() and flags.checkpoints.on_change in ("auto", "error"):
        before = read_flags(["--config", str(config)]).pretrain_steps
        require(
            before == flags.pretrain_steps,
            f"{logdir} holds a run with --pretrain-steps {before}. Go back to that, or choose "
            "another --logdir.",
        )
    if not config.exists() and not flags.execution.debug:
        logdir.mkdir(parents=True, exist_ok=True)
        write_json(config, to_config(flags))


def pretrain(flags: Flags, dataset: Dataset, logdir: Path | None) -> "algos.MaskedTokens":
    """Its run directory lies inside the other's, and resumes by itself."""
    arguments = training_arguments(flags, dataset) | _optimizer_arguments(flags)
    del arguments["epochs"], arguments["early_stopping"]
    arguments["steps"] = flags.pretrain_steps
    algo = algos.MaskedTokens(
        logdir and logdir / "pretraining",
        dataset,
        model=_model(flags, _preprocessing(dataset), None),
        schedule=Schedule("cosine", warmup_steps=flags.pretrain_steps // 10),
        patience=None,
        **arguments,
    )
    if logdir:
        _record_pretraining(flags, logdir)
    resumed_by = f"; --logdir {logdir} resumes it" if logdir else ""
    print(f"Pre-training for {flags.pretrain_steps:,} steps{resumed_by}.", flush=True)
    algo.run()
    return algo


def finish(flags: Flags, algo: "algos.SupervisedTraining") -> None:
    from trainalgo.algos.strides import strided_scores

    summarize(algo, strided_scores(algo, flags.test_stride) if flags.test_stride > 1 else {})


def main(argv: list[str] | None = None) -> None:
    run_command(argv, read_flags, load, build, finish)


if __name__ == "__main__":
    main()
