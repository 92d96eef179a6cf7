"""A linear probe that is solved on embeddings, so that a costly encoder sees each row only once."""

import numpy as np

from ..finetuning import FineTuning
from ..runs.run_info import RunInfo
from ..tasks import baselines as linear
from . import baselines
from .features import Inputs
from .rows import LabelledRows
from .scoring import Metric
from .stages import Outcome

LEAST_VARIANCE = 0.01  # as a share of the mean, so that a nearly dead feature is not blown up


def solve(
    algo: FineTuning, rows: LabelledRows, metric: Metric, standardize: bool
) -> tuple[Outcome, dict[str, np.ndarray]]:
    """The outcome of the best penalty, and that head's "kernel" and "bias" for `algo`.

    `standardize` has the penalty treat each feature alike, whatever its scale.
    """
    own = algo.embed(inputs := rows.inputs)
    origin, variance = own.mean(0), own.var(0)
    scale = np.ones_like(origin)
    if standardize and variance.any():
        scale = np.sqrt(variance + LEAST_VARIANCE * variance.mean())

    def encode(some: Inputs) -> np.ndarray:
        found = own if some["features"] is inputs["features"] else algo.embed(some)
        return (found - origin) / scale

    outcome = baselines.on_features(rows, metric, encode)
    with linear.on_one_thread():
        penalty = outcome.settings["penalty"]
        kernel, bias = linear.linear_weights(encode(inputs), rows.target, rows.classes, penalty)
    kernel /= scale[:, None]
    bias -= origin @ kernel
    if not rows.classes:  # the head predicts the standardised target
        task = RunInfo.of(algo).require_task()
        kernel, bias = kernel / task.spread, (bias - task.center) / task.spread
    return outcome, {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
