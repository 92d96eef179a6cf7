"""Pre-train on all rows, use the labels, and say whether pre-training was worth it."""

import dataclasses
import functools
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from trainalgo import algos
from trainalgo.algos import RunPaused, Schedule
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.storage.locations import mirrored
from trainalgo.algos.pretext import names_file
from trainalgo.algos.recipes.earlier_runs import as_first_encoded, began_as_mlp, began_by_row
from trainalgo.algos.recipes.pretext import EncoderName, default_encoder
from trainalgo.algos.recipes.shared import Settings
from trainalgo.data import Dataset, PoolOptions, ReadOptions, TablePreprocessing, load_pool
from trainalgo.data.loading import BUILT_IN, POOL_OPTIONS
from trainalgo.data.sequences.options import NO_LABEL
from trainalgo.scripts._shared.command import say_how_to_resume, views_of, with_encoder
from trainalgo.scripts._shared.config import to_config
from trainalgo.scripts._shared.flags import FLAT, CommonFlags, ModelScheduleFlags
from trainalgo.scripts._shared.parsing import keyword_values, parse, with_full_paths
from trainalgo.scripts._shared.process import as_script, new_logdir, prepare_process, working
from trainalgo.scripts._shared.results import next_command

DIGITS_LABELS = 100
PRETEXT_FLAGS = (
    *("epochs", "steps", "batch_size", "eval_batch_size", "patience"),
    *("optimizer", "learning_rate", "weight_decay", "schedule", "optimization", "writer"),
)


@dataclass(frozen=True)
class Flags(CommonFlags):
    """Pre-train on all rows, use the few labels, and say whether pre-training helped.

      trainalgo train-pretext --data customers.csv --target churn --logdir runs/churn
      trainalgo train-pretext --data photos/ --unlabelled more_photos/

    The same command on the same --logdir resumes it.
    """

    FIRST = (
        "--data --target --unlabelled --test-data --labels --logdir --algo "
        "--view-args --pretrained --from-run --steps --seed"
    )

    data: str = "digits"
    """A table; series in a .ts file or a long table; a folder of images, WAV files or IDX files;
    or the built-in 'digits'. Rows with an empty target, and a sub-folder called unlabelled, are
    used without labels."""
    unlabelled: str | None = None
    """More data of the same kind, which is used without labels."""
    test_data: str | None = None
    """A test set. Default: a seeded share of the labelled rows of --data."""
    target: str | None = None
    """The column to predict. With --labels, --test-data or --from-run the default is the last;
    otherwise there is none, and the run pre-trains and writes embeddings."""
    labels: int | float | None = None
    """Hide all labels but this many, or this fraction. Default: use all; for 'digits', 100."""
    algo: tuple[str, ...] = ()
    """One or more of q_match, vime, tabnet, scarf, simclr, simsiam, dino, i_mix, vicreg, byol,
    lejepa, mae, ts2vec, all, and my_file.py:MyMethod. Default: q_match for a table, simclr for
    images, and ts2vec for series."""
    algo_args: tuple[str, ...] = ()
    """Settings of the method, as in: corruption=0.3 queue_size=1024"""
    view_args: tuple[str, ...] = ()
    """Changes to the views of images or series, as in: crop=0.5 flip=false"""
    from_run: str | None = None
    """An earlier run directory, whose encoder and preprocessing are reused."""
    model: EncoderName | None = None
    """The encoder. Default: mlp for a table, cnn for images, and dilated for series."""
    model_args: tuple[str, ...] = ()
    """Its fields, as in: hidden=512,256 dropout=0.1"""
    pretrained: str | None = None
    """For images, an encoder to adapt to them, such as facebook/dinov2-small. For a table, one
    for its columns of text, such as sentence-transformers/all-MiniLM-L6-v2."""
    epochs: int | None = None
    """Passes of pre-training."""
    steps: int | None = None
    """Overrides --epochs. Default: up to 8,000 for a table, 1,600 for images, and 3,000 for
    series."""
    patience: int | None = 32
    """Stop pre-training after this many epochs without a lower validation loss."""
    batch_size: int | None = None
    """Rows per update of pre-training. Default: 256 of a table, 128 images, or 16 series."""
    eval_batch_size: int | None = None
    """Rows per batch of its validation. Default: --batch-size."""
    optimizer: str = "adamw"
    """For pre-training: adamw, adam (no decay), sgd, momentum, rmsprop, lion or muon."""
    learning_rate: float | None = None
    """The peak of pre-training's schedule. Default: 0.005; 0.002 for series."""
    weight_decay: float | None = None
    """In pre-training. Default: 0.1."""
    folds: int | None = None
    """Of the cross-validation on the labels; 1 holds out a fifth. Default: 5 for a table and 3
    for other data; 1 above 2,000 labels."""
    metric: str | None = None
    """What chooses and compares: accuracy (the default), balanced_accuracy, roc_auc, pr_auc or
    loss; for numbers, rmse (the default), mae or r2."""
    finetune_rates: tuple[float, ...] = ()
    """Tried in fine-tuning and from scratch. Default: three for a table, and otherwise one."""
    finetune_steps: int | None = None
    """The longest run tried on the labels. Default: 20 passes, within about 500 to 3,000 steps."""
    data_seed: int | None = None
    """Decides the test rows. Default: --seed."""
    seed: int = 0
    """Decides the labels that stay, their folds, the initial weights and all noise."""
    reading: Annotated[PoolOptions, FLAT] = POOL_OPTIONS
    schedule: Annotated[ModelScheduleFlags, FLAT] = dataclasses.field(
        default_factory=ModelScheduleFlags
    )


def read_flags(argv: list[str] | None) -> Flags:
    flags = with_full_paths(parse(Flags(), argv, "trainalgo train-pretext"), BUILT_IN)
    typed = {word.removeprefix("--algo=") for word in (sys.argv[1:] if argv is None else argv)}
    require(
        all(a in typed or not names_file(a) for a in flags.algo),
        "The configuration names a Python file, and only the command line may have code run. If "
        f"you trust it, add --algo {shlex.join(flags.algo)}",
    )
    files = (a.rpartition(":") for a in flags.algo)
    algo = tuple(f"{Path(f).expanduser().absolute()}:{name}" if f else name for f, _, name in files)
    labels = DIGITS_LABELS if flags.labels is None and flags.data == "digits" else flags.labels
    return dataclasses.replace(flags, algo=algo, labels=labels, data_seed=flags.seed_of_data)


def _target_column(fitted: Any) -> Any:
    """That of an earlier run on a table, of rows or of series, if it had one."""
    is_table = isinstance(fitted, TablePreprocessing) or getattr(fitted, "layout", None)
    return fitted.target if is_table and fitted.target != NO_LABEL else None


def load(flags: Flags) -> tuple[Flags, Dataset, "algos.PretrainedEncoder | None"]:
    """The data, and any published encoder of images."""
    source = algos.load_run(flags.from_run) if flags.from_run else None
    earlier = source.preprocessing if source else None
    flags, encoder = with_encoder(flags, None, flags.reading.image_size)
    options, folder = flags.reading, flags.resumed
    if folder and not (flags.model or source) and began_as_mlp(folder):
        flags = dataclasses.replace(flags, model="mlp")
    if folder and began_by_row(folder) and not options.asks_for_series:
        options = dataclasses.replace(options, kind="table")
    read = functools.partial(
        load_pool,
        flags.data,
        flags.test_data,
        flags.target or _target_column(earlier),
        unlabelled=flags.unlabelled,
        needs_target=flags.labels is not None or bool(flags.from_run),
        seed=flags.seed_of_data,
        options=options,
        pretrained=encoder,
    )
    dataset = as_first_encoded(read, earlier, flags.logdir, flags.reading)
    print(*dataset.notes, sep="\n", flush=True)
    if isinstance(dataset.preprocessing, TablePreprocessing) and not dataset.preprocessing.target:
        print("No --target: every column is a feature, and the result is embeddings.")
    return flags, dataset, encoder if encoder and encoder.image_size else None


def pretext_arguments(flags: Flags, dataset: Dataset, published: Any) -> Settings:
    """What `pretrain_and_compare` needs for pre-training; only any views, with --from-run."""
    from trainalgo.algos.pretext.defaults import warmup_for

    if flags.from_run:
        names: tuple[str, ...] = (*PRETEXT_FLAGS, "algo", "algo_args", "model", "model_args")
        names += ("pretrained",) * bool(published)
        given = [f"--{n.replace('_', '-')}" for n in names if vars(flags)[n] != vars(Flags())[n]]
        require(not given, f"--from-run skips pre-training, so leave out {', '.join(given)}.")
        if not flags.view_args:
            return {}
        return {"views": views_of(flags.view_args, dataset, algos.load_run(flags.from_run).model)}
    own = keyword_values("--algo-args", flags.algo_args)
    for name in own.keys() & (vars(flags).keys() | {"dataset", "task", "attachments", "views"}):
        require(False, f"--algo-args is for a method's own settings, and {name} is not one.")
    require(
        not (published and (flags.model or flags.model_args)),
        "For images, the --pretrained encoder is the model; leave out --model and --model-args.",
    )
    fields = keyword_values("--model-args", flags.model_args)
    model = published or algos.pretext_encoder(flags.model, fields, dataset)
    settings = {name: v for name in PRETEXT_FLAGS if (v := getattr(flags, name)) is not None}
    settings["schedule"] = Schedule(**vars(flags.schedule.filled(warmup_for(dataset, model))))
    settings |= {"views": views_of(flags.view_args, dataset, model)} if flags.view_args else {}
    return settings | own | {"model": model, "patience": flags.patience, "algo": flags.algo or None}


def compare(flags: Flags, dataset: Dataset, published: Any) -> None:
    if not (flags.model or flags.from_run or published):
        flags = dataclasses.replace(flags, model=default_encoder(dataset, flags.algo))
    arguments = pretext_arguments(flags, dataset, published)
    logdir = flags.logdir or new_logdir(flags.data)
    say_how_to_resume(flags, logdir)
    names = ("labels", "folds", "metric", "finetune_steps", "seed")
    try:
        comparison = algos.pretrain_and_compare(
            logdir,
            dataset,
            from_run=flags.from_run or None,
            task="classification" if dataset.classes else "regression",
            finetune_rates=flags.finetune_rates or None,
            attachments={"config.json": to_config(flags)},
            **{name: getattr(flags, name) for name in (*names, "checkpoints", "execution")},
            **arguments,
        )
    except (RunPaused, KeyboardInterrupt):  # a stage has named only its own folder
        print(f"The whole comparison resumes with --logdir {logdir}", file=sys.stderr, flush=True)
        raise
    result, _, details = str(comparison).partition("\n\n")
    following = [next_command(comparison.logdir)] if comparison.logdir else []
    print("", result, *following, *["", details] * bool(details), sep="\n", flush=True)
    if comparison.logdir and comparison.model is None:
        run, out = algos.load_run(comparison.logdir), comparison.logdir / "embeddings.csv"
        plain = ReadOptions(**flags.reading.values_of(ReadOptions))
        with mirrored(out), working("Embedding", flags):
            rows = len(algos.predict_file(run, flags.data, out, options=plain))
        print(f"Wrote the embeddings of {rows:,} rows to {out}")
    if comparison.logdir:
        print(f"Results are in {comparison.logdir}")


def main(argv: list[str] | None = None) -> None:
    with as_script(farewell="Stopped. Finished stages are saved; the same --logdir resumes."):
        flags = read_flags(argv)
        prepare_process()
        with working("Reading the data", flags):
            loaded = load(flags)
        compare(*loaded)


if __name__ == "__main__":
    main()
