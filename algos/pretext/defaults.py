"""The method, the budget and the optimiser that suit a kind of data and an encoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from trainalgo.data import Dataset
from trainalgo.models import DilatedCNN, ViT

from ..engine.adapters.sequence_inputs import unwrapped
from ..engine.options import Group, Schedule, check_count
from ..engine.step.optimizers import is_opaque
from ..pretrained.encoder import PretrainedEncoder, pretrained_in
from ..views.defaults import kind_of
from . import DEFAULT_METHODS, METHODS, WARMUP_STEPS
from .base import PretextTrainingAlgo
from .registry import Method
from .settings import declared
from .simclr import SimCLR

OF_CELLS = ("vime", "tabnet")  # they restore a table's cells, and take no views
SHORTEST_EPOCH, SHORTEST_EPOCH_OF_VIEWS, LONGEST_EPOCH, MOST_EPOCHS = 20, 50, 400, 200
IMAGE_STEPS, SERIES_PASSES = 1600, 10
# Rows with more features than this, and images with more pixels, get fewer steps.
WIDEST_AT_FULL_LENGTH, LARGEST_AT_FULL_LENGTH = 800, 32 * 32
DEFAULT_DECAY, ADAPTING_FACTOR, SIMCLR_TEMPERATURE = 0.1, 0.01, 0.2


def default_method(data: Dataset, model: Any) -> str:
    kind = kind_of(data, model)
    return DEFAULT_METHODS["images" if kind == "series" and not _suits("ts2vec", model) else kind]


def _suits(name: str, model: Any) -> bool:
    """Whether a method can train the encoder `model`, as far as its class tells."""
    needed = {"mae": (ViT,), "ts2vec": (DilatedCNN,)}.get(name, (object,))
    return isinstance(unwrapped(model), needed)


def all_methods(data: Dataset, model: Any) -> list[str]:
    """What "all" stands for: the methods that suit the encoder and the kind of data."""
    is_table = kind_of(data, model) == "table"
    return [name for name in METHODS if _suits(name, model) and (is_table or name not in OF_CELLS)]


def _budget(data: Dataset, model: Any) -> dict[str, Any]:
    """The rows of a batch, the most steps and the rate. They suit two cores."""
    kind, shape = kind_of(data, model), data["train"]["features"].shape[1:]
    if kind == "table":
        share = min(1, max(WIDEST_AT_FULL_LENGTH / math.prod(shape), 0.1))
        return {"batch_size": 256, "steps": int(8000 * share), "learning_rate": 5e-3}
    if kind == "series":
        steps = int(np.clip(SERIES_PASSES * len(data["train"]["features"]) // 16, 400, 3000))
        return {"batch_size": 16, "steps": steps, "learning_rate": 2e-3}
    if pretrained_in(model):
        steps = 100 if jax.default_backend() == "cpu" else 1000
        return {"batch_size": 32, "steps": steps, "learning_rate": 1e-3}
    share = min(1, max(math.sqrt(LARGEST_AT_FULL_LENGTH / math.prod(shape[:2])), 0.1))
    return {"batch_size": 128, "steps": int(IMAGE_STEPS * share), "learning_rate": 5e-3}


def _adapting_groups(encoder: PretrainedEncoder) -> list[Group]:
    """Only the last quarter of a published encoder learns, and slowly, so it forgets little."""
    layers = encoder.groups(1.0)
    first = len(layers) - max(len(layers) // 4, 1)
    return [
        *(Group(layer.match, frozen=True, name=layer.name) for layer in layers[:first]),
        Group("network/*", rate_factor=ADAPTING_FACTOR, name="adapted"),
    ]


def settings_for(
    method: Method, every: Sequence[Method], given: Mapping[str, Any], data: Dataset, model: Any
) -> dict[str, Any]:
    """The settings `given`, without those that only other methods take, and with defaults."""
    own = declared(method, PretextTrainingAlgo)
    foreign = {n for other in every for n in declared(other, PretextTrainingAlgo)} - set(own)
    settings = {name: value for name, value in given.items() if name not in foreign}
    usual, rows = _budget(data, model), len(data["train"]["features"])
    is_table = kind_of(data, model) == "table"
    settings.setdefault(
        "batch_size", usual["batch_size"] if is_table else max(min(usual["batch_size"], rows), 2)
    )
    check_count("batch_size", settings["batch_size"], least=2)
    if method is SimCLR and not is_table:
        settings.setdefault("temperature", SIMCLR_TEMPERATURE)
    if "epochs" not in settings:
        # Patience counts epochs, so unbounded epochs would stop tiny data at once, and huge never.
        shortest = SHORTEST_EPOCH if is_table else SHORTEST_EPOCH_OF_VIEWS
        epoch = int(np.clip(rows // settings["batch_size"], shortest, LONGEST_EPOCH))
        settings.setdefault("steps_per_epoch", epoch)
        settings.setdefault("steps", min(usual["steps"], MOST_EPOCHS * epoch))
    if not is_opaque(settings.get("optimizer")):
        settings.setdefault("learning_rate", usual["learning_rate"])
        settings.setdefault("schedule", Schedule("cosine", warmup_steps=warmup_for(data, model)))
        # Decay reaches only parameters under "pretext", which a method without heads may lack.
        has_scope = method.heads is not PretextTrainingAlgo.heads
        decays = has_scope and settings.get("optimizer") != "adam"
        settings.setdefault("weight_decay", DEFAULT_DECAY if decays else 0.0)
        if isinstance(model, PretrainedEncoder):
            settings.setdefault("groups", _adapting_groups(model))
    return settings


def warmup_for(data: Dataset, model: Any) -> int:
    is_table = kind_of(data, model) == "table"
    return WARMUP_STEPS if is_table else min(WARMUP_STEPS, _budget(data, model)["steps"] // 10)
