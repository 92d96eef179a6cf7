"""Upgrades for the config.json files of earlier releases. Each changes the settings in place."""

from typing import Any

REVISED_MODELS = ("resnet", "adatape", "fnet", "transformer", "isa", "unconditioned")
ALPHA = {"vime": "reconstruction_weight", "i_mix": "mixup"}


def _pin_revision(values: dict[str, Any]) -> None:
    """Names the architecture that release 0.1 built, where the default has changed since."""
    fields = values.get("model_args", [])
    if values.get("model") in REVISED_MODELS and isinstance(fields, list):
        values["model_args"] = ["revision=1", *fields]


def _rename_size(values: dict[str, Any]) -> None:
    """A video's `size` became `image_size`."""
    if isinstance(reading := values.get("reading"), dict) and "size" in reading:
        reading["image_size"] = reading.pop("size")


def _rename_alpha(values: dict[str, Any]) -> None:
    """The `alpha` of two pretext methods got a name of its own in each."""
    methods, pairs = values.get("algo"), values.get("algo_args")
    if not (isinstance(methods, list) and isinstance(pairs, list)):
        return
    names = [name for method, name in ALPHA.items() if method in methods or "all" in methods]
    values["algo_args"] = []
    for pair in pairs:
        old = names and isinstance(pair, str) and pair.partition("=")[0] == "alpha"
        values["algo_args"] += [n + pair.removeprefix("alpha") for n in names] if old else [pair]


def migrate(values: dict[str, Any], version: int, flags: object) -> None:
    """Brings a file of format `version` up to date, for the command that has `flags`."""
    if version <= 1:
        _pin_revision(values)
    if version <= 2:  # these renamings raised no format, and a hand-written file states none
        _rename_alpha(values)
        if hasattr(vars(flags)["reading"], "image_size"):
            _rename_size(values)
