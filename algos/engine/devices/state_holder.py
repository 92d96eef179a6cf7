"""Holds the training state between steps, and keeps donation away from the user's arrays."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ..algorithm.interface import Algorithm, overridden
from ..algorithm.step_spec import spec_of
from ..errors import require
from ..step.optimizer_checks import check_effective, check_groups
from ..step.optimizers import by_phase, init_optimizer, make_updaters
from ..step.state import TrainState, fold_name
from ..step.transformations import has_evaluation_weights
from ..step.trees import Tree, as_arrays, conform, copy_tree, new_containers, shapes, thaw
from ..tracing.programs import ProgramCache
from .placement import Placement, placement_for

# Marks a field that is made on first use: its hook may read what a subclass's __init__ sets last.
UNSET: Any = object()
Weights = tuple[Tree, Tree]
PREFETCH_THREAD = "trainalgo-prefetch"


def refuse_in_prefetch() -> None:
    require(
        not threading.current_thread().name.startswith(PREFETCH_THREAD),
        "The function that yields the data uses the algorithm's weights, but it runs ahead of "
        "training, so it would see those of no particular step. In run(), make each epoch's rows "
        "from self.params and assign them to self.dataset before train_epoch().",
    )


def _placed_optimizer_state(algo: Algorithm, params: Tree, placement: Placement) -> Tree:
    return placement.weights(init_optimizer(spec_of(algo), params))


class StateHolder:
    """The current `TrainState`. A step donates its buffers, so they are copied first if shared.

    Attributes:
        step: the host's copy of the step, so that reading it never waits for the device.
        weights_given: whether the weights came from the user rather than from the seed.
        chosen: the optimiser settings that the user set, and that must therefore have an effect.
    """

    def __init__(self, algo: Algorithm) -> None:
        self._algo, self._programs = algo, ProgramCache(algo, lambda: ())
        zero = jax.device_put(np.int32(0))
        self._train = TrainState(zero, {}, {}, {}, UNSET, UNSET, None, zero, zero)
        self._outdated_optimizer_state: Tree = None
        self._keep_groups = self._optimizer_averages = False
        self._shared = True  # whether anyone else may hold, or have edited, the state
        self._placed: Placement | None = None
        self.step, self.weights_given = 0, False
        self.chosen: set[str] = set()

    @property
    def placement(self) -> Placement:
        return placement_for(self._algo.execution)

    def read(self, name: str) -> Any:
        """A field, which stays valid however long it is held."""
        refuse_in_prefetch()
        if getattr(self._train, name) is UNSET:
            self._initialize(name)
        self._shared = True
        return getattr(self._train, name)

    def peek(self, name: str) -> Any:
        """A field, for a look at its shapes or a use that ends before the next step."""
        return getattr(self._train, name)

    def write(self, **values: Any) -> None:
        self._train, self._shared = replace(self._train, **values), True

    def check_groups(self) -> None:
        algo, train = self._algo, self._train
        check_groups(algo.groups, train.params, train.state, algo._adapter.aliases())

    def check_effective(self) -> None:
        algo = self._algo
        chosen = [name for name in self.chosen if name == "learning_rate" or getattr(algo, name)]
        owner = type(algo).__name__
        check_effective(spec_of(algo), algo.weight_decay, self._train.params, chosen, owner)

    def rebuild_optimizer(self, keep_groups: bool) -> None:
        """Schedules keep their place; with `keep_groups`, unchanged groups keep their moments."""
        if self._train.optimizer_state is not UNSET:
            self._outdated_optimizer_state = self._train.optimizer_state
            self.write(optimizer_state=UNSET)
        self._keep_groups = keep_groups

    def _initialize(self, name: str) -> None:
        # First use may come from inside a trace. Outside one, `ensure_compile_time_eval` would
        # build each array unsharded before it is placed.
        tracing = isinstance(jax.device_put(0), jax.core.Tracer)
        with jax.ensure_compile_time_eval() if tracing else nullcontext():
            if name == "algo_state":
                key = fold_name(self._train.rngs["params"], "algo_state")
                value = self._algo.init_algo_state(self.read("params"), key)
                self.write(algo_state=as_arrays(value))
            else:
                self.write(optimizer_state=self._fresh_optimizer_state(tracing))

    def _fresh_optimizer_state(self, tracing: bool) -> Tree:
        self.check_effective()
        algo, placement = self._algo, self.placement
        params = placement.weights(as_arrays(self._train.params))
        if tracing:  # a compiled call would be handed the outer trace's tracers
            state = _placed_optimizer_state(algo, params, placement)
        else:
            state = self._programs.call(_placed_optimizer_state, params, placement)
        outdated, self._outdated_optimizer_state = self._outdated_optimizer_state, None
        if outdated is None:
            return state
        updaters = make_updaters(spec_of(algo), params)
        for new, old in zip(by_phase(updaters, state), by_phase(updaters, outdated), strict=True):
            if all(isinstance(s, dict) and s.keys() == {"count", "groups"} for s in (new, old)):
                new["count"] = old["count"]
                for group, fresh in new["groups"].items():
                    used = old["groups"].get(group)
                    if self._keep_groups and used is not None and shapes(used) == shapes(fresh):
                        new["groups"][group] = used
        return state

    @property
    def averaged(self) -> bool:
        """Whether other weights are evaluated than those that the steps move."""
        if self._shared:  # otherwise only steps have touched the optimiser's state
            states = (self._train.optimizer_state, self._outdated_optimizer_state)
            self._optimizer_averages = has_evaluation_weights(states)
        return self._optimizer_averages or self._algo.optimization.ema_decay is not None

    @property
    def chooses_weights(self) -> bool:
        return overridden(self._algo.weights_to_evaluate) is not None

    def chosen_weights(self, usual: dict[str, Tree]) -> dict[str, Tree]:
        """What `weights_to_evaluate` makes of the `usual` "params", "state" and "algo_state"."""
        found = self._algo.weights_to_evaluate(*map(usual.get, ("params", "state", "algo_state")))
        fix = "Return `(params, state)`, with the structure of those that it is given."
        require(type(found) is tuple and len(found) == 2, f"weights_to_evaluate: {fix}")
        given = as_arrays(thaw({"params": found[0], "state": found[1]}))
        like = {name: usual[name] for name in given}
        return self.placement.fields(conform("The result of weights_to_evaluate", given, like, fix))

    def forget_old_weights(self) -> None:
        """For new `params`: neither an average nor the optimiser may go on holding the old ones."""
        if has_evaluation_weights(self._train.optimizer_state):
            self.rebuild_optimizer(keep_groups=False)
        self.write(ema_params=None)

    def placed(self, hold: bool) -> TrainState:
        """The state on its devices; the optimiser's may be `UNSET`.

        It is valid until the next step or, with `hold`, for good.
        """
        refuse_in_prefetch()
        if self._train.algo_state is UNSET:
            self._initialize("algo_state")
        averaged = self.averaged
        if averaged != (self._train.ema_params is not None):
            self.write(ema_params=self._train.params if averaged else None)
        placement = self.placement
        if self._shared or placement != self._placed:  # the user may have put anything in a dict
            fields = {name: v for name, v in vars(self._train).items() if v is not UNSET}
            self._train = replace(self._train, **placement.fields(as_arrays(thaw(fields))))
            self._placed, self._shared = placement, True
        self._shared |= hold
        return self._train

    def complete(self, hold: bool = False) -> TrainState:
        """`placed`, with the optimiser's state."""
        if self._train.optimizer_state is UNSET:
            self._initialize("optimizer_state")
        return self.placed(hold)

    def share(self) -> TrainState:
        """The whole state, which stays valid however long it is held."""
        return new_containers(self.complete(hold=True))

    def restore(self, train: TrainState) -> None:
        """Goes back, or on, to a state from `share`."""
        self.put(new_containers(train), int(train.step), shared=True)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Whatever is written within the block is gone after it."""
        before = dict(vars(self))
        try:
            yield
        finally:
            vars(self).update(before)

    def take(self) -> TrainState:
        """The state to donate to a step, whose result must go to `put`."""
        train = self.complete()
        return copy_tree(train) if self._shared else train

    def put(self, train: TrainState, step: int, shared: bool = False) -> None:
        self._train, self.step, self._shared = train, step, shared
