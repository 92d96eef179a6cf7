"""Train many seeds and settings on one compilation, or find a learning rate."""

import argparse
import contextlib
import dataclasses
import functools
import io
import shlex
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trainalgo import algos
from trainalgo.algos import DivergenceError
from trainalgo.algos.engine.errors import listed, nearest, require
from trainalgo.algos.engine.progress import column_name, direction
from trainalgo.algos.engine.storage.locations import local_path
from trainalgo.algos.runs.result_files import check_replaceable, replacing
from trainalgo.algos.user_files import load_from_file
from trainalgo.data import Dataset
from trainalgo.scripts import train_sequence, train_slot_video, train_supervised
from trainalgo.scripts._shared.command import Command
from trainalgo.scripts._shared.config import with_settings
from trainalgo.scripts._shared.flags import SingleRunFlags
from trainalgo.scripts._shared.parsing import keyword_values
from trainalgo.scripts._shared.process import as_script, new_logdir, prepare_process

if TYPE_CHECKING:
    import pandas as pd

COMMANDS: dict[str, Command[Any, Any]] = {
    "train-supervised": train_supervised.COMMAND,
    "train-sequence": train_sequence.COMMAND,
    "train-slot-video": train_slot_video.COMMAND,
}
DEFAULT_COMMAND = "train-supervised"
# Flags that cannot be swept: they decide the data, which is read once, or are the sweep's own.
FIXED = (
    *("data", "test_data", "target", "data_seed", "warm_start", "pretrained"),
    *("logdir", "config", "model", "writer", "folds", "report"),
)
GROUPS = ("schedule", "optimization", "early_stopping")
LOSS_SETTINGS = ("label_smoothing", "sigmoid", "class_weights", "auxiliary_weight", "l2_penalty")
EXAMPLE = "trainalgo sweep train-supervised --seeds 3 --over learning-rate=1e-3,1e-2 --epochs 20"


def read_flags(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    """The sweep's own flags, and those that are left for the command."""
    parser = argparse.ArgumentParser(
        "trainalgo sweep",
        description=f"{__doc__} The same command on the same --logdir resumes it.",
        epilog=f"Any other flag goes to the command, as in: {EXAMPLE}",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "command",
        nargs="?",
        default=DEFAULT_COMMAND,
        help=f"{', '.join(COMMANDS)}, or FILE.py:FUNCTION for your own build(logdir, seed). "
        "It comes first. Default: %(default)s.",
    )
    add(
        "--over",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME=A,B",
        help="A training flag, model.FIELD, or a setting of your algorithm, and its values.",
    )
    add("--seeds", type=int, default=3, help="How many, from --seed on. Default: 3.")
    add("--at-once", type=int, help="Runs in one vmapped step. Default: 1 on a CPU.")
    add("--logdir", help="The folder for the runs. Default: a new one under runs/.")
    add("--range-test", metavar="PICTURE", help="Only plot the loss against a rising rate.")
    arguments = sys.argv[1:] if argv is None else argv
    # With no command given, argparse would take the value of an unknown flag for the command.
    if arguments[:1] and arguments[0].startswith("-"):
        arguments = [DEFAULT_COMMAND, *arguments]
    return parser.parse_known_args(arguments)


def read_grid(pairs: list[str]) -> dict[str, list[Any]]:
    grid = {}
    for pair in pairs:
        name, _, values = pair.partition("=")
        name = name.replace("-", "_")
        require(name and values, f"--over takes NAME=A,B, such as mixup=0,0.2; got {pair!r}.")
        require(name not in grid, f"--over names {name} twice. List its values once.")
        # A value may hold commas within brackets, as in model.hidden=(64,64),(128,)
        parsed = keyword_values("--over", (f"values=[{values}]",))["values"]
        words = (keyword_values("--over", (f"v={word}",))["v"] for word in values.split(","))
        grid[name] = list(parsed if isinstance(parsed, tuple) else words)
    return grid


def own_function(command: str) -> Callable[..., "algos.TrainingAlgo"]:
    file, _, name = command.rpartition(":")
    require(
        file.endswith(".py"),
        f"A sweep cannot run {command!r}. {nearest(command, COMMANDS)} For a pretext method or "
        "your own algorithm, name a function that builds it, as in my_run.py:build.",
    )
    sys.path.insert(0, str(Path(file).absolute().parent))  # for imports inside the function
    found = load_from_file(file, name, "function", f"_sweep_{Path(file).stem}")
    return cast(Callable[..., "algos.TrainingAlgo"], found)


def with_trackers(
    build: Callable[..., "algos.TrainingAlgo"], names: list[str]
) -> Callable[..., "algos.TrainingAlgo"]:
    """`build`, whose algorithms also log to the trackers `names`."""

    @functools.wraps(build)
    def tracked(**arguments: Any) -> "algos.TrainingAlgo":
        if isinstance(algo := build(**arguments), algos.TrainingAlgo):
            algo.writer = [algo.writer, *names]
        return algo

    return tracked if names else build


class SweptCommand:
    """A training command as the `build` of a sweep. Each member's config.json repeats it alone."""

    def __init__(
        self, name: str, arguments: list[str], grid: dict[str, list[Any]], logdir: str | None
    ) -> None:
        self._command, self._logdir = COMMANDS[name], logdir
        self.flags: SingleRunFlags = self._command.read_flags(arguments)
        require(not self.flags.hosts.several, "A sweep runs on one host. Start one process for it.")
        if isinstance(self.flags, train_supervised.Flags):
            require(
                self.flags.folds is None,
                "A sweep takes no --folds: its best score would flatter the setting that it chose. "
                "Sweep first, then give that member's --config and --folds to train-supervised.",
            )
            self.flags = dataclasses.replace(self.flags, report=False)
        # The group and field of each nested flag, by the name that the command line gives it.
        self._places = {
            "schedule" if field == "shape" else field: (group, field)
            for group in GROUPS
            for field in vars(getattr(self.flags, group))
        }
        plain = {n for n, v in vars(self.flags).items() if not dataclasses.is_dataclass(v)}
        plain = plain - {"seed"} | self._places.keys()
        for setting, values in grid.items():
            require(setting != "seed", "Choose the seeds with --seeds COUNT and --seed FIRST.")
            require(setting not in FIXED, f"{setting} must be the same throughout a sweep.")
            require(
                setting in plain or setting.startswith("model."),
                f"A sweep of {name} cannot vary {setting!r}. {nearest(setting, plain - {*FIXED})}",
            )
            for value in values:
                self._flags_with({setting: value})
        self._built: dict[int, SingleRunFlags] = {}
        self._defaults: dict[str, list[Any]] = {}

    def _flags_with(self, values: dict[str, Any]) -> SingleRunFlags:
        fields = {n.removeprefix("model."): v for n, v in values.items() if n.startswith("model.")}
        nested: dict[str, Any] = {}
        own = {n: v for n, v in values.items() if not n.startswith("model.")}
        for name in own.keys() & self._places.keys():
            group, field = self._places[name]
            nested.setdefault(group, {})[field] = own.pop(name)
        added = [*self.flags.model_args, *(f"{n}={v!r}" for n, v in fields.items())]
        return with_settings(self.flags, own | nested | {"model_args": added}, "--over")

    @functools.cached_property
    def dataset(self) -> Dataset:
        # An earlier member says which model and encoding a resumed sweep has.
        earlier = local_path(self._logdir).glob("*seed=*/config.json") if self._logdir else ()
        first = min((str(config.parent) for config in earlier), default=None)
        loaded, dataset = self._command.load(dataclasses.replace(self.flags, logdir=first))
        settled = {name: getattr(loaded, name) for name in ("data_seed", "model", "pretrained")}
        self.flags = dataclasses.replace(self.flags, **settled)
        return dataset

    def build(self, logdir: Path | None, seed: int, **values: Any) -> "algos.TrainingAlgo":
        dataset = self.dataset
        given = self._flags_with(values | {"seed": seed})
        # A default may follow a swept flag, and the member must be what the command trains alone.
        with contextlib.redirect_stdout(io.StringIO()):  # `load` has already printed the notes
            flags = self._command.with_defaults(given, dataset)
        for name in (name for name, value in vars(given).items() if value is None):
            self._defaults.setdefault(name, []).append(getattr(flags, name))
        algo = self._command.build(flags, dataset, str(logdir) if logdir else None)
        self._built[id(algo)] = flags
        return algo

    def note_differing_defaults(self) -> None:
        for name, values in self._defaults.items():
            if len(set(values)) > 1:
                print(
                    f"The default of {name} follows the swept flags, and was "
                    f"{listed(dict.fromkeys(map(str, values)))}. "
                    f"Give --{name.replace('_', '-')} to hold it."
                )

    def finish(self, algo: "algos.TrainingAlgo") -> None:
        with contextlib.redirect_stdout(io.StringIO()):  # test scores must not guide a choice
            self._command.finish(self._built.pop(id(algo)), algo)


def find_rate(algo: "algos.TrainingAlgo", picture: str) -> None:
    require(
        Path(picture).suffix in (".png", ".pdf", ".svg") and Path(picture).parent.is_dir(),
        f"--range-test takes a .png, .pdf or .svg file in a folder that exists; got {picture!r}.",
    )
    check_replaceable(Path(picture))
    found = algo.find_learning_rate()
    print(f"Suggested learning rate: {found.suggestion:.2g}", flush=True)
    with replacing(Path(picture)) as partial:
        found.plot().savefig(partial)
    print(f"The plot is in {picture}")


def comparable(
    watched: tuple[str, str], swept: Iterable[str], table: "pd.DataFrame"
) -> tuple[str, str]:
    """The metric to rank by and its mode: not a loss that each setting defines in its own way."""
    changing = [name for name in swept if name in LOSS_SETTINGS]
    if changing and column_name(watched[0]).endswith("/loss") and "validation/accuracy" in table:
        print(f"Ranked by accuracy, since the loss itself depends on {listed(changing)}.")
        return "validation/accuracy", "max"
    return watched


def show(table: "pd.DataFrame", metric: str, mode: str) -> None:
    """Prints three scores for each setting, best first if the table has `metric`."""
    held_out = [name for name in table.columns if name.startswith("validation/")]
    names = [
        name for name in held_out or table.columns if "/" in name and not name.endswith("_std")
    ]
    if (column := column_name(metric)) in table:
        table = table.sort_values(column, ascending=direction(column, mode) < 0)
        names = [column, *(name for name in names if name != column)]
    shown = table[["seeds", "diverged"]].copy()
    for place, name in enumerate(names[:3]):
        pairs = zip(table[name], table[f"{name}_std"], table["seeds"], strict=True)
        cells = [f"{m:.4f}" + f" +- {s:.4f}" * (n > 1) if n else "-" for m, s, n in pairs]
        shown.insert(place, name, cells)
    has_settings = any(table.index.names)
    shown = shown.reset_index(drop=not has_settings)
    print(shown.to_string(index=False, float_format="{:g}".format))


def main(argv: list[str] | None = None) -> None:
    with as_script():
        flags, rest = read_flags(argv)
        grid, hooks = read_grid(flags.over), {}
        require(flags.seeds > 0, f"--seeds must be 1 or more; got {flags.seeds}.")
        require(not (flags.range_test and grid), "--range-test takes no --over.")
        command = None
        name, first_seed, watched = flags.command, 0, ("validation/loss", "auto")
        if flags.command in COMMANDS:
            command = SweptCommand(flags.command, rest, grid, flags.logdir)
            prepare_process()
            build, hooks = command.build, {"after": command.finish, "passed": list(grid)}
            name, first_seed = command.flags.data, command.flags.seed
            watched = (command.flags.early_stopping.metric, command.flags.early_stopping.mode)
        else:
            prepare_process()
            seeding = argparse.ArgumentParser("trainalgo sweep", allow_abbrev=False)
            seeding.add_argument("--seed", type=int, default=0)
            seeding.add_argument("--writer", nargs="+", default=[])
            given, rest = seeding.parse_known_args(rest)
            build = with_trackers(own_function(flags.command), given.writer)
            first_seed = given.seed
            require(not rest, f"{' '.join(rest)} has no meaning for {flags.command}. Use --over.")
        if flags.range_test:
            return find_rate(build(logdir=None, seed=first_seed), flags.range_test)

        from trainalgo.algos.sweeps.run import Sweep

        logdir = flags.logdir or new_logdir(name)
        seeds = range(first_seed, first_seed + flags.seeds)
        sweep = Sweep(build, logdir, seeds, flags.at_once, grid, **hooks)  # type: ignore[arg-type]
        if flags.logdir is None:
            print(f"To resume this sweep, add --logdir {logdir}", flush=True)
        table = sweep.run()
        show(table, *comparable(watched, grid, table))
        print(f"Next: trainalgo runs {shlex.quote(logdir)}")
        if command:
            command.note_differing_defaults()
        print(f"Results are in {logdir}")
        if not table["seeds"].any():
            raise DivergenceError("Every run diverged. Lower the learning rate.")


if __name__ == "__main__":
    main()
