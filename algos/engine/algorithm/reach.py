"""Which of the user's code and variables belong to an algorithm's run."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

from trainalgo.data import Dataset

from ..tracing.bytecode import ATTRIBUTE, ITEM, read, read_loop
from ..tracing.frames import Locals, carried_names
from ..tracing.observers import is_observer
from ..tracing.user_code import UserCode, Variable, own_function
from .interface import PER_RUN, Algorithm, Budget
from .own_data import data_if_read

SETTINGS = (
    *("seed", "batch_size", "steps_per_epoch", "learning_rate", "weight_decay"),
    *("weight_decay_mask", "schedule", "groups", "optimization", "early_stopping"),
    *("model", "eval_model", "length_buckets", "side_batches"),
)
HOOKS = ("train_epoch", "evaluate", "epoch_metrics", "can_be_best")
# Attributes that the identity records in another way, or that are no settings at all.
NOT_SETTINGS = PER_RUN | frozenset(
    {"dataset", "memory", "params", "state", "rngs", "writer", "logdir", "traced_settings"}
    | {"run_records", "is_pretext", "decay_scope"}
    | {"_adapter", "_converted", "_optimizer_spec", "_stored"}
)


def own_attributes(algo: Algorithm) -> dict[str, Any]:
    """The public values that a subclass adds, on its class or on the instance."""
    values: dict[str, Any] = {}
    for kind in reversed(type(algo).__mro__):
        values |= {name: v for name, v in vars(kind).items() if not hasattr(v, "__get__")}
    return {
        name: value
        for name, value in (values | vars(algo)).items()
        if not name.startswith("_") and name not in NOT_SETTINGS and name not in SETTINGS
    }


@functools.cache
def _names_in(kind: type) -> frozenset[str]:
    codes = [getattr(member, "__code__", None) for member in vars(kind).values()]
    names = {name for code in codes if code for name in code.co_names}
    return frozenset({*names, *vars(kind), *getattr(kind, "__annotations__", ())})


def library_attributes(algo: Algorithm) -> dict[str, Any]:
    """Those of `own_attributes` that a built-in algorithm knows, such as its `temperature`."""
    kinds = [kind for kind in type(algo).__mro__ if kind.__module__.startswith("trainalgo")]
    known = frozenset().union(*map(_names_in, kinds))
    return {name: value for name, value in own_attributes(algo).items() if name in known}


class Reach:
    """The code of the algorithm, its settings and its callbacks, and all that this reads.

    Args:
        through_run: whether `run` was called, and not `fit` or `epoch_loop` directly.
        loops: the frames of a loop outside `run`.
        values: further ones to follow, by name, such as the arguments of `run`.
        without: methods that are not to be followed.

    Attributes:
        steering: the callbacks that can change the run, rather than only look at it.
    """

    def __init__(
        self,
        algo: Algorithm,
        through_run: bool,
        loops: list[FrameType],
        values: dict[str, Any],
        hashing: bool,
        without: tuple[str, ...] = (),
    ) -> None:
        self._algo = algo
        skipped = {*SETTINGS, *NOT_SETTINGS, *([] if through_run else ["run"])} - {"memory"}
        skipped |= {*without}
        code = self.code = UserCode(algo, skipped, hashing, Budget.of(algo).limit)
        # Code in the settings counts too, since traces cannot be compared across an upgrade.
        settings = [getattr(algo, name) for name in (*SETTINGS, "_optimizer_spec")]
        code.follow(*settings, *library_attributes(algo).values())
        for name, value in values.items():
            code.follow(value, name=name)
        for frame in loops:
            body = read_loop(frame.f_code, frame.f_lasti) or read(frame.f_code)
            code.follow_loop(body, frame.f_globals, Locals(frame), carried_names(frame))
        self.steering: list[Callable[..., Any]] = []
        for _ in algo.callbacks:  # a callback may steer through a variable that another reads
            shared = {id(algo), *code.touched, *map(id, self._arrays())}
            self.steering = [
                callback
                for callback in algo.callbacks
                if callback in self.steering or not is_observer(callback, shared)
            ]
            code.follow(*self.steering)
        for callback in self.steering:
            code.hold("a callback", callback)
        if self.steering:
            code.follow(self.steering, name="the callbacks")

    def _arrays(self) -> list[Any]:
        data = data_if_read(self._algo)
        splits = map(data.split, data) if data else ()
        return [data, *(array for split in splits for array in split.values())]

    def outer_variables(self) -> list[Variable]:
        """All that the code could change, besides attributes and local variables."""
        code, data = self.code, data_if_read(self._algo)
        found = [
            variable for variable in code.variables.values() if variable.root is not self._algo
        ]
        found += code.held
        for name, generator in code.generators.items():
            found.append(Variable(f"{name}'s generator", {0: generator}, ((ITEM, 0),)))
        ways = [steps[0] if steps else (ITEM, "") for steps in code.uses_of("dataset")]
        takes_arrays = any(kind == ITEM or key == "splits" for kind, key in ways)
        if isinstance(data, Dataset) and (takes_arrays or id(data) in code.touched):
            found.append(Variable("dataset.splits", data, ((ATTRIBUTE, "splits"),)))
        return found


def has_own_hooks(algo: Algorithm) -> bool:
    """Whether `fit` calls a method of the user's between its steps."""
    return any(own_function(getattr(algo, name)) for name in HOOKS)
