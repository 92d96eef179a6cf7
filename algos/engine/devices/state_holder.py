"""Holds the training state between steps, and keeps donation away from the user's arrays."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ..errors import require
from ..step.optimizers import by_phase, join_phases, make_updaters
from ..step.state import Rngs, TrainState, fold_name
from ..step.transformations import has_evaluation_weights
from ..step.trees import Tree, as_arrays, copy_tree, shapes, thaw
from .placement import Placement

if TYPE_CHECKING:
    from ...base import TrainingAlgo

# These wait for first use: their hooks may read attributes that a subclass's __init__ sets last.
UNSET: Any = object()
Weights = tuple[Tree, Tree]
# The fields of the state that evaluation depends on, and that therefore make up a result.
RESULT_FIELDS = ("params", "state", "algo_state")
PREFETCH_THREAD = "trainalgo-prefetch"


def _new_containers(tree: Tree) -> Tree:
    """The user may assign into the dicts that they are handed."""
    return jax.tree.map(lambda leaf: leaf, tree)


def _refuse_in_prefetch() -> None:
    require(
        not threading.current_thread().name.startswith(PREFETCH_THREAD),
        "The function that yields the data uses the algorithm's weights, but it runs ahead of "
        "training, so it would see those of no particular step. In run(), make each epoch's rows "
        "from self.params and assign them to self.dataset before train_epoch().",
    )


def _initial_optimizer_states(algo: "TrainingAlgo", params: Tree, placement: Placement) -> Tree:
    return placement.weights([updater.init(params) for updater in make_updaters(algo, params)])


class Store:
    """The current `TrainState`, copied before donation if anyone else may hold it.

    Attributes:
        step: the host's copy of the step, so that reading it never waits for the device.
        result: the `RESULT_FIELDS` that a finished run chose. They stand in for the last ones
            until training goes on.
    """

    def __init__(self, algo: "TrainingAlgo", params: Tree, state: Tree, rngs: Rngs) -> None:
        self._algo = algo
        zero = jax.device_put(np.int32(0))
        self._train = TrainState(zero, rngs, params, state, UNSET, UNSET, None, zero, zero)
        self._outdated_optimizer_state: Tree = None
        self._keep_groups = self._optimizer_averages = False
        self._shared = True
        self._placed: Placement | None = None
        self.step = 0
        self.result: dict[str, Tree] | None = None

    def read(self, name: str) -> Any:
        _refuse_in_prefetch()
        if self.result is not None and name in self.result:
            return self.result[name]
        if getattr(self._train, name) is UNSET:
            self._initialize(name)
        self._shared = True
        return getattr(self._train, name)

    def write(self, **values: Any) -> None:
        if self.result is not None and values.keys() & self.result.keys():
            values, self.result = self.result | values, None
        self._train = replace(self._train, **values)
        self._shared = True

    def peek(self, name: str) -> Any:
        """For a look at shapes, or a use that ends before the next step."""
        return getattr(self._train, name)

    def rebuild_optimizer(self, keep_groups: bool) -> None:
        """Schedules keep their place; with `keep_groups`, unchanged groups keep their moments."""
        if self._train.optimizer_state is not UNSET:
            self._outdated_optimizer_state = self._train.optimizer_state
            self.write(optimizer_state=UNSET)
        self._keep_groups = keep_groups

    def _initialize(self, name: str) -> None:
        # First use may come from inside a trace. Elsewhere, this would make each array whole first.
        tracing = isinstance(jax.device_put(0), jax.core.Tracer)
        with jax.ensure_compile_time_eval() if tracing else nullcontext():
            if name == "algo_state":
                key = fold_name(self._train.rngs["params"], "algo_state")
                value = self._algo.init_algo_state(self.read("params"), key)
                self.write(algo_state=as_arrays(value))
            else:
                self.write(optimizer_state=self._fresh_optimizer_state(tracing))

    def _fresh_optimizer_state(self, tracing: bool) -> Tree:
        engine = self._algo._engine
        engine.check_effective()
        params = engine.placement.weights(as_arrays(self._train.params))
        updaters = make_updaters(self._algo, params)
        if tracing:  # the compiler's inputs would be that trace's
            states = _initial_optimizer_states(self._algo, params, engine.placement)
        else:
            states = engine.start_compiler.call(_initial_optimizer_states, params, engine.placement)
        outdated, self._outdated_optimizer_state = self._outdated_optimizer_state, None
        if outdated is not None:
            for new, old in zip(states, by_phase(updaters, outdated), strict=True):
                if all(isinstance(s, dict) and s.keys() == {"count", "groups"} for s in (new, old)):
                    new["count"] = old["count"]
                    for group, fresh in new["groups"].items():
                        used = old["groups"].get(group)
                        if self._keep_groups and used is not None and shapes(used) == shapes(fresh):
                            new["groups"][group] = used
        return join_phases(updaters, states)

    def complete(self) -> TrainState:
        """The whole state as device arrays. It is only valid until the next step."""
        if self._train.optimizer_state is UNSET:
            self._initialize("optimizer_state")
        self._settle()
        return self._train

    @property
    def averaged(self) -> bool:
        """Whether other weights are evaluated than those that the steps move."""
        if self._shared:  # otherwise only steps have touched the optimiser's state
            states = (self._train.optimizer_state, self._outdated_optimizer_state)
            self._optimizer_averages = has_evaluation_weights(states)
        return self._optimizer_averages or self._algo.optimization.ema_decay is not None

    def forget_old_weights(self) -> None:
        """For new `params`: neither an average nor the optimiser may go on holding the old ones."""
        if has_evaluation_weights(self._train.optimizer_state):
            self.rebuild_optimizer(keep_groups=False)
        self.write(ema_params=None)

    def _settle(self) -> None:
        _refuse_in_prefetch()
        if self._train.algo_state is UNSET:
            self._initialize("algo_state")
        averaged = self.averaged
        if averaged != (self._train.ema_params is not None):
            self.write(ema_params=self._train.params if averaged else None)
        placement = self._algo._engine.placement
        if self._shared or placement != self._placed:  # the dicts may hold anything now
            fields = {name: v for name, v in vars(self._train).items() if v is not UNSET}
            self._train = replace(self._train, **placement.fields(as_arrays(thaw(fields))))
            self._placed, self._shared = placement, True

    def share(self) -> TrainState:
        """The whole state, which stays valid however long it is held."""
        train = self.complete()
        self._shared = True
        return _new_containers(train)

    def restore(self, train: TrainState) -> None:
        """Goes back, or on, to a state from `share`."""
        self.put(_new_containers(train), int(train.step), shared=True)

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
        train, self.result = self.complete(), None
        return copy_tree(train) if self._shared else train

    def put(self, train: TrainState, step: int, shared: bool = False) -> None:
        self._train, self.step, self._shared = train, step, shared

    def evaluated(self) -> TrainState:
        """The state with the weights that evaluation uses: the result, the average or the last."""
        self._settle()
        train = self._train
        params = train.params if train.ema_params is None else train.ema_params
        chosen = {"params": params}
        if self.result:
            chosen = self._algo._engine.placement.fields(as_arrays(self.result))
        return replace(train, optimizer_state=None, ema_params=None, **chosen)

    def hold_evaluated(self) -> dict[str, Tree]:
        """Its `RESULT_FIELDS`, which stay valid however long they are held."""
        weights = self.evaluated()
        self._shared = True
        return {name: _new_containers(getattr(weights, name)) for name in RESULT_FIELDS}
