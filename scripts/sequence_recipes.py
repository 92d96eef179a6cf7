"""Each sequence model's fields and optimiser settings, sized for a laptop."""

import math
from typing import Any

from trainalgo.algos.engine.errors import require
from trainalgo.data import SequencePreprocessing

MODELS = {"s5": "S5", "fnet": "FNet", "transformer": "Transformer", "adatape": "AdaTape"}
_FNET = {"learning_rate": 2e-3, "weight_decay": 0.01, "adam_epsilon": 1e-6}
SETTINGS: dict[str, dict[str, float]] = {
    "s5": {"learning_rate": 1e-2, "weight_decay": 0.05, "adam_epsilon": 1e-8},
    "fnet": _FNET,
    "transformer": _FNET,
    "adatape": {"learning_rate": 2e-3, "weight_decay": 0.05, "adam_epsilon": 1e-8},
}
ADATAPE_TOKENS = 16


def inherited_fields(model: str, source: Any) -> dict[str, Any]:
    """The fields of the network in the run `source`, which a warm start takes as its defaults."""
    from trainalgo.algos.engine.adapters.sequence_inputs import unwrapped

    if source is None:
        return {}
    network = unwrapped(source.model)
    kinds = {kind: name for name, kind in MODELS.items()}
    found = kinds.get(type(network).__name__)
    require(
        found and isinstance(source.preprocessing, SequencePreprocessing),
        f"--warm-start {source.logdir} is not a run of train-sequence.",
    )
    if {found, model} == {"fnet", "transformer"}:  # they share all but their mixing
        return {name: getattr(network, name) for name in ("width", "depth", "expansion", "one_hot")}
    require(found == model, f"--warm-start {source.logdir} needs --model {found}.")
    own = ("parent", "name", "outputs", "vocabulary", "length")
    return {
        name: value
        for name, value in vars(network).items()
        if name in network.__dataclass_fields__ and name not in own
    }


def model_defaults(model: str, data: SequencePreprocessing, pretrains: bool) -> dict[str, Any]:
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
