"""Opening a saved run without its data or its training program."""

import functools
import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from trainalgo.data import ImagePreprocessing, SequencePreprocessing, TablePreprocessing

from .. import encoders
from ..comparison import RECORD
from ..engine.adapters.base import Adapter, adapt
from ..engine.adapters.precision import stored_precision
from ..engine.adapters.sequence_inputs import sequence_inputs
from ..engine.devices.inference import in_batches
from ..engine.errors import RunDirectoryError, listed, require
from ..engine.run_state import Standing
from ..engine.step.state import Context, Rngs
from ..engine.step.trees import Tree, count_parameters
from ..engine.storage.checkpoints import CheckpointFolder
from ..engine.storage.run_directory import local_path
from ..engine.storage.run_state_format import final_weights, nest
from ..plots.card import Facts
from ..plots.shown import Shown
from ..tasks.task import MEMORY_KEY, Predicting, Preprocessing, Task, checked_inputs

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE, VALUES_PER_BATCH = 512, 1 << 17


@dataclass(repr=False, eq=False)
class TrainedRun(Predicting, Shown):
    """What `load_run` returns. `predict` serves supervised runs, and `embed` pretext ones.

    Attributes:
        params: the parameters that `run()` returns: the best epoch's, the average or the last.
        state: the other collections that go with them.
        step: steps taken.
        finished: whether the run had ended when it was last saved.
        history: one row per epoch.
        memory: the algorithm's `memory`.
        model: the model, if it is built in or was passed to `load_run`.
        classes: the labels of the data set, if it had any.
        preprocessing: what turns a table or raw sequences into features, for data from a file.
        logdir: the folder that it was read from.
    """

    params: Tree
    state: Tree
    step: int
    finished: bool
    history: "pd.DataFrame"
    memory: dict[Any, Any]
    model: Any
    classes: tuple[str, ...] | None
    preprocessing: Preprocessing | None
    logdir: Path = field(kw_only=True)
    _rngs: Rngs = field(kw_only=True)
    _precision: str = field(kw_only=True)
    _kept: Standing | None = field(default=None, kw_only=True)
    _revision: int | None = field(default=None, kw_only=True)
    _encoder: "TrainedRun | None" = field(default=None, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled function and the adapter, which first use makes again."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    def _facts(self) -> Facts:
        epoch = self.history["epoch"].iloc[-1] if len(self.history) else 0
        details = {"Model": "not built in; pass model= to load_run"} if self.model is None else {}
        return Facts(
            name=type(self).__name__,
            model=self.model,
            parameters=count_parameters(self.params),
            status="finished" if self.finished else "unfinished",
            progress=f"epoch {epoch:,}, step {self.step:,}",
            share=1 if self.finished else None,
            history=self.history.to_dict("records"),  # type: ignore[arg-type]
            kept=self._kept,
            logdir=self.logdir,
            details=details | {"Classes": listed(self.classes or (), most=10)},
        )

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
        from trainalgo.models.revisions import LATEST, default_revision

        adapter, precision, revision = self._adapter, self._precision, self._revision or LATEST
        step, rngs = jax.numpy.int32(self.step), self._rngs

        def forward(params: Tree, state: Tree, method: str, *inputs: Any, **named: Any) -> Any:
            ctx = Context(False, step, None, rngs, (0,))
            named["method"] = method
            with default_revision(revision):
                return adapter.apply(params, state, ctx, inputs, named, precision)[0]

        return jax.jit(forward, static_argnums=2)

    def infer(self, *inputs: Any, method: str = "__call__", **named: Any) -> Any:
        """The model's outputs in evaluation mode for arrays `[rows, ...]`, as NumPy arrays."""
        call = functools.partial(self._forward, self.params, self.state, method)
        return in_batches(call, inputs, _batch_size(inputs), **named)

    def trained_model(self) -> Any:
        """A new NNX module, or a bound Linen one, with this run's weights."""
        return self._adapter.bind(self.params, self.state)

    def export(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        example: Any = None,
        platforms: Sequence[str] | None = None,
    ) -> "jax.export.Exported":
        """The model and its weights as a function of encoded inputs `[rows, ...]`, for any `rows`.

        It gives what `predict_proba` would; for regression, `predict`; for a pretext run, `embed`.

        Args:
            path: a file ending in .jax to write it to, for `jax.export.deserialize`.
            example: a batch of features, or a dict like a split, whose shapes and types it is to
                take. Default: those of training.
            platforms: such as ("cpu", "cuda"). Default: this machine's.
        """
        from .export import export

        return export(self, None if path is None else Path(path).expanduser(), example, platforms)

    def embed(self, features: Any) -> np.ndarray:
        """The pre-trained encoder's output `[rows, width]`, for what `predict` would take."""
        run, shape = self._pretext_run()
        columns = run.memory[encoders.MEMORY_KEY].get("columns", ())
        inputs = checked_inputs(features, shape, run.preprocessing, columns)
        encoders.require_inputs(run.memory[encoders.MEMORY_KEY].get("inputs", ()), inputs)
        output = run.infer(inputs["features"], **sequence_inputs(run.model, inputs))
        return encoders.require_embedding(output)

    def _pretext_run(self) -> tuple["TrainedRun", tuple[int, ...]]:
        """This run or, of a comparison, its pre-training; and the shape of one row's features."""
        run = self._encoder or self
        require(
            encoders.MEMORY_KEY in run.memory,
            f"{run.logdir} is not a pretext run, so it has no pre-trained encoder.",
        )
        assert run._adapter  # it says how to supply a model that is not built in
        return run, tuple(run.memory[encoders.MEMORY_KEY]["feature_shape"])

    def _task(self) -> tuple[Task, tuple[str, ...] | None, Preprocessing | None]:
        other = "embed" if encoders.MEMORY_KEY in self.memory else "infer"
        require(MEMORY_KEY in self.memory, f"This is not a supervised run; use {other}() instead.")
        return Task(**self.memory[MEMORY_KEY]), self.classes, self.preprocessing


def _batch_size(inputs: tuple[Any, ...]) -> int:
    """Fewer of long examples, whose activations would otherwise fill the memory."""
    values = math.prod(np.shape(inputs[0])[1:]) if inputs else 1
    return int(np.clip(VALUES_PER_BATCH // max(values, 1), 8, BATCH_SIZE))


def _preprocessing(saved: dict[str, Any] | None) -> Preprocessing | None:
    if saved is None:
        return None
    if "image" in saved:
        return ImagePreprocessing.from_dict(saved)
    return (SequencePreprocessing if "sequence" in saved else TablePreprocessing).from_dict(saved)


def _built_in_model(recipe: dict[str, Any] | None) -> Any:
    from trainalgo import models

    kinds: dict[str, Any] = {
        name: getattr(models, name) for name in models.__all__
    } | encoders.WRAPPERS
    if not recipe or recipe["package"] != "trainalgo" or recipe["class"] not in kinds:
        return None
    given = {n: tuple(v) if isinstance(v, list) else v for n, v in recipe["fields"].items()}
    for name, value in given.items():
        if isinstance(value, dict) and value.keys() == recipe.keys():
            if (inner := _built_in_model(value)) is None:
                return None
            given[name] = inner
    return kinds[recipe["class"]](**given)


def _stored_model(described: dict[str, Any], given: Any, memory: Any) -> tuple[Any, int | None]:
    """The model as it was trained, and the revision of the built-in models within it."""
    from trainalgo.models.revisions import FIRST, at_revision, default_revision

    revision = described.get("revision", FIRST)
    if given is None:
        with default_revision(FIRST):  # a later recipe names its own
            return _built_in_model(described["model"]), revision
    return encoders.as_trained(
        at_revision(given, revision) if revision else given, memory
    ), revision


def _load_comparison(folder: Path, model: Any) -> TrainedRun:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        network, encoder = summary.get("model"), summary["encoder"]
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise RunDirectoryError(
            f"The comparison in {folder} has no whole summary.json, so it has not ended. Run it "
            "again to finish it, or name the folder of one of its stages."
        ) from error
    run = load_run(folder / (network or encoder), model)
    if network and encoder and (folder / encoder).exists():  # predicting does not need it
        run._encoder = load_run(folder / encoder, model)
    return run


def load_run(logdir: str | os.PathLike[str], model: Any = None) -> TrainedRun:
    """The newest whole checkpoint of `logdir`. It only reads, so the run may still be going.

    `model` is needed to apply a model that is not one of `trainalgo.models`; for pretext training
    and what follows it, that is the encoder. A comparison's folder gives the network it chose.
    """
    import pandas as pd

    folder = local_path(logdir)
    if (folder / RECORD).exists():
        return _load_comparison(folder, model)
    saved = CheckpointFolder(folder).load()
    if saved is None:
        raise RunDirectoryError(
            f"{logdir} holds no checkpoint. Name the logdir of a run. One that diverged early "
            "has none, nor has one whose run() uses neither fit() nor epoch_loop()."
        )
    train, described = saved["train"], saved["description"]
    weights, memory = final_weights(saved), saved["attributes"]["values"]["memory"]
    model, revision = _stored_model(described, model, memory)
    return TrainedRun(
        params=nest(weights["params"]),
        state=nest(weights["state"]),
        step=saved["step"],
        finished=saved["progress"]["finished"],
        history=pd.DataFrame(saved["history"]),
        memory=memory,
        model=model,
        classes=described["classes"],
        preprocessing=_preprocessing(described["preprocessing"]),
        logdir=folder,
        _rngs=nest(train["rngs"]),
        _precision=stored_precision(described),
        _revision=revision,
        _kept=Standing(**saved["progress"]["early"])
        if saved["best"] and not saved["returned"]
        else None,
    )
