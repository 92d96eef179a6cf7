"""`--help`: the flags that most people need first, and the rest in groups."""

import ast
import dataclasses
import inspect
import itertools
import shutil
import textwrap
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

FIRST, TRAINING = "Start here", "The model and its training"
# The heading of a command's own flag, or of all the flags in one of its fields.
GROUPS = {
    "The data": (
        *("reading", "data", "test_data", "target", "data_seed", "unlabelled", "new_rows"),
        *("random_crop", "random_flip", "views", "view_args", "mixup"),
    ),
    TRAINING: (),
    "The optimiser": ("optimizer", "learning_rate", "weight_decay", "adam_epsilon", "optimization"),
    "The schedule": ("schedule", "warmup_epochs", "halving_steps"),
    "Early stopping": ("early_stopping",),
    "Saving and logging": ("logdir", "config", "writer", "report", "pictures", "checkpoints"),
    "Devices and speed": ("execution",),
    "Several hosts": ("hosts",),
}
METAVARS = {int: "N", float: "X", str: "TEXT"}
COLUMN, WIDEST = 30, 110


class Flag(NamedTuple):
    name: str  # as it is typed
    field: str  # of the command's own flags, which may hold a group of them
    usage: str
    text: str


def _docstrings(kind: type) -> dict[str, str]:
    """The string that follows each field of a dataclass, or of its parents."""
    found = {}
    for parent in filter(dataclasses.is_dataclass, reversed(kind.__mro__)):
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(parent))).body[0]
        for field, after in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return found


def _metavar(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Literal:
        return "|".join(map(str, arguments))
    if origin is tuple:
        return " ".join("..." if part is ... else _metavar(part) for part in arguments)
    if origin is not None:
        return "|".join(_metavar(part) for part in arguments if part is not type(None))
    return METAVARS.get(hint, "")


def _flags(kind: type, defaults: Any, prefix: str = "", within: str = "") -> Iterator[Flag]:
    """As tyro spells them: a group's flags have its name as a prefix, unless it is marked flat."""
    docs, plain = _docstrings(kind), typing.get_type_hints(kind)
    marked = typing.get_type_hints(kind, include_extras=True)
    for field in dataclasses.fields(kind):
        hint, marks = plain[field.name], getattr(marked[field.name], "__metadata__", ())
        default = getattr(defaults, field.name, field.default)
        if dataclasses.is_dataclass(hint):
            yield from _flags(hint, default, "" if marks else f"{field.name}.", field.name)  # type: ignore[arg-type]
            continue
        name = (getattr(marks[0], "name", None) if marks else None) or field.name
        name, text = f"--{prefix}{name}".replace("_", "-"), docs.get(field.name, "")
        usage = f"{name} {_metavar(hint)}".strip()
        if "Positional" in str(marks):
            usage = field.name.upper()
        if default is True:
            usage = f"{name}, --no-{name[2:]}"
        elif default is dataclasses.MISSING:
            text += " Required."
        elif default not in (None, ()) and default is not False and "default" not in text.lower():
            text += f" Default: {default}."
        yield Flag(name, within or field.name, usage, text)


def _heading(flag: Flag, first: Sequence[str]) -> str:
    if flag.name in first or (not first and flag.field != "reading"):
        return FIRST
    return next((title for title, fields in GROUPS.items() if flag.field in fields), TRAINING)


def help_page(kind: type, defaults: Any, program: str) -> str:
    """For a dataclass of flags. Its `FIRST` names those that lead; by default, all of its own."""
    width = min(max(shutil.get_terminal_size().columns, 60), WIDEST)
    first = getattr(kind, "FIRST", "").split()
    flags = sorted(_flags(kind, defaults), key=lambda f: [*first, f.name].index(f.name))
    lines = [f"usage: {program} [FLAGS]", "", inspect.getdoc(kind) or ""]
    for title in (FIRST, *GROUPS):
        own = [flag for flag in flags if _heading(flag, first) == title]
        lines += ["", f"{title}:"] * bool(own)
        for flag in own:
            start = f"  {flag.usage}  ".ljust(COLUMN)
            if len(start) > COLUMN:
                lines, start = [*lines, start.rstrip()], " " * COLUMN
            indents: Any = {"initial_indent": start, "subsequent_indent": " " * COLUMN}
            lines += textwrap.wrap(flag.text, width, break_on_hyphens=False, **indents)
    return "\n".join(lines)
