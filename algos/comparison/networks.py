"""One procedure for the fine-tune and training from scratch, so that neither is favoured.

Each rate is tried on each fold and scored after each of 20 rounds. The best rate and length then
train on all the labels. A table's probe goes the same way, and any other is solved.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from ..encoders import Pretrained
from ..engine.errors import DivergenceError, require
from ..engine.options import Execution, Optimization, Schedule, check_amount, check_count
from ..engine.reporting.progress_bar import Bar
from ..engine.step.trees import Tree
from ..engine.tracing.digests import array_digest, digest
from ..finetuning import FineTuning, LinearProbe
from ..runs.predictor import Predictor
from ..runs.trained_run import load_run
from ..views.defaults import Kind
from ..views.drawing import HalfOfRows, Views
from . import probes
from .report import title
from .rows import DEFAULT_FOLDS, LabelledRows
from .scoring import Metric
from .search import held_out_predictions
from .stages import Outcome, Stages

ROUNDS = 20
ONLY_SAVE = {"learning_rate": 0.0, "steps": 1}  # a run is saved once it has taken a step
MOST_STEPS, PASSES = 3000, 20
PROBE_RATE_FACTOR = 10
VALUES_PER_EVALUATION = 1 << 17


class Protocol(NamedTuple):
    """The defaults for one kind of data. The first rate serves if labels are too few to tune."""

    rates: tuple[float, ...]
    folds: int
    fewest_steps: int
    batch_sizes: tuple[int, int]


PROTOCOLS = {
    "table": Protocol((2e-4, 1e-3, 5e-3), DEFAULT_FOLDS, 500, (64, 256)),
    "images": Protocol((7e-4,), 3, 500, (64, 128)),
    "series": Protocol((3e-3,), 3, 400, (16, 64)),
}


@dataclass(frozen=True)
class NetworkTrainer:
    """How networks learn from the labels.

    Attributes:
        steps: the longest run tried.
        views: shown in half of each batch, unless the encoder is frozen.
    """

    rows: LabelledRows
    metric: Metric
    rates: Sequence[float]
    steps: int | None
    seed: int
    kind: Kind = "table"
    views: Views | None = None

    def __post_init__(self) -> None:
        check_count("finetune_steps", self.steps, optional=True)
        require(len(self.rates), "finetune_rates is empty; give one or more, such as 0.001.")
        for rate in self.rates:
            check_amount("Each of finetune_rates", rate, positive=True)

    @property
    def tunes(self) -> bool:
        return self.kind == "table" or self.rows.can_tune

    @property
    def batch_size(self) -> int:
        fewest = min(len(self.rows.trained_on(fold)) for fold in self.rows.folds)
        return int(min(np.clip(fewest // 32, *PROTOCOLS[self.kind].batch_sizes), fewest))

    @property
    def steps_per_round(self) -> int:
        enough = PASSES * len(self.rows.target) // self.batch_size
        usual = np.clip(enough, PROTOCOLS[self.kind].fewest_steps, MOST_STEPS)
        return math.ceil((self.steps or usual) / ROUNDS)

    @property
    def eval_batch_size(self) -> int:
        values = math.prod(self.rows.inputs["features"].shape[1:])
        return 1024 if self.kind == "table" else max(VALUES_PER_EVALUATION // values, 8)

    def _build(
        self, logdir: Path | None, source: Pretrained, frozen: bool, **options: Any
    ) -> FineTuning:
        return (LinearProbe if frozen else FineTuning)(
            logdir,
            self.rows.data,
            self.batch_size,
            source,
            task=self.rows.kind,
            seed=self.seed,
            weight_decay=0.1,
            schedule=Schedule(warmup_steps=20),
            # The decay equals batch norm's momentum, so the averaged weights fit its statistics.
            optimization=Optimization(ema_decay=0.9),
            steps_per_epoch=self.steps_per_round,
            eval_batch_size=self.eval_batch_size,
            views=HalfOfRows(self.views) if self.views and not frozen else None,
            # These networks and their batches are too small to gain from several devices.
            execution=replace(options.pop("execution", Execution()), devices=1),
            **options,
        )

    def _batches(self, fold: np.ndarray, rounds: int) -> np.ndarray:
        """Row numbers `[rounds, steps, batch]`, in shuffled passes."""
        rows, random = self.rows.trained_on(fold), np.random.RandomState([self.seed, 3])
        shape = (rounds, self.steps_per_round, self.batch_size)
        passes = [random.permutation(rows) for _ in range(math.prod(shape) // len(rows) + 1)]
        return np.concatenate(passes)[: math.prod(shape)].reshape(shape).astype(np.int32)

    def _tune(self, source: Pretrained, frozen: bool, shown: bool = False) -> Outcome:
        """The rate and the number of steps that do best on the held-out rows."""
        algo, folds = self._build(None, source, frozen), self.rows.folds
        rates = [float(f"{rate * (PROBE_RATE_FACTOR if frozen else 1):g}") for rate in self.rates]
        rounds = min(ROUNDS, self.steps or ROUNDS)
        rates = rates if self.tunes else rates[:1]
        batches = [self._batches(fold, rounds) for fold in folds]
        with closing(Bar(lambda: shown)) as bar:
            candidates = held_out_predictions(algo, rates, folds, batches, bar)
        candidates = candidates.reshape(-1, *candidates.shape[2:])
        best = self.metric.best(candidates, self.rows.held_out_target) if self.tunes else rounds - 1
        if not np.isfinite(candidates[best]).all():
            raise DivergenceError("Training on the labels diverged. Lower the fine-tuning rates.")
        steps = (best % rounds + 1) * self.steps_per_round
        chosen = {"learning_rate": rates[best // rounds], "steps": steps}
        return Outcome(chosen, candidates[best], np.zeros(0))

    def _test(self, algo: FineTuning) -> np.ndarray:
        """`[test rows, outputs]`, or empty without a test."""
        if not self.rows.test:
            return np.zeros(0)
        inputs = self.rows.test[0]
        return algo.predict_proba(inputs) if self.rows.classes else algo.predict(inputs)[:, None]

    def run(
        self, stages: Stages, name: str, source: Pretrained, frozen: bool = False
    ) -> tuple[Outcome, Predictor]:
        """Tunes, then refits in the folder `name`. `source.params` None starts from scratch."""
        key = digest([stages.key, *map(array_digest, jax.tree.leaves(source[1:]))])
        is_solved, refit = frozen and self.kind != "table", list[Predictor]()

        @functools.cache
        def solved() -> tuple[Outcome, Tree]:
            standardize = self.kind == "series"  # maxima and means over time differ in scale
            return probes.solve(
                self._build(None, source, True), self.rows, self.metric, standardize
            )

        def tune() -> Outcome:
            shown = stages.execution().progress
            return solved()[0] if is_solved else self._tune(source, frozen, shown)

        tuned = stages.once(name, key, tune, title(name), has_bar=not is_solved)

        def train() -> Outcome:
            # A network trained from another encoder, as before more pre-training, is not replaced.
            folder = stages.folder_for(name, digest([key, str(tuned.settings)]))
            options: dict[str, Any] = {"checkpoints": stages.checkpoints(keep=1)}
            options |= ONLY_SAVE if is_solved else tuned.settings
            execution = stages.execution(progress=False)
            algo = self._build(folder, source, frozen, execution=execution, **options)
            if is_solved:
                algo.params = algo.params | {"head": solved()[1]}
            algo.run()
            refit.append(algo)
            settings = tuned.settings | {"run": stages.name_of(algo.logdir)}
            return Outcome(settings, tuned.held_out, tuned.test if is_solved else self._test(algo))

        outcome = stages.once(f"{name}/refit", key, train)
        if refit:
            return outcome, refit[0]
        saved = stages.folder(outcome.settings["run"])
        if saved is None or not (saved / "checkpoints").exists():  # the user deleted the network
            return train(), refit[0]
        return outcome, load_run(saved, model=source.encoder)
