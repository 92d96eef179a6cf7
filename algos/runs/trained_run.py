"""Opening a saved run without its data or its training program."""

import functools
import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np

from trainalgo.data import TablePreprocessing
from trainalgo.data.loading import preprocessing_from_dict
from trainalgo.data.preprocessing import Preprocessing

from ..display.card import NotebookDisplay, RunSummary
from ..encoders import (
    EncoderWithHead,
    PatchModel,
    PretextModel,
    TokenModel,
    as_linen,
    require_embedding,
)
from ..engine.adapters import adapt
from ..engine.adapters.base import Adapter
from ..engine.adapters.precision import stored_precision
from ..engine.errors import RunDirectoryError, listed, require
from ..engine.options import check_choice, check_count
from ..engine.progress import BestSoFar
from ..engine.step.state import Rngs
from ..engine.step.trees import Tree, count_parameters
from ..engine.storage.checkpoints import CheckpointFolder
from ..engine.storage.locations import open_folder
from ..engine.storage.run_state_format import Weights, nest, stored_records, weights_of_kind
from ..engine.storage.stored_settings import stored_settings
from ..lora import LoRA
from ..pretrained.embedding import in_blocks, named_in
from ..pretrained.encoder import PretrainedEncoder, pretrained_in
from ..pretrained.text_embedder import FrozenTextEmbedder
from .export import export
from .forward import checked_rows, compile_forward, in_batches
from .predictor import Predictor, checked_inputs
from .run_info import LINEAR_HEAD, PRETEXT, RunInfo

if TYPE_CHECKING:
    import pandas as pd

BATCH_SIZE, VALUES_PER_BATCH = 512, 1 << 17
COMPARISON_FILE = "comparison.json"  # marks the folder of a comparison
WRAPPERS = {
    kind.__name__: kind
    for kind in (PretextModel, TokenModel, PatchModel, EncoderWithHead, PretrainedEncoder, LoRA)
}


@dataclass(repr=False, eq=False)
class TrainedRun(Predictor, NotebookDisplay):
    """What `load_run` returns. `predict` serves supervised runs, and `embed` those with an encoder.

    Attributes:
        params: by default those that `run()` returns: the best epoch's, the average or the last.
        state: the other collections that go with them.
        step: steps taken.
        finished: whether the run had ended when it was last saved.
        history: one row per epoch.
        memory: the algorithm's `memory`.
        model: the model, if it is built in or was passed to `load_run`.
        classes: the labels of the data set, if it had any.
        preprocessing: what turns a table or raw sequences into features, for data from a file.
        logdir: the folder that it was read from.
        settings: as the run was given them, a subclass's own included, by flat names such as
            "model.dropout". An array is shown by its type, shape and digest.
        run_records: the algorithm's `run_records`, which `info` gives as typed values.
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
    _: KW_ONLY
    logdir: Path
    settings: dict[str, Any] = field(default_factory=dict)
    run_records: dict[str, Any]
    _rngs: Rngs
    _precision: str
    _kept: BestSoFar | None = None
    _revision: int | None = None
    _encoder: "TrainedRun | None" = None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the compiled function and the adapter, which are rebuilt when needed."""
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @property
    def info(self) -> RunInfo:
        """The kind of run, its task, and what else it recorded about its data."""
        return RunInfo.of(self)

    def _run_summary(self) -> RunSummary:
        epoch = self.history["epoch"].iloc[-1] if len(self.history) else 0
        details = {"Model": "not built in; pass model= to load_run"} if self.model is None else {}
        return RunSummary(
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

    def _require_model(self) -> None:
        require(
            self.model is not None,
            "This run's model is not built in, and a checkpoint holds no code. "
            "Pass it: load_run(logdir, model=MyModel(...)).",
        )

    @functools.cached_property
    def _adapter(self) -> Adapter:
        self._require_model()
        return adapt(self.model)

    @functools.cached_property
    def _forward(self) -> Callable[..., Tree]:
        return compile_forward(
            self._adapter,
            precision=self._precision,
            revision=self._revision,
            step=self.step,
            rngs=self._rngs,
        )

    def infer(self, *inputs: Any, method: str = "__call__", **named: Any) -> Any:
        """The model's outputs in evaluation mode for arrays `[rows, ...]`, as NumPy arrays."""
        forward = functools.partial(self._forward, self.params, self.state, method=method)
        if self.info.task and pretrained_in(self.model) and len(inputs) == 1:
            # The weights are sent once, and not with each of the many small blocks.
            weights = jax.device_put((self.params, self.state))
            return in_blocks(
                lambda b: self._forward(*weights, b["features"], method=method, **named_in(b)),
                checked_rows({"features": inputs[0], **named}),
            )

        def call(first_row: int, /, *inputs: Any, **named: Any) -> Tree:
            return forward(*inputs, _position=(first_row,), **named)

        # Long examples get smaller batches, or their activations would fill the memory.
        values = math.prod(np.shape(inputs[0])[1:]) if inputs else 1
        size = int(np.clip(VALUES_PER_BATCH // max(values, 1), 8, BATCH_SIZE))
        return in_batches(call, inputs, size, **named)

    def trained_model(self) -> Any:
        """A new module, or a bound Linen one, with this run's weights.

        A stateful Equinox module comes as `(module, state)`.
        """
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
        forward = functools.partial(self._forward, self.params, self.state)
        file = None if path is None else Path(path).expanduser()
        return export(forward, self.model, self.info, file, example, platforms)

    def embed(self, features: Any) -> np.ndarray:
        """The pre-trained encoder's output `[rows, width]`, for what `predict` would take.

        For a table with columns of text, that is their features, side by side.
        """
        task, table = self.info.task, self.preprocessing
        if task and pretrained_in(self.model) and not self._encoder:
            return self._checked_infer(features, task, method="embed")
        if task and not self._encoder and isinstance(table, TablePreprocessing) and table.encoder:
            rows = np.asarray(checked_inputs(features, task, table)["features"])
            texts = [table.column_slices[c.name] for c in table.columns if c.kind == "text"]
            return np.hstack([rows[:, own][:, :-1] for own in texts])
        run = self.pretext_run()
        assert run.info.pretext is not None
        return require_embedding(run._checked_infer(features, run.info.pretext))

    def pretext_run(self) -> "TrainedRun":
        """The run that pre-trained the encoder: this one or, of a comparison, its best method."""
        run = self._encoder or self
        require(
            run.info.pretext,
            f"{run.logdir} is not a pretext run, so it has no pre-trained encoder.",
        )
        run._require_model()
        return run


def _built_in_model(recipe: dict[str, Any] | None) -> nn.Module | None:
    """The model that a checkpoint describes; None if it or a field is not a class of trainalgo."""
    from trainalgo import models

    kinds: dict[str, Any] = {name: getattr(models, name) for name in models.__all__} | WRAPPERS
    if not recipe or recipe["package"] != "trainalgo" or recipe["class"] not in kinds:
        return None
    given = {n: tuple(v) if isinstance(v, list) else v for n, v in recipe["fields"].items()}
    for name, value in given.items():
        if isinstance(value, dict) and value.keys() == recipe.keys():
            if (inner := _built_in_model(value)) is None:
                return None
            given[name] = inner
    return kinds[recipe["class"]](**given)


def _wrapped_as_trained(model: Any, records: dict[str, Any]) -> Any:
    """The user's encoder inside the wrapper that fine-tuning or a pretext method had given it."""
    if isinstance(model, PretextModel | EncoderWithHead):
        return model
    if LINEAR_HEAD in records:
        return EncoderWithHead(as_linen(model), **records[LINEAR_HEAD])
    return PretextModel(as_linen(model)) if records.get(PRETEXT, {}).get("has_heads") else model


def _preprocessing_in(described: dict[str, Any]) -> Preprocessing | None:
    fitted: Any = described["preprocessing"] and preprocessing_from_dict(described["preprocessing"])
    if stored := described.get("text_embedder"):
        embedder = FrozenTextEmbedder.restored(_built_in_model(stored["model"]), stored)
        return replace(fitted, embedder=embedder)
    return fitted


def _load_comparison(folder: Path, model: Any, **which: Any) -> TrainedRun:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        network, encoder = summary.get("model"), summary["encoder"]
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise RunDirectoryError(
            f"The comparison in {folder} has no whole summary.json, so it has not ended. Run it "
            "again to finish it, or name the folder of one of its stages."
        ) from error
    run = load_run(folder / (network or encoder), model, **which)
    if network and encoder and (folder / encoder).exists():  # it may have been deleted
        run._encoder = load_run(folder / encoder, model)
    return run


def load_run(
    logdir: str | os.PathLike[str],
    model: Any = None,
    *,
    step: int | None = None,
    weights: Weights = "returned",
) -> TrainedRun:
    """The newest whole checkpoint of `logdir`. It only reads, so the run may still be going.

    `model` is needed to apply a model that is not one of `trainalgo.models`; for pretext training
    and what follows it, that is the encoder. A comparison's folder gives the network it chose.

    `step` opens the earlier checkpoint of that step. `weights` picks those that `run()` "returned"
    or would have there; the "raw" ones of the last step; their "averaged" ones; or the "best".
    """
    import pandas as pd

    from trainalgo.models.revisions import FIRST, at_revision, default_revision

    check_count("step", step, least=0, optional=True)
    check_choice("weights", weights, Weights)
    folder = open_folder(logdir)
    if (folder / COMPARISON_FILE).exists():
        return _load_comparison(folder, model, step=step, weights=weights)
    saved = CheckpointFolder(folder).load(step)
    if saved is None:
        raise RunDirectoryError(
            f"{logdir} holds no checkpoint. Name the logdir of a run. One that diverged early "
            "has none, nor has one whose run() uses neither fit() nor epoch_loop()."
        )
    described, records = saved["description"], stored_records(saved)
    chosen = weights_of_kind(saved, weights)
    revision = described.get("revision", FIRST)
    if model is None:
        with default_revision(FIRST):  # the recipes of later releases state their revision
            model = _built_in_model(described["model"])
    else:
        model = _wrapped_as_trained(at_revision(model, revision) if revision else model, records)
    kept_best = weights == "best" or (
        weights == "returned" and saved["best"] and not saved["returned"]
    )
    return TrainedRun(
        params=nest(chosen["params"]),
        state=nest(chosen["state"]),
        step=saved["step"],
        finished=saved["progress"]["finished"],
        history=pd.DataFrame(saved["history"]),
        memory=saved["attributes"]["values"]["memory"],
        model=model,
        classes=described["classes"],
        preprocessing=_preprocessing_in(described),
        logdir=folder,
        settings=stored_settings(saved),
        run_records=records,
        _rngs=nest(saved["train"]["rngs"]),
        _precision=stored_precision(described),
        _revision=revision,
        _kept=BestSoFar(**saved["progress"]["early"]) if kept_best else None,
    )
