"""`config.json`: a command's flags as a file that repeats the run."""

import dataclasses
import json
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from trainalgo.algos import ConfigError
from trainalgo.algos.engine.errors import listed, nearest, require
from trainalgo.algos.engine.storage.locations import is_url, local_path, open_file

from .flags import CommonFlags

CONFIG_FORMAT = 2
CONFIGS = Path(__file__).parents[1] / "configs"
# These flags concern one invocation, and would do harm if a repeat inherited them.
NOT_RECORDED = (
    *("logdir", "config", "max_time", "debug", "profile_steps", "on_change", "restart"),
    *("devices", "shard_parameters", "hosts", "writer", "report"),
)
REVISED_MODELS = ("resnet", "adatape", "fnet", "transformer", "isa", "unconditioned")
ALPHA_NAMES = {"vime": "reconstruction_weight", "i_mix": "mixup"}  # by pretext method
JSON_TYPES = {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}

F = TypeVar("F", bound=CommonFlags)


def to_config(flags: CommonFlags) -> dict[str, Any]:
    recorded = dataclasses.asdict(
        flags, dict_factory=lambda items: {k: v for k, v in items if k not in NOT_RECORDED}
    )
    return {"format": CONFIG_FORMAT, **recorded}


def _fits(value: object, kind: object) -> bool:
    """Whether a JSON value suits a flag's type. A list is a tuple, and true is no number."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is not None:
        return any(_fits(value, option) for option in arguments)
    return type(value) is kind or (kind is float and type(value) is int)


def _wanted(kind: Any) -> str:
    """A flag's type in JSON's words."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return f"one of {', '.join(map(json.dumps, arguments))}"
    if origin is tuple:
        return 'a list of strings, each as on the command line, such as ["dropout=0.2"]'
    if origin is not None:
        return " or ".join(map(_wanted, arguments))
    return JSON_TYPES.get(kind, "null")


def with_settings(flags: F, values: Any, where: str) -> F:
    """`flags` with the nested JSON `values`, checked. Errors name `where` as their origin."""
    kinds, changes = typing.get_type_hints(type(flags)), {}
    require(
        isinstance(values, dict), f"{where} must be a JSON object, with any of: {listed(kinds)}."
    )
    for name, value in values.items():
        if name not in kinds:
            homes = [
                g for g, kind in kinds.items() if name in getattr(kind, "__dataclass_fields__", ())
            ]
            hint = f"It belongs inside {homes[0]!r}." if homes else nearest(name, kinds)
            raise ConfigError(f"{where} has an unknown setting {name!r}. {hint}")
        if dataclasses.is_dataclass(kinds[name]):
            changes[name] = with_settings(getattr(flags, name), value, f"{where}: {name}")
        else:
            wanted = _wanted(kinds[name])
            require(_fits(value, kinds[name]), f"{where}: {name} must be {wanted}, not {value!r}.")
            changes[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(flags, **changes)


def find_config(name: str, papers: Collection[str]) -> Path:
    """The path that `--config` means: a file, a URL, or the installed settings of a paper."""
    if is_url(name):
        place = local_path(name)
        file = open_file(place if name.endswith(".json") else place / "config.json")
        require(file.exists(), f"--config {name} is neither a JSON file nor a command's run.")
        return file
    if Path(name).exists() or not papers or Path(name).stem != name:
        return Path(name)
    hint = nearest(name, papers)
    if (CONFIGS / f"{name}.json").exists():
        hint = "It belongs to another of the train- commands; their --help names it."
    require(name in papers, f"--config {name} is no file, nor a paper's settings. {hint}")
    return CONFIGS / f"{name}.json"


def read_config(defaults: F, path: Path) -> F:
    """`defaults`, with the settings of a file or of a run directory."""
    path = path / "config.json" if path.is_dir() else path
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"--config {path} cannot be read as JSON: {error}.") from error
    version = values.pop("format", CONFIG_FORMAT) if isinstance(values, dict) else CONFIG_FORMAT
    require(
        isinstance(version, int) and version <= CONFIG_FORMAT,
        f"{path} has format {version!r}; this trainalgo reads up to {CONFIG_FORMAT}. Upgrade it.",
    )
    if isinstance(values, dict):
        _upgrade(values, version, defaults)
    return with_settings(defaults, values, str(path))


def _upgrade(values: dict[str, Any], version: int, flags: CommonFlags) -> None:
    """Brings settings of format `version` up to date, in place, for the command with `flags`."""
    # Format 1 is release 0.1, whose architecture must be named where the default has changed since.
    fields = values.get("model_args", [])
    if version <= 1 and values.get("model") in REVISED_MODELS and isinstance(fields, list):
        values["model_args"] = ["revision=1", *fields]

    # The changes below raised no format number, so they apply to every file.
    reading, takes_size = values.get("reading"), hasattr(vars(flags)["reading"], "image_size")
    if takes_size and isinstance(reading, dict) and "size" in reading:
        reading["image_size"] = reading.pop("size")

    if values.get("from_run") and "view_args" not in values:  # these recorded unused defaults
        for name in ("model", "batch_size", "schedule"):
            values.pop(name, None)

    methods, pairs = values.get("algo"), values.get("algo_args")
    if isinstance(methods, list) and isinstance(pairs, list):
        names = [n for method, n in ALPHA_NAMES.items() if method in methods or "all" in methods]
        values["algo_args"] = upgraded = []
        for pair in pairs:
            is_alpha = names and isinstance(pair, str) and pair.partition("=")[0] == "alpha"
            upgraded += [n + pair.removeprefix("alpha") for n in names] if is_alpha else [pair]
