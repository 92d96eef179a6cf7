"""The encoder and the method of `train-pretext`, for each kind of data."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from trainalgo.data import Dataset

from ..engine.errors import require
from ..engine.options import check_choice
from ..pretext import DEFAULT_ENCODER
from .shared import Settings, build_model

if TYPE_CHECKING:
    import flax.linen as nn

EncoderName = Literal["mlp", "resmlp", "cnn", "resnet", "vit", "dilated"]
ENCODERS: dict[str, tuple[str, Settings]] = {
    "mlp": ("MLP", DEFAULT_ENCODER),
    "resmlp": ("ResidualMLP", {"width": 192, "norm": "batch", "dropout": 0.0}),
    "cnn": ("CNN", {"channels": (32, 64, 128), "width": None, "dropout": 0.0}),
    "resnet": ("ResNet", {}),
    "vit": ("ViT", {}),
    "dilated": ("DilatedCNN", {"depth": 2, "last_width": 256, "reads": "changes", "pool": "both"}),
}
KINDS = {"cnn": "images", "resnet": "images", "vit": "images", "dilated": "series"}
SMALL_SIDE, PATCHES_A_SIDE, MOST_PATCHES, FRAMES_PER_SECOND = 40, 8, 64, 64


def default_encoder(dataset: Dataset, methods: Collection[object] = ()) -> EncoderName:
    """The encoder for the kind of data, unless one of the `methods` needs its own."""
    from ..views.defaults import kind_of

    names = {getattr(method, "__name__", method) for method in methods}
    if names & {"mae", "MAE"}:
        return "vit"
    if names & {"ts2vec", "TS2Vec"}:
        return "dilated"
    kind = kind_of(dataset)
    return "mlp" if kind == "table" else "cnn" if kind == "images" else "dilated"


def frame_for(dataset: Dataset) -> int | None:
    """For recordings, the samples from one spectrum to the next: a power of two near 16 ms."""
    rate = getattr(dataset.preprocessing, "sample_rate", None)
    return rate and 2 ** max(round(math.log2(rate / FRAMES_PER_SECOND)), 3)


def _sized(model: EncoderName, dataset: Dataset) -> Settings:
    """The fields that keep the cost of an encoder within bounds, for any size of row."""
    shape = dataset["train"]["features"].shape[1:]
    require(
        len(shape) in {"images": (2, 3), "series": (2,)}[KINDS[model]]
        and (model == "dilated" or not hasattr(dataset.preprocessing, "length")),
        f"The encoder {model}, which --model or --algo asks for, takes {KINDS[model]}. The data is "
        f"of another kind, with rows of shape {shape}. Choose another, or leave both flags out.",
    )
    if model == "vit":
        return {"patch_size": math.ceil(max(shape[:2]) / PATCHES_A_SIDE)}
    if model == "cnn":  # a narrow first stage for each doubling of the side
        halvings = max(math.ceil(math.log2(max(shape[:2]) / SMALL_SIDE)), 0)
        return {"channels": (16,) * halvings + ENCODERS[model][1]["channels"]}
    if model != "dilated":
        return {}
    if frame := frame_for(dataset):
        return {"patch_size": frame, "reads": "spectra"}
    return {"patch_size": 2 ** max(math.ceil(math.log2(shape[0] / MOST_PATCHES)), 0)}


def pretext_encoder(
    model: EncoderName | None = None,
    model_args: Settings | None = None,
    dataset: Dataset | None = None,
) -> nn.Module:
    """The encoder that `trainalgo train-pretext` would build, for `pretrain_and_compare`.

    `dataset` decides the default `model`, which is otherwise "mlp", and the size of any patches.
    """
    model = model or (default_encoder(dataset) if dataset else "mlp")
    check_choice("model", model, EncoderName)
    name, fields = ENCODERS[model]
    fields = fields | (_sized(model, dataset) if dataset and model in KINDS else {})
    return build_model(model, name, fields, model_args, outputs=None)
