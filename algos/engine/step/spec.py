"""The description of a step: what is fixed when it is traced, and the numbers that are not."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from ..options import Group, Optimization, Rule, Schedule, check_count
from .state import Aux, Context
from .trees import Batch, Tree

LossFn = Callable[[Tree, Tree, Batch, Context], tuple[jax.Array, Aux]]
Objective = Callable[[Tree, Batch], tuple[jax.Array, Aux]]
Differentiate = Callable[[Objective, Tree, Batch, Context], tuple[tuple[jax.Array, Aux], Tree]]


@dataclass(frozen=True)
class Phase:
    """One part of an update. A step runs the phases in order.

    Attributes:
        name: labels its metrics and its entry in `optimizer_state`.
        loss: a function with the standard signature, `(params, state, batch, ctx)`.
        params: the parameters that it trains, as a `Group` pattern. Default: all.
        optimizer: as for `TrainingAlgo`. Default: the algorithm's.
        rate_factor: multiplies the algorithm's learning rate.
        repeats: its updates in one step, each on other rows. A step then draws that many batches,
            and a phase that does not repeat gets the first.
        every: it runs only in each step whose number, counted from 1, is a multiple of this.
    """

    name: str
    loss: LossFn
    params: Rule = "*"
    optimizer: Any = None
    rate_factor: float = 1.0
    repeats: int = 1
    every: int = 1

    def __post_init__(self) -> None:
        check_count("repeats", self.repeats)
        check_count("every", self.every)


def batches_per_step(phases: Iterable[Phase]) -> int:
    return max((phase.repeats for phase in phases), default=1)


@dataclass(frozen=True)
class StepSpec:
    """What a training step computes. Another spec needs another trace.

    Attributes:
        phases: the losses, each with the parameters that it trains.
        after_update: from `(params, state, aux, ctx)` after the last phase, the next `algo_state`.
        optimizer, schedule, groups, optimization, weight_decay_mask, decay_scope: as for
            `TrainingAlgo`.
        rate_function: an Optax schedule, which takes the place of `Hyper.learning_rate`.
        differentiate: replaces `jax.value_and_grad`, as `TrainingAlgo.differentiate` does.
        differentiating: opens a context around each loss whose gradient is taken, such as one that
            rematerialises the model's blocks.
    """

    phases: tuple[Phase, ...]
    after_update: Callable[[Tree, Tree, Aux, Context], Tree] | None = None
    optimizer: Any = None
    rate_function: Callable[[jax.Array], ArrayLike] | None = None
    schedule: Schedule = field(default_factory=Schedule)
    groups: tuple[Group, ...] = ()
    optimization: Optimization = field(default_factory=Optimization)
    weight_decay_mask: Tree = None
    decay_scope: Rule = "*"
    differentiate: Differentiate | None = None
    differentiating: Callable[[], AbstractContextManager[Any]] = nullcontext


class Hyper(NamedTuple):
    """The scalars that a step takes as inputs, so that changing them compiles nothing.

    Attributes:
        learning_rate, weight_decay: as for `TrainingAlgo`.
        plateau_scale: the factor by which plateaus have lowered the rate so far.
        total_steps: the length of a schedule that spans the budget.
    """

    learning_rate: ArrayLike = 1e-3
    weight_decay: ArrayLike = 0.0
    plateau_scale: ArrayLike = 1.0
    total_steps: ArrayLike = 0
