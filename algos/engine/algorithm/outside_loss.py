"""The user's code but for the loss, and whether that code could tell one loss from another."""

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import jax

from ..errors import listed
from ..tracing.bytecode import loop_operations, read
from ..tracing.introspection import is_code, is_own
from ..tracing.metric_reads import ReadsAll, assigned_names, bodies, keys_read, names_under
from ..tracing.user_code import UserCode, Variable, own_function
from .interface import Algorithm
from .reach import NOT_SETTINGS, SETTINGS, Reach

LOSSES = ("_loss", "phases")
BY_HAND = (*LOSSES, "loss", "get_grad_fn", "get_step_fn", "describe_step")
# What the engine changes as a run goes, and what a step gets as an input and not as a constant.
PROGRESS = {"epoch", "history", "history_rows", "best_epoch", "best_weights", "skipped_steps"}
INPUTS = {"params", "state", "algo_state", "rngs", "step", "learning_rate", "weight_decay"}


def code_from(algo: Algorithm, methods: tuple[str, ...], hashing: bool) -> UserCode:
    """A `UserCode` that starts from these `methods` alone, and not from all that override."""
    inherited = {name for kind in type(algo).__mro__ if not is_own(kind) for name in vars(kind)}
    skipped = {*inherited, *SETTINGS, *NOT_SETTINGS} - {*methods, "memory"}
    return UserCode(algo, skipped, hashing)


def _holders(variable: Variable) -> set[int]:
    """The ids of the variable's value and of the containers around it, if they can change."""
    steps = variable.steps
    values = (Variable("", variable.root, steps[: n + 1]).get() for n in range(len(steps)))
    fixed = (str, int, float, type(None), tuple, jax.Array, ModuleType, Algorithm)
    return {id(value) for value in values if not (isinstance(value, fixed) or is_code(value))}


class OutsideLoss:
    """What a `Reach` finds if it does not enter `_loss` or `phases`. The arguments are its own.

    Attributes:
        facts: those of that code, which must stay as they are when a metric is added.
        values: the names of all variables that hold no code, the loss's included.
        held: the names of objects without a variable, which a checkpoint tells by their order.
    """

    def __init__(
        self,
        algo: Algorithm,
        whole: Reach,
        through_run: bool,
        loops: list[FrameType],
        values: dict[str, Any],
    ) -> None:
        self._algo, self._reach = algo, whole
        self._loops = [(frame.f_code, frame.f_lasti) for frame in loops]
        if any(own_function(getattr(algo, name)) for name in LOSSES):
            self._reach = Reach(algo, through_run, loops, values, hashing=True, without=LOSSES)
        self.facts, variables = self._reach.code.facts(), whole.code.variables
        self.values = {name for name, variable in variables.items() if not is_code(variable.get())}
        self.held = [variable.name for variable in whole.code.held]
        self.held += sorted(name for name in self.values if re.search(r" \(\d+\)$", name))

    def _rows(self) -> Iterator[tuple[CodeType, str]]:
        """The functions that get a row of the history and may steer, and their argument for it."""
        chooser = own_function(self._algo.can_be_best) and self._algo.can_be_best
        takers: list[tuple[Any, int]] = [(callback, 1) for callback in self._reach.steering]
        for taker, position in takers + [(chooser, 0)] * bool(chooser):
            inner = taker
            while isinstance(inner, functools.partial):
                inner = inner.func
            function = own_function(inner if inspect.isroutine(inner) else type(inner).__call__)
            given = list(inspect.signature(taker).parameters.values())[position : position + 1]
            if not (function and given and given[0].kind < given[0].VAR_POSITIONAL):
                raise ReadsAll(getattr(inner, "__name__", type(inner).__name__))
            yield function.__code__, given[0].name

    def obstacle(self, added: list[str]) -> str | None:
        """Why the run may have gone otherwise with these metrics, though its traces are alike."""
        algo, host = self._algo, self._reach.code
        loss = code_from(algo, LOSSES, hashing=False)
        outside = [body for function in host.functions for body in bodies(function.__code__)]
        for code, offset in self._loops:
            outside += bodies(code, loop_operations(code, offset))
        inside = [body for function in loss.functions for body in bodies(function.__code__)]
        for function in (*host.functions, *loss.functions):
            if read(function.__code__).reflects:
                return f"{function.__name__}() looks up attributes by a name that it computes"
        if by_hand := names_under(("LOAD_ATTR",), outside) & {*BY_HAND}:
            return f"your code also calls {listed(sorted(by_hand))} outside the step"
        try:
            keys = keys_read(outside, self._rows())
        except ReadsAll as where:
            return f"{where}() takes the metrics as a whole, and not by fixed names"
        for name in added:
            if any(re.search(rf"(^|/){re.escape(name)}(_|$)", key) for key in keys):
                return f"your code looks up {name!r}"

        # A trace shows one branch of the loss. Under other values, an edit may lie in another.
        changing = (assigned_names(outside) | PROGRESS) - INPUTS - {*algo.traced_settings}
        words = {word for name in loss.variables for word in re.findall(r"\w+", name)}
        shared = {name for name in changing if name in words or loss.uses_of(name)}
        shared |= {name for name in assigned_names(inside) if host.uses_of(name)}
        touched = [v for v in host.variables.values() if id(v.get()) in host.touched]
        mutable = set(host.touched).union(*map(_holders, touched))
        shared |= {v.name for v in (*loss.variables.values(), *loss.held) if _holders(v) & mutable}
        if shared := shared | loss.generators.keys():
            return f"the loss uses {listed(sorted(shared))}, which the run may change"
        return None
