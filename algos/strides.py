"""Testing a trained S5 on data at a lower sample rate."""

from typing import Any

import numpy as np

from trainalgo.data import Dataset

from .engine.step.trees import Batch
from .supervised import SupervisedTraining
from .tasks.task import MEMORY_KEY


def every_nth_step(split: Batch, stride: int) -> Batch:
    """Plain decimation, as in the S5 paper. The steps that stay keep their own gaps."""
    timed = ("features", "timesteps", "padding_mask")
    thinned = {name: a[:, ::stride] if name in timed else a for name, a in split.items()}
    return thinned | ({"lengths": -(-split["lengths"] // stride)} if "lengths" in split else {})


def strided_scores(algo: SupervisedTraining, stride: int) -> dict[str, dict[str, Any]]:
    """The test metrics on every `stride`-th step, without and with `step_rescale`."""
    data = Dataset(every_nth_step(algo.dataset["test"], stride), classes=algo.dataset.classes)
    tester = SupervisedTraining(
        None,
        data,
        algo.batch_size_of("test"),
        algo.model,
        params=algo.params,
        state=algo.state,
        task=algo.task,
        execution=algo.execution,
        label_smoothing=algo.label_smoothing,
    )
    tester.run_records[MEMORY_KEY] = algo.run_records[
        MEMORY_KEY
    ]  # the target's scale, and the sigmoid
    scores = {}
    for suffix, factor in ("", 1), ("_rescaled", stride):
        tester.eval_model = algo.model.clone(step_rescale=algo.model.step_rescale * factor)
        metrics = tester.evaluate("train").items()
        scores[f"test_stride_{stride}{suffix}"] = {k: v for k, v in metrics if np.ndim(v) == 0}
    return scores
