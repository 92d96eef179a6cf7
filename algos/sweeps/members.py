"""The members of a sweep: their settings, their folders, and building each."""

import dis
import inspect
import itertools
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base import TrainingAlgo
from ..engine.algorithm.reach import own_attributes
from ..engine.algorithm.settings import PLAIN
from ..engine.errors import ConfigError, nearest, require
from ..engine.options import check_count
from ..engine.tracing.user_code import own_function


@dataclass
class Member:
    """One seed of one setting, and what became of it."""

    values: dict[str, Any]
    seed: int
    run: Any = None  # its run directory or, without one, the trained algorithm
    scores: dict[str, float] = field(default_factory=dict)  # of the epoch whose weights it kept
    error: str | None = None  # why it diverged, if it did

    @property
    def name(self) -> str:
        """The folder's name. It depends neither on the settings' order nor on the other members."""
        pairs = [*sorted(self.values.items()), ("seed", self.seed)]
        return ",".join(f"{name}={_spelt(value)}" for name, value in pairs)


def _spelt(value: Any) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0")  # so that 0 and 0.0 name one folder
    return re.sub(r"[^\w.+-]+", "_", str(value)).strip("_")


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_plain(name, item) for item in value)
    value = value.item() if getattr(value, "shape", None) == () else value
    require(
        isinstance(value, numbers.Real | str | None),
        f"{name} holds {value!r:.60}, but a sweep's values name its folders, so they are numbers, "
        f"strings or tuples. Sweep over names, and look the object up in build(..., {name}).",
    )
    return value


def list_members(seeds: int | Iterable[int], grid: Mapping[str, Any]) -> list[Member]:
    """A member for every combination, with the seeds of one setting next to each other."""
    require("seed" not in grid, "Pass the seeds as seeds=, such as seeds=3 or seeds=[4, 5].")
    require(
        "max_time" not in grid, "Give the algorithm execution=Execution(max_time=...) in build."
    )
    if not isinstance(seeds, Iterable):
        check_count("seeds", seeds)
        seeds = range(seeds)
    axes = {}
    for name, values in {**grid, "seeds": seeds}.items():
        require(
            isinstance(values, Iterable) and not isinstance(values, str | set | Mapping),
            f"{name} must list the values to try, as in {name}=[{values!r:.40}].",
        )
        axis = axes[name] = [_plain(name, value) for value in values]
        require(axis, f"{name} is empty. List the values to try.")
        require(
            len(set(axis)) == len({_spelt(value).casefold() for value in axis}) == len(axis),
            f"{name} repeats a value, or has two that would name one folder: {axis!r:.100}.",
        )
    for seed in axes["seeds"]:
        check_count("A seed", seed, least=0)
    combinations = itertools.product(*axes.values())
    return [Member(dict(zip(grid, values, strict=True)), seed) for *values, seed in combinations]


class Builder:
    """Calls the user's `build`, and assigns to the algorithm any value that it did not take."""

    def __init__(
        self,
        build: Callable[..., Any],
        members: list[Member],
        root: Path | None,
        passed: Collection[str],
    ) -> None:
        advice = "a function build(logdir, seed) that returns a new algorithm"
        require(callable(build), f"sweep takes {advice}; got a {type(build).__name__}.")
        signature = inspect.signature(build)
        self._build, self._members, self._root = build, members, root
        self._passed = [n for n in members[0].values if n in (*signature.parameters, *passed)]
        try:
            signature.bind(logdir=None, seed=0, **dict.fromkeys(self._passed))
        except TypeError as error:
            raise ConfigError(f"sweep takes {advice}, but this one cannot be: {error}.") from None
        self._traced: tuple[str, ...] | None = None
        self.one_program = True  # whether every swept setting is an input of the compiled step

    def __call__(self, member: Member) -> TrainingAlgo:
        logdir = self._root and self._root / member.name
        passed = {name: member.values[name] for name in self._passed}
        algo = self._build(logdir=logdir, seed=member.seed, **passed)
        require(
            isinstance(algo, TrainingAlgo) and not algo.step,
            f"build must return a new algorithm, not yet trained; got {algo!r:.80}.",
        )
        require(
            (algo.logdir, algo.seed) == (logdir, member.seed),
            "build must pass its logdir and seed on to the algorithm, as in "
            "MyAlgo(logdir, data, 128, model, seed=seed).",
        )
        assigned = [name for name in member.values if name not in passed]
        usual = {name: getattr(algo, name, None) for name in assigned}
        if self._traced is None:
            self._check_values(algo, assigned)
        for name in assigned:
            setattr(algo, name, member.values[name])
        if self._traced is None:
            self._traced = self._find_traceable(algo, member, usual)
        elif self._traced:
            algo.traced_settings = (*algo.traced_settings, *self._traced)
        return algo

    def advice_on(self, name: str) -> str:
        """What to tell the user about a setting that had no effect."""
        if name in self._passed:
            return "It was passed to build, so see that build and the algorithm use it."
        return (
            "If the constructor or build derives something from it, give build an argument "
            f"called {name}."
        )

    def _values(self, name: str) -> list[Any]:
        return list(dict.fromkeys(member.values[name] for member in self._members))

    def _check_values(self, algo: TrainingAlgo, names: list[str]) -> None:
        """Checks every swept value now, rather than each when its member's turn comes."""
        known = {*PLAIN, "optimizer", "patience", *own_attributes(algo)}
        known = {name for name in known if hasattr(type(algo), name) or name in vars(algo)}
        for name in names:
            require(
                name in known,
                f"{type(algo).__name__} has no setting {name!r}. {nearest(name, known)} To use it "
                f"yourself, give build an argument called {name}.",
            )
            usual = getattr(algo, name, None)
            for value in self._values(name):
                require(
                    not (isinstance(value, str) and type(usual) in (int, float)),
                    f"{name} is a number, but its values include the text {value!r}. If that is "
                    f"meant, give build an argument called {name}.",
                )
                setattr(algo, name, value)
            require(
                not _constructor_uses(type(algo), name),
                f"{type(algo).__name__}.__init__ uses {name}, which the sweep would assign only "
                f"afterwards. Give build an argument called {name}, and pass that on.",
            )

    def _find_traceable(
        self, algo: TrainingAlgo, member: Member, usual: dict[str, Any]
    ) -> tuple[str, ...]:
        """Makes swept numbers inputs of the step, unless the loss branches on them.

        A setting with one value is traced too, so that a member stays the same run if more join.
        """
        declared = algo.traced_settings
        for name, value in member.values.items():
            values, held = self._values(name), getattr(algo, name, None)
            if name in ("learning_rate", "weight_decay", *declared):
                continue
            before = algo.traced_settings
            kinds = set(map(type, values))
            default = usual.get(name, getattr(type(algo), name, None))
            fractions = float in kinds or isinstance(default, float)
            own = name not in PLAIN and isinstance(held, numbers.Real) and held == value
            if own and fractions and kinds <= {int, float}:
                algo.traced_settings = (*before, name)
                if _traces(algo):
                    continue
                algo.traced_settings = before
            self.one_program &= len(values) == 1
        return algo.traced_settings[len(declared) :]


def _constructor_uses(kind: type, name: str) -> bool:
    """Whether a user's `__init__` does more with the argument `name` than to store it."""
    for function in (own_function(vars(base).get("__init__")) for base in kind.__mro__):
        loads = 0
        for step in dis.get_instructions(function) if function else ():
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
                loads += names.count(name)
            if loads > 1 or (step.opname == "LOAD_ATTR" and name in names):
                return True
    return False


def _traces(algo: TrainingAlgo) -> bool:
    try:
        algo.controls().trace(*algo.default_splits()[:1])
    except Exception:  # if tracing the number is not the cause, the run raises this again
        return False
    return True
