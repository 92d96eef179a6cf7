"""From the command line and a config.json to a dataclass of flags."""

import argparse
import ast
import contextlib
import dataclasses
import io
import sys
from collections.abc import Collection, Container, Mapping
from pathlib import Path
from typing import Any, TypeVar

import tyro

from trainalgo.algos import ConfigError
from trainalgo.algos.engine.errors import require
from trainalgo.algos.engine.storage.locations import is_url, local_path, open_file
from trainalgo.data import DataError

from .config import find_config, read_config
from .flags import CommonFlags
from .help_page import help_page

PATHS = ("data", "test_data", "unlabelled", "warm_start", "from_run")

T = TypeVar("T")
F = TypeVar("F", bound=CommonFlags)


def read_arguments(kind: type[T], argv: list[str] | None, program: str, **options: Any) -> T:
    """`tyro.cli`, except that a dataclass's own error is raised, in place of a usage message."""
    if {"-h", "--help"} & {*(sys.argv[1:] if argv is None else argv)}:
        print(help_page(kind, options.get("default"), program))
        sys.exit(0)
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
    `follow` lists, for a flag such as "model", the settings that go back to their defaults when
    that flag overrides the file.
    """
    peek = argparse.ArgumentParser(program, add_help=False, allow_abbrev=False)
    for name in {"config", "logdir", "epochs", "steps", "model", *(follow or ())}:
        peek.add_argument(f"--{name}")
    early, _ = peek.parse_known_args(argv)
    only_evaluates = early.logdir and early.steps == "0" and not early.config
    if only_evaluates and open_file(local_path(early.logdir) / "config.json").exists():
        early.config = early.logdir  # evaluating a run needs none of its flags repeated
    base = defaults
    if early.config:
        base = read_config(defaults, find_config(early.config, papers))
    # A flag for the budget or the model also discards the file's settings that went with the old.
    if early.epochs or early.steps:
        base = dataclasses.replace(base, epochs=None, steps=None)
    for name, followers in [("model", ["model_args"]), *(follow or {}).items()]:
        if getattr(early, name) not in (None, getattr(base, name)):
            base = dataclasses.replace(base, **{n: getattr(defaults, n) for n in followers})
    flags = read_arguments(type(defaults), argv, program, default=base)
    fields = {pair.partition("=")[0]: pair for pair in (*base.model_args, *flags.model_args)}
    return dataclasses.replace(flags, model_args=tuple(fields.values()))


def keyword_values(flag: str, pairs: tuple[str, ...]) -> dict[str, Any]:
    """Reads NAME=VALUE pairs. A value is a literal where it can be, such as 256,256, or text."""
    values = {}
    for pair in pairs:
        name, equals, text = pair.rpartition("=")  # a label may hold "=", as <=50K does
        require(equals, f"{flag} takes NAME=VALUE pairs, such as dropout=0.2; got {pair!r}.")
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = {"null": None, "true": True, "false": False}.get(text, text)
        values[name] = tuple(value) if isinstance(value, list) else value
    return values


def with_full_paths(flags: F, built_in: Container[str]) -> F:
    """Makes the paths absolute, so that config.json repeats the run from any folder."""
    full: dict[str, Any] = {
        name: path if is_url(path) else str(Path(path).expanduser().absolute())
        for name, path in vars(flags).items()
        if name in PATHS and path and path not in built_in
    }
    return dataclasses.replace(flags, **full)
