"""The recipe of `train-sequence`: model sizes, optimiser settings and optional pre-training."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

from trainalgo.data import Dataset, SequencePreprocessing

from ..engine.errors import require
from ..engine.options import Optimization, Schedule, check_amount, check_choice, check_count
from ..s5_training import s5_groups
from .labelled import loaded, output_width, supervised_training
from .shared import Folder, Settings, build_model, epoch_steps, epochs_for, filled, schedule_for

if TYPE_CHECKING:
    from ..runs.trained_run import TrainedRun
    from ..supervised import SupervisedTraining

ModelName = Literal["s5", "fnet", "transformer", "adatape"]
MODELS = {"s5": "S5", "fnet": "FNet", "transformer": "Transformer", "adatape": "AdaTape"}
ADATAPE_TOKENS = 16
_FNET = {"learning_rate": 2e-3, "weight_decay": 0.01, "adam_epsilon": 1e-6}
OPTIMIZERS: dict[str, Settings] = {
    "s5": {"learning_rate": 1e-2, "weight_decay": 0.05, "adam_epsilon": 1e-8},
    "fnet": _FNET,
    "transformer": _FNET,
    "adatape": {"learning_rate": 2e-3, "weight_decay": 0.05, "adam_epsilon": 1e-8},
}
S5_ONLY: Settings = {"ssm_learning_rate": None, "opt_config": "standard", "dt_global": False}
BATCH_SIZE, STEPS, FEWEST_EPOCHS = 32, 1500, 2
CLIPPED = Optimization(clip_norm=1.0)
TIME_STEPS_PER_EVAL_BATCH = 1 << 15
BUCKETED_FROM, BUCKETS = 64, 3
# The settings that pre-training takes over from the training on labels.
PRETRAINING_SHARES = (
    *("batch_size", "eval_batch_size", "length_buckets", "steps_per_epoch", "seed", "optimizer"),
    *("learning_rate", "weight_decay", "groups", "optimization", "execution", "checkpoints"),
)


def check_settings(model: ModelName, **settings: Any) -> None:
    """Refuses settings that contradict each other. It needs no data."""
    check_choice("model", model, ModelName)
    check_count("--pretrain-steps", settings.get("pretrain_steps", 0), least=0)
    check_amount("--warmup-epochs", settings.get("warmup_epochs"))
    check_amount("--adam-epsilon", settings.get("adam_epsilon"), positive=True)
    for name, default in S5_ONLY.items():
        allowed = model == "s5" or settings.get(name, default) == default
        require(allowed, f"--{name.replace('_', '-')} is for --model s5; leave it out.")
    require(
        settings.get("optimizer", "adamw") == "adamw" or settings.get("adam_epsilon") is None,
        "--adam-epsilon is for --optimizer adamw; leave it out.",
    )
    require(
        not (settings.get("pretrain_steps") and settings.get("warm_start")),
        "--pretrain-steps and --warm-start both give the first weights; keep one.",
    )


def _preprocessing(dataset: Dataset) -> SequencePreprocessing:
    found = getattr(dataset, "preprocessing", None)
    require(isinstance(found, SequencePreprocessing), "Read the data with load_sequences.")
    return cast(SequencePreprocessing, found)


def sequence_settings(dataset: Dataset, model: ModelName, **given: Any) -> Settings:
    """The keywords of `sequence_recipe`, with the defaults for `dataset` filled in."""
    check_settings(model, **given)
    fixed = {"optimizer": "adamw", "optimization": CLIPPED, **S5_ONLY}
    settings = filled(fixed | given, {"batch_size": BATCH_SIZE})
    data, per_epoch = _preprocessing(dataset), epoch_steps(dataset, settings)
    epochs, steps = epochs_for(STEPS, per_epoch, FEWEST_EPOCHS), given.get("steps")
    budget = steps / per_epoch if steps is not None else given.get("epochs") or epochs
    # FNet pads every input to one length, so shorter batches would save it nothing.
    bucketed = model in ("s5", "transformer") and data.ragged and data.length >= BUCKETED_FROM
    defaults = OPTIMIZERS[model] | {
        "epochs": epochs,
        "warmup_epochs": min(1.0, budget / 10),
        "eval_batch_size": min(max(TIME_STEPS_PER_EVAL_BATCH // data.length // 8, 1) * 8, 256),
        "length_buckets": BUCKETS if bucketed else 1,
    }
    if settings["optimizer"] != "adamw":
        defaults["adam_epsilon"] = None
    if settings["optimizer"] == "adam":
        defaults["weight_decay"] = 0.0
    return filled(settings, defaults)


def _as_keywords(dataset: Dataset, model: ModelName, settings: Settings) -> Settings:
    """`settings`, with the recipe's own turned into a `schedule`, an `optimizer` and `groups`."""
    import optax

    keywords = dict(settings)
    warmup = math.ceil(keywords.pop("warmup_epochs") * epoch_steps(dataset, settings))
    keywords["schedule"] = schedule_for(settings, warmup, unset=0)
    if (epsilon := keywords.pop("adam_epsilon")) is not None:  # the engine adds the decay
        keywords["optimizer"] = functools.partial(optax.adam, eps=epsilon)
    rate, opt_config, dt_global = map(keywords.pop, S5_ONLY)
    if model == "s5":
        if rate is None:
            check_amount("learning_rate", settings["learning_rate"])
            rate = settings["learning_rate"] / 4
        keywords["groups"] = (*settings.get("groups", ()), *s5_groups(rate, opt_config, dt_global))
    return keywords


def _model_defaults(model: ModelName, data: SequencePreprocessing, pretrains: bool) -> Settings:
    if model == "s5":
        return {"dropout": 0.1, "paired": data.apart, "bidirectional": pretrains}
    if model != "adatape":
        return {"length": data.length, "pool": "first" if model == "fnet" else "mean"}
    if data.kind == "parity":  # two entries to a token, and room to read them all
        slots = max(data.length // 2, 1)
        return {"patch_size": None, "tape_length": slots, "threshold": max(slots / 2, 1)}
    slots = min(8, math.isqrt(2 * data.length))
    patch_size = math.ceil(data.length / ADATAPE_TOKENS)
    return {"patch_size": patch_size, "tape_length": slots, "threshold": min(2, slots)}


def _inherited_fields(model: ModelName, source: TrainedRun | None) -> Settings:
    """The fields of the network in the run `source`, which a warm start takes as its defaults."""
    from ..engine.adapters.sequence_inputs import unwrapped

    if source is None:
        return {}
    network = unwrapped(source.model)
    kinds = {kind: name for name, kind in MODELS.items()}
    found = kinds.get(type(network).__name__)
    require(
        found and isinstance(source.preprocessing, SequencePreprocessing),
        f"--warm-start {source.logdir} is not a run of train-sequence.",
    )
    if {found, model} == {"fnet", "transformer"}:  # they differ only in their mixing layers
        return {name: getattr(network, name) for name in ("width", "depth", "expansion", "one_hot")}
    require(found == model, f"--warm-start {source.logdir} needs --model {found}.")
    own = ("parent", "name", "outputs", "vocabulary", "length")
    return {
        name: value
        for name, value in vars(network).items()
        if name in network.__dataclass_fields__ and name not in own
    }


def input_layout(
    model: ModelName, model_args: Settings, source: TrainedRun | None, pretrains: bool
) -> Settings:
    """The `pairs` and `gaps` with which `load_sequences` suits the model."""
    fields = _inherited_fields(model, source) | model_args
    apart = model == "s5" and fields.get("paired", True) and not pretrains
    gaps = "timesteps" if model == "s5" else "channel"
    return {"pairs": "apart" if apart else "joined", "gaps": gaps}


def sequence_recipe(
    logdir: Folder | None,
    dataset: Dataset,
    model: ModelName = "s5",
    *,
    model_args: Settings | None = None,
    warm_start: Folder | TrainedRun | None = None,
    pretrain_steps: int = 0,
    before_pretraining: Callable[[Path | None], None] = lambda logdir: None,
    **settings: Any,
) -> SupervisedTraining:
    """What `trainalgo train-sequence` would train on data from `load_sequences`, ready to `run()`.

    Args:
        model_args: fields of the model, such as `{"width": 96}`.
        warm_start: a run whose parameters are copied wherever they fit. Its model's fields become
            the defaults.
        pretrain_steps: steps of masked-token pre-training, which this call carries out. They are
            saved in the folder "pretraining" of `logdir`, and resume from there.
        before_pretraining: called with `logdir` once all settings have been accepted.
        **settings: as for `supervised_recipe`; and `adam_epsilon`, `warmup_epochs`,
            `ssm_learning_rate`, `opt_config` and `dt_global`, as the flags of those names.
    """
    from ..pretext.masked_tokens import MaskedTokens

    source, data = loaded(warm_start), _preprocessing(dataset)
    settings = sequence_settings(
        dataset, model, warm_start=source, pretrain_steps=pretrain_steps, **settings
    )
    require(
        not settings.pop("pretrain_steps") or (data.special_tokens and model != "adatape"),
        "--pretrain-steps is for text or ListOps, with --model fnet, transformer or s5.",
    )
    keywords = _as_keywords(dataset, model, settings)
    fields = _model_defaults(model, data, pretrain_steps > 0) | _inherited_fields(model, source)
    network = functools.partial(
        build_model, model, MODELS[model], fields, model_args, source, vocabulary=data.vocabulary
    )
    outputs = output_width(dataset, keywords)
    algo = supervised_training(logdir, dataset, network(outputs=outputs), **keywords)
    if pretrain_steps:
        # A writer object would get both stages' curves, on one axis. A name gives a run to each.
        given = keywords.get("writer")
        listed = given if isinstance(given, list | tuple) else [given]
        pretext = MaskedTokens(
            algo.logdir and algo.logdir / "pretraining",
            dataset,
            model=network(outputs=None),
            steps=pretrain_steps,
            schedule=Schedule("cosine", warmup_steps=pretrain_steps // 10),
            patience=None,
            writer=[name for name in listed if isinstance(name, str)],
            **{name: keywords[name] for name in PRETRAINING_SHARES if name in keywords},
        )
        before_pretraining(algo.logdir)
        pretext.run()
        algo.warm_start(pretext)
    return algo
