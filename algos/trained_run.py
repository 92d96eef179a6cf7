"""Opening a saved run without its data or its training program."""

import functools
import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax

from trainalgo.algos.engine.adapters import Adapter, adapt
from trainalgo.algos.engine.checkpoints import CheckpointFolder
from trainalgo.algos.engine.errors import RunDirectoryError, require
from trainalgo.algos.engine.files import local_path
from trainalgo.algos.engine.inference import in_batches
from trainalgo.algos.engine.position import final_weights, nest
from trainalgo.algos.engine.state import Context, Rngs
from trainalgo.algos.engine.trees import Tree
from trainalgo.algos.predictions import MEMORY_KEY, Predicting, Task
from trainalgo.data import TablePreprocessing

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE = 512


@dataclass(repr=False, eq=False)
class TrainedRun(Predicting):
    """What `load_run` returns. `predict` and `predict_proba` serve supervised runs.

    Attributes:
        params: the parameters that `run()` returns: the best epoch's, the average or the last.
        state: the other collections that go with them.
        step: steps taken.
        finished: whether the run had ended when it was last saved.
        history: one row per epoch.
        memory: the algorithm's `memory`.
        model: the model, if it is built in or was passed to `load_run`.
        classes: the labels of the data set, if it had any.
        preprocessing: what turns a table into features, if the data came from one.
    """

    params: Tree
    state: Tree
    step: int
    finished: bool
    history: "pd.DataFrame"
    memory: dict[Any, Any]
    model: Any
    classes: tuple[str, ...] | None
    preprocessing: TablePreprocessing | None
    _rngs: Rngs = field(kw_only=True)
    _precision: str = field(kw_only=True)

    def __repr__(self) -> str:
        model = type(self.model).__name__ if self.model is not None else None
        return f"TrainedRun(step={self.step}, finished={self.finished}, model={model})"

    @functools.cached_property
    def _adapter(self) -> Adapter:
        require(
            self.model is not None,
            "This run's model is not built in, and a checkpoint holds no code. "
            "Pass it: load_run(logdir, model=MyModel(...)).",
        )
        return adapt(self.model)

    @functools.cached_property
    def _forward(self) -> Any:
        adapter, precision = self._adapter, self._precision
        step, rngs = jax.numpy.int32(self.step), self._rngs

        def forward(params: Tree, state: Tree, method: str, *inputs: Any) -> Any:
            ctx = Context(False, step, None, rngs, (0,))
            return adapter.apply(params, state, ctx, inputs, {"method": method}, precision)[0]

        return jax.jit(forward, static_argnums=2)

    def infer(self, *inputs: Any, method: str = "__call__") -> Any:
        """The model's outputs in evaluation mode for arrays `[rows, ...]`, as NumPy arrays."""
        call = functools.partial(self._forward, self.params, self.state, method)
        return in_batches(call, inputs, BATCH_SIZE)

    def trained_model(self) -> Any:
        """A new NNX module, or a bound Linen one, with this run's weights."""
        return self._adapter.bind(self.params, self.state)

    def _task(self) -> tuple[Task, tuple[str, ...] | None, TablePreprocessing | None]:
        require(MEMORY_KEY in self.memory, "This is not a supervised run; use infer() instead.")
        return Task(**self.memory[MEMORY_KEY]), self.classes, self.preprocessing


def _built_in_model(recipe: dict[str, Any] | None) -> Any:
    from trainalgo import models

    if not recipe or recipe["package"] != "trainalgo" or recipe["class"] not in models.__all__:
        return None
    fields = {n: tuple(v) if isinstance(v, list) else v for n, v in recipe["fields"].items()}
    return getattr(models, recipe["class"])(**fields)


def load_run(logdir: str | os.PathLike[str], model: Any = None) -> TrainedRun:
    """The newest whole checkpoint of `logdir`. It only reads, so the run may still be going.

    `model` is needed to apply a model that is not one of `trainalgo.models`.
    """
    import pandas as pd

    saved = CheckpointFolder(local_path(logdir)).load()
    if saved is None:
        raise RunDirectoryError(f"{logdir} holds no checkpoint. Name the logdir of a run.")
    train, described = saved["train"], saved["description"]
    weights = final_weights(saved)
    return TrainedRun(
        params=nest(weights["params"]),
        state=nest(weights["state"]),
        step=saved["step"],
        finished=saved["progress"]["finished"],
        history=pd.DataFrame(saved["history"]),
        memory=saved["attributes"]["values"]["memory"],
        model=_built_in_model(described["model"]) if model is None else model,
        classes=described["classes"],
        preprocessing=described["preprocessing"]
        and TablePreprocessing.from_dict(described["preprocessing"]),
        _rngs=nest(train["rngs"]),
        _precision=described["precision"],
    )
