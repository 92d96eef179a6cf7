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


def solve(
    algo: FineTuning, rows: LabelledRows, metric: Metric
) -> tuple[Outcome, dict[str, np.ndarray]]:
    """The outcome of the best penalty, and that head's "kernel" and "bias" for `algo`."""
    own = algo.embed(inputs := rows.inputs)
    origin = own.mean(0)

    def centred(some: Inputs) -> np.ndarray:
        return (own if some["features"] is inputs["features"] else algo.embed(some)) - origin

    outcome = baselines.on_features(rows, metric, centred)
    with linear.on_one_thread():
        penalty = outcome.settings["penalty"]
        kernel, bias = linear.linear_weights(own - origin, rows.target, rows.classes, penalty)
    bias -= origin @ kernel
    if not rows.classes:  # the head predicts the standardised target
        task = RunInfo.of(algo).require_task()
        kernel, bias = kernel / task.spread, (bias - task.center) / task.spread
    return outcome, {"kernel": kernel.astype(np.float32), "bias": bias.astype(np.float32)}
