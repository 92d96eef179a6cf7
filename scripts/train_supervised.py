"""Train a classifier or a regressor on a table or on images."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Literal

from trainalgo import algos
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.storage.run_directory import REPORT
from trainalgo.algos.recipes import pretrained
from trainalgo.algos.recipes import supervised as recipe
from trainalgo.algos.recipes.earlier_runs import as_first_encoded
from trainalgo.algos.recipes.shared import Settings, tenth_of_run
from trainalgo.data import Dataset, ReadOptions, TablePreprocessing, load_dataset
from trainalgo.data.loading import BUILT_IN
from trainalgo.scripts._shared import command
from trainalgo.scripts._shared.command import filled_in, recipe_keywords
from trainalgo.scripts._shared.flags import FLAT, LabelFlags, ModelScheduleFlags
from trainalgo.scripts._shared.parsing import parse
from trainalgo.scripts._shared.results import summarize

if TYPE_CHECKING:  # the assessment imports JAX, which `--help` must not load
    from trainalgo.algos.assessment.cross_validation import Folds

PAPERS = ("adatape-imagenet",)
FOLLOW = {"tuning": command.FOLLOW_TUNING}


@dataclass(frozen=True)
class Flags(LabelFlags):
    """Train a classifier or a regressor, on a table or on images.

      trainalgo train-supervised --data customers.csv --target churn --logdir runs/churn
      trainalgo train-supervised --data photos/ --pretrained facebook/dinov2-small

    The same command on the same --logdir resumes it.
    """

    FIRST = (
        "--data --target --test-data --logdir --group-by --time-by --ignore "
        "--folds --pretrained --model --epochs --seed"
    )

    data: str = "digits"
    """A table; the built-in 'digits'; or a folder with a sub-folder of images per class, Parquet
    shards, features.npy and target.npy, or IDX files."""
    model: recipe.ModelName | Literal["pretrained"] | None = None
    """ensemble is for tables; mlp and resmlp take tables or images; the others take images.
    Default: ensemble for a table; for images, pretrained with that flag, cnn for a folder of files,
    and else mlp."""
    model_args: tuple[str, ...] = ()
    """Fields of the model, as in: hidden=512,512 dropout=0.2. With --tuning: rank=16 or
    layer_decay=0.9"""
    epochs: int | None = None
    """Default: enough for 5,000 steps, in 8 to 150 epochs; for an ensemble, 4,000 steps in 8 to
    100 epochs."""
    batch_size: int | None = None
    """Rows per update. Default: 64; for an ensemble, 32 to 512 by the number of rows."""
    eval_batch_size: int | None = None
    """Rows per batch of evaluation. Default: 256; 512 for an ensemble."""
    learning_rate: float | None = None
    """The peak of the schedule. Default: 0.003; 0.008 for an ensemble."""
    weight_decay: float | None = None
    """Default: 0.05; 0 for adam; 0.3 for an ensemble; 3 for an mlp that classifies a table of under
    10,000 rows at the default rate."""
    label_smoothing: float | None = None
    """Default: 0.1 for images; 0 for tables, whose probabilities tend to be used."""
    random_crop: float | None = None
    """In training, shift each image by up to this share of its side. Default: 0.125 for a folder
    of image files, unless the model is mlp or resmlp; else 0."""
    random_flip: bool = False
    """In training, mirror half of the images. Good for photographs; wrong for text or digits."""
    folds: int | None = None
    """Cross-validate a table in this many folds, in place of a test share. Each is a run."""
    report: bool = True
    """For a table: score a linear model and boosted trees too, and write report.html."""
    config: str | None = None
    """A run's config.json, whose settings become the defaults, or the paper's adatape-imagenet."""
    reading: Annotated[ReadOptions, FLAT] = field(default_factory=ReadOptions)
    schedule: Annotated[ModelScheduleFlags, FLAT] = field(default_factory=ModelScheduleFlags)


def read_flags(argv: list[str] | None) -> Flags:
    return parse(Flags(), argv, "trainalgo train-supervised", PAPERS, FOLLOW)


def keywords(flags: Flags, dataset: Dataset) -> Settings:
    return recipe_keywords(flags, dataset, "folds", "report")


def divided(flags: Flags, count: int) -> "Folds":
    from trainalgo.algos.assessment.cross_validation import Folds

    table = flags.data, flags.target, flags.reading
    encoder = pretrained.encoder_for(flags.pretrained)
    return Folds.of(*table, count, flags.seed_of_data, vars(flags), flags.new_rows, encoder)


def with_defaults(flags: Flags, dataset: Dataset) -> Flags:
    given = keywords(flags, dataset)
    if flags.model == pretrained.MODEL:
        encoder = pretrained.encoder_for(flags.pretrained)
        settings = pretrained.pretrained_settings(dataset, encoder, tuning=flags.tuning, **given)
        warmup = tenth_of_run(dataset, settings)
    else:
        settings = recipe.supervised_settings(dataset, **given)
        warmup = recipe.warmup_for(dataset, settings)
    schedule = flags.schedule.filled(warmup)
    return filled_in(replace(flags, schedule=schedule), settings, BUILT_IN)


def load(flags: Flags) -> tuple[Flags, Dataset]:
    source = algos.load_run(flags.warm_start) if flags.warm_start else None
    earlier = source.preprocessing if source else None
    sources = flags.data, flags.test_data, flags.target or (earlier.target if earlier else None)

    flags, encoder = command.with_encoder(flags, source, flags.reading.image_size)
    if encoder and encoder.image_size:
        require(
            flags.model in (None, pretrained.MODEL),
            f"For images, the --pretrained encoder is the model; leave out --model {flags.model}.",
        )
        flags = replace(flags, model="pretrained")
    else:
        require(
            not encoder or (flags.tuning in (None, "frozen") and flags.model != pretrained.MODEL),
            "In a table, the encoder of text is frozen, and feeds the usual --model. To tune it on "
            "a column of text alone, use train-sequence.",
        )
    command.check_tuning(flags)

    options = flags.reading
    if flags.folds is not None:
        divided(flags, flags.folds)  # so that a refusal comes before any training
        options = replace(options, test_share=0.0)

    def read(seed: int) -> Dataset:
        encode = functools.partial(
            load_dataset, *sources, seed=seed, options=options, pretrained=encoder
        )
        return as_first_encoded(encode, earlier, flags.logdir, flags.reading)

    flags, dataset = command.read_labelled(flags, source, read)
    model = flags.model or recipe.default_model(dataset, source, flags.resumed)
    flags = replace(flags, model=model)
    if flags.model == "ensemble":
        from trainalgo.algos.assessment.wording import POOLED

        print(POOLED, flush=True)
    return with_defaults(flags, dataset), dataset


def build(flags: Flags, dataset: Dataset, logdir: str | None) -> "algos.SupervisedTraining":
    if flags.model == pretrained.MODEL:
        size = getattr(dataset.preprocessing, "size", flags.reading.image_size)
        return command.with_new_head(flags, dataset, logdir, keywords(flags, dataset), size)
    files = command.attachments(flags, dataset)
    if isinstance(dataset.preprocessing, TablePreprocessing):
        files[REPORT] = None  # removes an earlier one, as of summary.json
    return algos.supervised_recipe(logdir, dataset, attachments=files, **keywords(flags, dataset))


def finish(flags: Flags, algo: "algos.SupervisedTraining") -> None:
    from trainalgo.algos.assessment.assessing import assessed

    def assess() -> "algos.Assessment":
        if flags.folds is None:
            return assessed(algo)
        return divided(flags, flags.folds).assess(algo, keywords(flags, algo.dataset), flags.report)

    is_table = isinstance(algo.dataset.preprocessing, TablePreprocessing)
    is_wanted = is_table and (flags.report or flags.folds)
    summarize(algo, assess=assess if is_wanted else None, report=flags.report)


COMMAND = command.Command(read_flags, load, with_defaults, build, finish)
main = COMMAND.main

if __name__ == "__main__":
    main()
