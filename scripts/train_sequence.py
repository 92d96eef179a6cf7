"""Train S5, FNet, a Transformer or AdaTape on time series, audio, text or pixel sequences."""

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from trainalgo import algos
from trainalgo.algos import Optimization
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.options import check_count
from trainalgo.algos.engine.storage.fresh_start import is_due
from trainalgo.algos.engine.storage.locations import mirrored
from trainalgo.algos.engine.storage.run_directory import write_json
from trainalgo.algos.recipes import pretrained
from trainalgo.algos.recipes import sequences as recipe
from trainalgo.algos.recipes.shared import tenth_of_run
from trainalgo.algos.s5_training import OptConfig, strided_scores
from trainalgo.data import Dataset, SequenceOptions, load_sequences
from trainalgo.data.sequences.reader import BUILT_IN
from trainalgo.scripts._shared import command
from trainalgo.scripts._shared.command import filled_in, recipe_keywords
from trainalgo.scripts._shared.config import to_config
from trainalgo.scripts._shared.flags import FLAT, LabelFlags, ScheduleFlags
from trainalgo.scripts._shared.parsing import keyword_values, parse
from trainalgo.scripts._shared.results import summarize

PAPERS = ("s5-smnist", "s5-listops", "s5-retrieval", "s5-speech", "fnet-base", "adatape-parity")
FOLLOW = {
    "model": (*recipe.S5_ONLY, *recipe.OPTIMIZERS["s5"], "test_stride", "length_buckets"),
    "optimizer": ("adam_epsilon", "weight_decay"),
    "tuning": (*command.FOLLOW_TUNING, "length_buckets"),
}
# The flags of the models that are trained from nothing.
NOT_PRETRAINED = (*recipe.S5_ONLY, "adam_epsilon", "warmup_epochs", "test_stride", "pretrain_steps")


@dataclass(frozen=True)
class SequenceSchedule(ScheduleFlags):
    """How the learning rate moves over the run."""

    def __post_init__(self) -> None:
        """The values are checked later, once --warmup-epochs has been turned into steps."""


@dataclass(frozen=True)
class Flags(LabelFlags):
    """Train on labelled time series, recordings or texts.

      trainalgo train-sequence --data sensors.csv --target fault --logdir runs/faults
      trainalgo train-sequence --data messages.csv --model fnet

    The same command on the same --logdir resumes it.
    """

    FIRST = (
        "--data --target --test-data --logdir --series-by --text --group-by "
        "--max-length --pretrained --model --epochs --seed"
    )

    data: str = "digits"
    """A .ts or ARFF file, a table of series or texts, a folder of WAV or IDX files, a folder that
    names its splits, or one of the built-in 'digits', 'listops' and 'parity'."""
    target: str | None = None
    """The column of a table to predict. Guessed by default."""
    model: recipe.ModelName | Literal["pretrained"] | None = None
    """The Transformer is FNet with attention in every block. Default: s5, or pretrained with that
    flag."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: width=96 depth=6 bidirectional=true"""
    epochs: int | None = None
    """Default: enough for 1,500 steps, but between 2 and 150."""
    batch_size: int | None = None
    """Examples per update. Default: 32; 128 for a head on a frozen encoder."""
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
    optimization: Annotated[Optimization, FLAT] = recipe.CLIPPED


def read_flags(argv: list[str] | None) -> Flags:
    flags = parse(Flags(), argv, "trainalgo train-sequence", PAPERS, FOLLOW)
    check_count("--test-stride", flags.test_stride)
    return flags if flags.warm_start and not flags.model else with_model(flags)


def with_model(flags: Flags) -> Flags:
    """Settles the model, and refuses the flags that are for another."""
    flags = replace(flags, model=flags.model or ("pretrained" if flags.pretrained else "s5"))
    command.check_tuning(flags)
    if flags.model == pretrained.MODEL:
        for name in NOT_PRETRAINED:
            is_unset = getattr(flags, name) == getattr(Flags, name)
            require(is_unset, f"--{name.replace('_', '-')} is not for --pretrained; leave it out.")
        return flags
    require(
        not flags.pretrained,
        f"The pretrained encoder is the model; leave out --model {flags.model}.",
    )
    allowed = flags.model == "s5" or flags.test_stride == 1
    require(allowed, "--test-stride is for --model s5; leave it out.")
    recipe.check_settings(**vars(flags))
    return flags


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    if flags.model == pretrained.MODEL:
        given = recipe_keywords(flags, dataset, *NOT_PRETRAINED)
        settings = pretrained.pretrained_settings(
            dataset, pretrained.encoder_for(flags.pretrained), tuning=flags.tuning, **given
        )
        warmup = flags.schedule.warmup_steps or tenth_of_run(dataset, settings)
        schedule = replace(flags.schedule, warmup_steps=warmup)
        return filled_in(replace(flags, schedule=schedule), settings, BUILT_IN)
    settings = recipe.sequence_settings(dataset, **recipe_keywords(flags, dataset))
    return filled_in(flags, settings, BUILT_IN)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    source = algos.load_run(flags.warm_start) if flags.warm_start else None
    flags, encoder = command.with_encoder(flags, source)
    flags, fields = with_model(flags), keyword_values("--model-args", flags.model_args)
    given: dict[str, Any] = {"pretrained": encoder}
    if encoder is None:
        model = cast(recipe.ModelName, flags.model)
        given = recipe.input_layout(model, fields, source, flags.pretrain_steps > 0)
    given |= {"options": flags.reading, "preprocessing": source and source.preprocessing}
    read = functools.partial(load_sequences, flags.data, flags.test_data, flags.target, **given)
    flags, dataset = command.read_labelled(flags, source, read)
    return with_defaults(flags, dataset), dataset


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SupervisedTraining":
    """With --pretrain-steps, this carries out the pre-training."""
    if flags.model == pretrained.MODEL:
        keywords = recipe_keywords(flags, dataset, *NOT_PRETRAINED)
        return command.with_new_head(flags, dataset, logdir, keywords)
    measured = getattr(dataset.preprocessing, "vocabulary", None) is None
    require(
        flags.test_stride == 1 or ("test" in dataset and measured),
        "--test-stride needs a test split of measurements or audio; leave it out.",
    )
    return algos.sequence_recipe(
        logdir,
        dataset,
        attachments=command.attachments(flags, dataset),
        before_pretraining=functools.partial(_announce_pretraining, flags),
        **recipe_keywords(flags, dataset, "test_stride"),
    )


def _announce_pretraining(flags: Flags, logdir: Path | None) -> None:
    if logdir:
        with mirrored(logdir):
            _record_pretraining(flags, logdir)
    resumed_by = f"; --logdir {logdir} resumes it" if logdir else ""
    print(f"Pre-training for {flags.pretrain_steps:,} steps{resumed_by}.", flush=True)


def _record_pretraining(flags: Flags, logdir: Path) -> None:
    """Writes config.json early, since `--steps 0` needs it after interrupted pre-training."""
    config = logdir / "config.json"
    is_strict = flags.checkpoints.on_change in ("auto", "error")
    if config.exists() and is_strict and not is_due(logdir, flags.checkpoints.restart):
        before = read_flags(["--config", str(config)]).pretrain_steps
        require(
            before == flags.pretrain_steps,
            f"{logdir} holds a run with --pretrain-steps {before}. Go back to that, or choose "
            "another --logdir.",
        )
    if not config.exists() and not flags.execution.debug:
        logdir.mkdir(parents=True, exist_ok=True)
        write_json(config, to_config(flags))


def finish(flags: Flags, algo: "algos.SupervisedTraining") -> None:
    further = strided_scores(algo, flags.test_stride) if flags.test_stride > 1 else {}
    summarize(algo, further)


COMMAND = command.Command(read_flags, load, with_defaults, build, finish)
main = COMMAND.main

if __name__ == "__main__":
    main()
