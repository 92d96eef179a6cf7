"""From command-line flags and `config.json` to a dataclass, and back."""

import argparse
import dataclasses
import json
import typing
from pathlib import Path
from typing import Any, TypeVar

import tyro

from trainalgo.algos.engine.errors import ConfigError, nearest, require

CONFIG_FORMAT = 1
# They concern one invocation, and would do harm if a repeat inherited them.
NOT_RECORDED = ("logdir", "config", "max_time", "debug", "on_change")

F = TypeVar("F")


def to_config(flags: Any) -> dict[str, Any]:
    recorded = dataclasses.asdict(
        flags, dict_factory=lambda items: {k: v for k, v in items if k not in NOT_RECORDED}
    )
    return {"format": CONFIG_FORMAT, **recorded}


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is not None:
        return any(_fits(value, option) for option in arguments)
    return type(value) is kind or (kind is float and type(value) is int)


def _overlay(flags: Any, values: Any, where: str) -> Any:
    require(isinstance(values, dict), f"{where} must be a JSON object.")
    kinds, changes = typing.get_type_hints(type(flags)), {}
    for name, value in values.items():
        require(name in kinds, f"{where} has an unknown setting {name!r}. {nearest(name, kinds)}")
        if dataclasses.is_dataclass(kinds[name]):
            changes[name] = _overlay(getattr(flags, name), value, f"{where}: {name}")
        else:
            expected = (
                getattr(kinds[name], "__name__", "") if type(kinds[name]) is type else kinds[name]
            )
            require(
                _fits(value, kinds[name]), f"{where}: {name} must be {expected}, not {value!r}."
            )
            changes[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(flags, **changes)


def _read_config(defaults: F, path: Path) -> F:
    path = path / "config.json" if path.is_dir() else path
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"--config {path} cannot be read as JSON: {error}.") from error
    version = values.pop("format", CONFIG_FORMAT) if isinstance(values, dict) else CONFIG_FORMAT
    require(
        isinstance(version, int) and version <= CONFIG_FORMAT,
        f"{path} has format {version}; this trainalgo reads up to {CONFIG_FORMAT}. Upgrade it.",
    )
    return _overlay(defaults, values, str(path))


def parse(defaults: F, argv: list[str] | None, program: str) -> F:
    """Flags win over the file named by `--config`, which wins over `defaults`."""
    peek = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    for flag in ("--config", "--epochs"):
        peek.add_argument(flag)
    early, _ = peek.parse_known_args(argv)
    if early.config:
        defaults = _read_config(defaults, Path(early.config))
        if early.epochs:  # or the file's steps would override the flag
            defaults = _overlay(defaults, {"steps": None}, early.config)
    return tyro.cli(type(defaults), args=argv, default=defaults, prog=program)


def keyword_values(flag: str, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Reads NAME=VALUE pairs. A value is JSON where it can be, such as [256,256], or else text."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.rpartition("=")  # a label may hold one, as <=50K does
        require(equals, f"{flag} takes NAME=VALUE pairs, such as dropout=0.2; got {pair!r}.")
        try:
            value = json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
        except ValueError:
            value = text
        values[name] = tuple(value) if isinstance(value, list) else value
    return values
