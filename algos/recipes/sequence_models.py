"""The sequence recipe's networks, sized for a laptop or shaped like those of a warm start."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

from trainalgo.data import SequencePreprocessing

from ..engine.errors import require
from .shared import Settings

if TYPE_CHECKING:
    from ..runs.trained_run import TrainedRun

ModelName = Literal["s5", "fnet", "transformer", "adatape"]
MODELS = {"s5": "S5", "fnet": "FNet", "transformer": "Transformer", "adatape": "AdaTape"}
ADATAPE_TOKENS = 16


def model_defaults(model: ModelName, data: SequencePreprocessing, pretrains: bool) -> Settings:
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


def inherited_fields(model: ModelName, source: TrainedRun | None) -> Settings:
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
    fields = inherited_fields(model, source) | model_args
    apart = model == "s5" and fields.get("paired", True) and not pretrains
    gaps = "timesteps" if model == "s5" else "channel"
    return {"pairs": "apart" if apart else "joined", "gaps": gaps}
