"""One procedure for the probe, the fine-tune and training from scratch, so that none is favoured.

Each rate is tried on each fold and scored after each of 20 rounds. The best rate and length then
train on all the labels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..encoders import Pretrained
from ..engine.errors import DivergenceError, require
from ..engine.options import Execution, Optimization, Schedule, check_amount, check_count
from ..engine.tracing.digests import array_digest, digest
from ..finetuning import FineTuning, LinearProbe
from ..runs.predictor import Predicting
from ..runs.trained_run import load_run
from .rate_search import held_out_predictions
from .report import title
from .rows import LabelledRows
from .scoring import Metric
from .stages import Outcome, Stages

ROUNDS = 20
FEWEST_STEPS, MOST_STEPS, PASSES = 500, 3000, 20
PROBE_RATE_FACTOR = 10


def _predictions(
    model: Predicting, rows: LabelledRows, inputs: dict[str, np.ndarray]
) -> np.ndarray:
    if rows.kind == "regression":
        return model.predict(inputs)[:, None]
    return model.predict_proba(inputs)


@dataclass(frozen=True)
class NetworkTrainer:
    """How networks learn from the labels. `steps` is the longest run tried."""

    rows: LabelledRows
    metric: Metric
    rates: Sequence[float]
    steps: int | None
    seed: int

    def __post_init__(self) -> None:
        check_count("finetune_steps", self.steps, optional=True)
        require(len(self.rates), "finetune_rates is empty; give one or more, such as 0.001.")
        for rate in self.rates:
            check_amount("Each of finetune_rates", rate, positive=True)

    @property
    def batch_size(self) -> int:
        fewest = min(len(self.rows.trained_on(fold)) for fold in self.rows.folds)
        return int(min(np.clip(fewest // 32, 64, 256), fewest))

    @property
    def steps_per_round(self) -> int:
        enough = np.clip(
            PASSES * len(self.rows.target) // self.batch_size, FEWEST_STEPS, MOST_STEPS
        )
        return math.ceil((self.steps or enough) / ROUNDS)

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
            eval_batch_size=1024,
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

    def _tune(self, source: Pretrained, frozen: bool) -> Outcome:
        """The rate and the number of steps that do best on the held-out rows."""
        algo, folds = self._build(None, source, frozen), self.rows.folds
        rates = [float(f"{rate * (PROBE_RATE_FACTOR if frozen else 1):g}") for rate in self.rates]
        rounds = min(ROUNDS, self.steps or ROUNDS)
        batches = [self._batches(fold, rounds) for fold in folds]
        candidates = held_out_predictions(algo, rates, folds, batches)
        candidates = candidates.reshape(-1, *candidates.shape[2:])
        best = self.metric.best(candidates, self.rows.held_out_target)
        if not np.isfinite(candidates[best]).all():
            raise DivergenceError("Training on the labels diverged. Lower the fine-tuning rates.")
        steps = (best % rounds + 1) * self.steps_per_round
        chosen = {"learning_rate": rates[best // rounds], "steps": steps}
        return Outcome(chosen, candidates[best], np.zeros(0))

    def run(
        self, stages: Stages, name: str, source: Pretrained, frozen: bool = False
    ) -> tuple[Outcome, Predicting]:
        """Tunes, then refits in the folder `name`. `source.params` None starts from scratch."""
        key = digest([stages.key, *map(array_digest, jax.tree.leaves(source[1:]))])
        tuned = stages.once(name, key, lambda: self._tune(source, frozen), title(name))
        refit: list[Predicting] = []

        def train() -> Outcome:
            # A folder left by another encoder, as when pre-training was extended, stays as it is.
            folder = stages.folder_for(name, digest([key, str(tuned.settings)]))
            options = {
                "checkpoints": stages.checkpoints(keep=1),
                "execution": stages.execution(progress=False),
            }
            algo = self._build(folder, source, frozen, **tuned.settings, **options)
            algo.run()
            refit.append(algo)
            test = (
                _predictions(algo, self.rows, self.rows.test[0]) if self.rows.test else tuned.test
            )
            settings = tuned.settings | {"run": stages.name_of(algo.logdir)}
            return Outcome(settings, tuned.held_out, test)

        outcome = stages.once(f"{name}/refit", key, train)
        if refit:
            return outcome, refit[0]
        saved = stages.folder(outcome.settings["run"])
        if saved is None or not (saved / "checkpoints").exists():  # the user deleted the network
            return train(), refit[0]
        return outcome, load_run(saved, model=source.encoder)
