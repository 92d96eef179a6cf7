"""From command-line flags and `config.json` to a dataclass, and back."""

import argparse
import ast
import contextlib
import dataclasses
import io
import json
import sys
import typing
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro

from trainalgo.algos import EarlyStopping, Schedule
from trainalgo.algos.engine.errors import ConfigError, listed, nearest, require
from trainalgo.data import DataError

CONFIG_FORMAT = 1
CONFIGS = Path(__file__).with_name("configs")
# They concern one invocation, and would do harm if a repeat inherited them.
NOT_RECORDED = (
    "logdir",
    "config",
    "max_time",
    "debug",
    "profile_steps",
    "on_change",
    "devices",
    "shard_parameters",
    "hosts",
)

PATHS = ("data", "test_data", "unlabelled", "warm_start", "from_run")

F = TypeVar("F")
FLAT = tyro.conf.OmitArgPrefixes


@dataclasses.dataclass(frozen=True)
class ScheduleFlags(Schedule):
    """How the learning rate moves over the run."""

    shape: Annotated[str, tyro.conf.arg(name="schedule")] = "cosine"
    """'constant', 'cosine', or factors such as 'constant * linear_warmup * rsqrt_decay'."""


# A cosine schedule does its best work at the end, so by default the budget is used up.
KEEP_THE_BEST = EarlyStopping(patience=None)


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


def _wanted(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return f"one of {', '.join(map(json.dumps, arguments))}"
    if origin is tuple:
        return 'a list of strings, each as on the command line, such as ["dropout=0.2"]'
    if origin is not None:
        return " or ".join(map(_wanted, arguments))
    return {int: "a whole number", float: "a number", str: "a string", bool: "true or false"}.get(
        kind, "null"
    )


def _overlay(flags: Any, values: Any, where: str) -> Any:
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
            changes[name] = _overlay(getattr(flags, name), value, f"{where}: {name}")
        else:
            wanted = _wanted(kinds[name])
            require(_fits(value, kinds[name]), f"{where}: {name} must be {wanted}, not {value!r}.")
            changes[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(flags, **changes)


def _find_config(name: str, papers: Collection[str]) -> Path:
    if Path(name).exists() or not papers or Path(name).stem != name:
        return Path(name)
    hint = nearest(name, papers)
    if (CONFIGS / f"{name}.json").exists():
        hint = "It belongs to another of the train- commands; their --help names it."
    require(name in papers, f"--config {name} is no file, nor a paper's settings. {hint}")
    return CONFIGS / f"{name}.json"


def _read_config(defaults: F, path: Path) -> F:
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
    return _overlay(defaults, values, str(path))


def read_arguments(kind: type[F], argv: list[str] | None, program: str, **options: Any) -> F:
    """`tyro.cli`, except that a value which a dataclass refuses is raised like any mistake."""
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(kind, args=argv, prog=program, **options)
    except SystemExit as stop:
        cause: BaseException | None = stop
        while cause := cause and cause.__context__:
            if isinstance(cause, ConfigError | DataError):
                complaint.truncate(0)
                raise cause from None
        raise
    finally:
        sys.stderr.write(complaint.getvalue())


def parse(
    defaults: F,
    argv: list[str] | None,
    program: str,
    papers: Collection[str] = (),
    follow: Mapping[str, Collection[str]] | None = None,
) -> F:
    """Flags win over the file named by `--config`, which wins over `defaults`.

    `papers` are the names of the installed settings that `--config` may give in place of a file.
    `follow` lists, for "model" and "optimizer", the settings that go back to their defaults when
    that flag overrides the file.
    """
    peek = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    for flag in ("--config", "--logdir", "--epochs", "--steps", "--model", "--optimizer"):
        peek.add_argument(flag)
    early, _ = peek.parse_known_args(argv)
    if not early.config and early.steps == "0" and Path(early.logdir or "", "config.json").exists():
        early.config = early.logdir  # evaluating a run needs none of its flags repeated
    base: Any = defaults
    if early.config:
        base = _read_config(defaults, _find_config(early.config, papers))
    # What the file says about the budget or the model's fields must not outlive a flag's change.
    if early.epochs or early.steps:
        base = dataclasses.replace(base, epochs=None, steps=None)
    for name, followers in [("model", ["model_args"]), *(follow or {}).items()]:
        if getattr(early, name) not in (None, getattr(base, name)):
            base = dataclasses.replace(base, **{n: getattr(defaults, n) for n in followers})
    flags: Any = read_arguments(type(defaults), argv, program, default=base)
    fields = {pair.partition("=")[0]: pair for pair in (*base.model_args, *flags.model_args)}
    return dataclasses.replace(flags, model_args=tuple(fields.values()))


def keyword_values(flag: str, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Reads NAME=VALUE pairs. A value is a literal where it can be, such as 256,256, or text."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.rpartition("=")  # a label may hold one, as <=50K does
        require(equals, f"{flag} takes NAME=VALUE pairs, such as dropout=0.2; got {pair!r}.")
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = {"null": None, "true": True, "false": False}.get(text, text)
        values[name] = tuple(value) if isinstance(value, list) else value
    return values


def with_full_paths(flags: F, built_in: Container[str]) -> F:
    """So that config.json repeats the run from any folder."""
    paths = {n: p for n, p in vars(flags).items() if n in PATHS and p and p not in built_in}
    full = {name: str(Path(path).expanduser().absolute()) for name, path in paths.items()}
    return dataclasses.replace(flags, **full)  # type: ignore[type-var]


def build_model(flags: Any, class_name: str, defaults: dict[str, Any], **fixed: Any) -> Any:
    """One of `trainalgo.models`, with the fields of `--model-args` in place of `defaults`."""
    from trainalgo import models

    kind = getattr(models, class_name)
    given = keyword_values("--model-args", flags.model_args)
    known = set(kind.__dataclass_fields__) - {*fixed, "parent", "name"}
    for name, value in given.items():
        require(name in known, f"{flags.model} has no field {name!r}. {nearest(name, known)}")
        if isinstance(getattr(kind, name, None), tuple) and isinstance(value, int):
            given[name] = (value,)
    return kind(**defaults | given | fixed)
