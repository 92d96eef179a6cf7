"""The parts of the engine for one algorithm object, wired together."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainalgo.data.seen_rows import NO_ROWS

from .devices.array_feeds import to_device
from .devices.placement import Placement, placement_for
from .devices.state_holder import Store
from .errors import ConfigError, require, warn
from .loop.epochs import Epochs
from .loop.evaluation import Evaluator
from .loop.manual_updates import HandUpdates
from .loop.resumption import Resumption
from .loop.run_call import Session
from .loop.training import Trainer
from .own_data import data_of
from .reporting.profiler import Profiler
from .reporting.reporter import Reporter
from .reporting.timings import Stopwatch
from .run_state import direction, missing_metric
from .step.optimizers import check_effective, check_groups
from .step.state import Rngs, seeded_rngs
from .step.trees import Batch, Tree, as_arrays, shapes, thaw
from .tracing.attribute_reads import Compiler
from .tracing.python_state import HostState
from .tracing.recompiles import Recompiles
from .tracing.sharing import current_pool
from .tracing.snapshots import Opaque

if TYPE_CHECKING:
    from ..base import TrainingAlgo


class Engine(Opaque):
    """One for each algorithm object.

    Attributes:
        chosen: the optimiser settings that the user set, and that must therefore have an effect.
        weights_given: whether the first weights came from the user rather than from the seed.
        stopping_asked: whether early stopping, if it is on, was the user's idea.
        first_weights: a pretext run's "params" and "state" before its first step.
        inherited_rows: digests of the rows that a warm start's source was trained on.
        host: the part of the run's state that lives in Python.
        pool: what it has in common with others under `shared_compilation`.
    """

    store: Store

    def __init__(self, algo: "TrainingAlgo", logdir: Path | None, seed: int) -> None:
        self.algo, self.seed = algo, seed
        self.chosen: set[str] = set()
        self.weights_given, self.is_default = False, False
        self.first_weights: dict[str, Tree] = {}
        self.inherited_rows = NO_ROWS
        self._passes_by_hand = itertools.count()
        self.stopwatch, self.recompiles = Stopwatch(), Recompiles()
        self.pool, self.host = current_pool(), HostState(algo)
        self.start_compiler = Compiler(algo, self._optimizer_numbers)
        self.step_compiler = Compiler(algo, self._numbers, self.recompiles)
        self.eval_compiler = Compiler(algo, self._numbers)
        self.hand_compiler = Compiler(algo, self._numbers, self.recompiles, ("rngs",))
        self.profiler = Profiler(self)
        self.session, self.resumption = Session(self, logdir), Resumption(self)
        self.reporter = Reporter(self)
        self.trainer = Trainer(self)
        self.evaluator = Evaluator(self)
        self.epochs = Epochs(self)
        self.hand = HandUpdates(self)

    @property
    def placement(self) -> Placement:
        return placement_for(self.algo.execution)

    def _optimizer_numbers(self) -> tuple[str, ...]:
        algo = self.algo
        names = ["weight_decay", "_plateau_scale"]
        if not callable(algo.learning_rate):
            names.append("learning_rate")
        if algo.schedule and algo.schedule.follows_budget:
            names.append("_total_steps")
        return tuple(names)

    def _numbers(self) -> tuple[str, ...]:
        """The attributes that are inputs of the compiled step."""
        algo = self.algo
        for name in algo.traced_settings:
            value = getattr(algo, name, None)
            if not (isinstance(value, int | float) or hasattr(value, "dtype")):
                raise ConfigError(
                    f"traced_settings names {name!r}, which must be a number but is {value!r}. "
                    "Write it as a tuple of attribute names, such as ('noise',)."
                )
        return (*self._optimizer_numbers(), *algo.traced_settings)

    def all_streams(self, given: Any) -> Rngs:
        """The user's keys, and from the seed whichever of Flax's usual two they leave out."""
        require(
            isinstance(given, Mapping) and all(hasattr(key, "dtype") for key in given.values()),
            "rngs must be a dict of JAX keys, such as {'dropout': jax.random.key(1)}.",
        )
        return seeded_rngs(self.seed, dict(given))

    def start(self, params: Tree, state: Tree, rngs: Rngs | None) -> None:
        """Fills the store, initialising the model for whatever the user did not pass."""
        algo, rngs = self.algo, self.all_streams(rngs or {})
        params, state = algo._adapter.plain(params), thaw(state)
        self.weights_given = params is not None
        require(params is not None or algo.model is not None, "Pass a model, or else params.")
        require(
            algo.model is None or not (isinstance(params, dict) and "params" in params),
            "params holds a whole variables dict. Pass params=variables['params'], and the other "
            "collections as state.",
        )

        def inputs() -> tuple[tuple[Any, ...], dict[str, Any]]:
            first = to_device({k: a[: algo.batch_size] for k, a in self.split("train").items()})
            args = tuple(algo.model_inputs(first))
            return args, algo.sequence_inputs(first) if len(args) == 1 else {}

        if params is None:
            params, fresh_state = algo._adapter.init(rngs, inputs, self.placement.weights)
            state = fresh_state if state is None else state
        elif state is None:
            # With params given, neither the data nor the model need suit the engine. A missing
            # collection is then reported by Flax when the model is applied.
            with contextlib.suppress(Exception):
                state = algo._adapter.init(rngs, inputs, self.placement.weights)[1]
        self.store = Store(algo, as_arrays(params), as_arrays(state or {}), rngs)
        self.check_groups()

    def check_groups(self) -> None:
        weights = (self.store.peek("params"), self.store.peek("state"))
        check_groups(self.algo.groups, *weights, self.algo._adapter.aliases())

    def split(self, name: str) -> Batch:
        return self.algo.fed_split(name)

    def batches(self, split: str) -> Iterator[Batch]:
        if split != "train":
            self.evaluator.feed(split).refresh()
            return (batch for _, batch in self.evaluator.feed(split))
        feed = self.trainer.feed()
        # Inside epoch_loop() the order follows the epoch, so that a resumed run repeats none.
        index = self.epochs.progress.epoch if self.epochs.looping else next(self._passes_by_hand)
        return feed.one_pass(index)

    @property
    def standard_loss(self) -> bool:
        """Whether the step can be traced. A loop by hand may give `_loss` any signature."""
        if self.algo.execution.debug:
            return False
        try:
            self.trainer.program()
        except Exception:  # if it was meant to be standard, train_epoch() raises this again
            return False
        return True

    def check_effective(self) -> None:
        check_effective(self.algo, self.store.peek("params"), self.chosen)

    def describe(self) -> dict[str, Any]:
        """What `load_run` needs beside the weights, in place of the data and the program."""
        from trainalgo.models.revisions import revision_of

        algo = self.algo
        preprocessing = data_of(algo).preprocessing
        return {
            "model": algo._adapter.recipe(),
            "revision": revision_of(algo.model),
            "precision": algo.optimization.precision,
            "classes": data_of(algo).classes,
            "preprocessing": preprocessing and preprocessing.to_dict(),
        }

    def call_run(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A subclass's `run`, inside a session."""
        if self.session.token is not None:
            return run(*args, **kwargs)
        self.profiler.check()
        with self.stopwatch.running(), self.session.running((args, kwargs), sys._getframe()):
            first = self.store.peek("params")
            result = run(*args, **kwargs)
            last = self.store.peek("params")
            self.epochs.settle(returned=True)
            self.hand.report()
            # `return self.params, self.state` inside the loop comes before the best are chosen.
            chosen = self.store.result
            if chosen and type(result) is tuple and len(result) == 2 and result[0] is last:
                result = chosen["params"], chosen["state"]
            self.session.save_returned(result)
            if self.hand.calls and last is first:
                self._adopt(result)
        if self.store.step or self.hand.calls:
            self.reporter.bar.note(str(self.stopwatch))
        self.profiler.warn_if_missed()
        expected = (self.algo.early_stopping and not self.is_default) or self.algo.callbacks
        if expected and not self.epochs.progress.history:
            warn(
                "early_stopping and callbacks had no effect: they act at the end of an epoch, and "
                "run() used none of fit(), epoch_loop() and train_epoch()."
            )
        return result

    def _adopt(self, result: Any) -> None:
        """A loop by hand may keep its weights in local variables, and only return them."""
        if type(result) is tuple and len(result) == 2:
            params, state = result
            if shapes(params) == shapes(self.store.peek("params")):
                self.algo.params = params
                if isinstance(state, Mapping):
                    self.algo.state = state

    def check_watched_metrics(self, will_compute_all: bool) -> None:
        """Before training, rather than after an epoch. Callbacks may add columns of their own."""
        algo = self.algo
        if will_compute_all and not algo.callbacks and not algo.execution.debug:
            self._check_columns_exist()
        if algo.early_stopping:
            direction(algo.early_stopping.metric, algo.early_stopping.mode)
        if algo.schedule and algo.schedule.plateau_patience is not None:
            direction(algo.schedule.plateau_metric, algo.schedule.plateau_mode)

    def _check_columns_exist(self) -> None:
        algo = self.algo
        watched = self.epochs.watched_columns()
        own = algo.epoch_metrics() if watched else {}
        for column in (column for column in watched if column not in own):
            split = column.partition("/")[0]
            require(
                split in data_of(algo),
                f"{column!r} is to be watched, but the data has no {split!r} split. Add one, or "
                "watch another metric, such as 'train/loss'.",
            )
            if split == "train":
                names = self.trainer.program()[0].layout.names
            else:
                program = self.evaluator.program(self.evaluator.feed(split).spec())[0]
                names = [*program.layout.names, *program.collected]
                if column.startswith(tuple(f"{split}/{name}_" for name in program.collected)):
                    continue  # the keys of a Collected's dict are known only once it has run
            if column not in (columns := [f"{split}/{name}" for name in names]):
                raise missing_metric(column, columns)
