"""A live algorithm's forward pass in evaluation mode."""

from typing import Any

from ..step.state import TrainState, make_context


def infer_batch(algo: Any, weights: TrainState, method: str, *inputs: Any, **named: Any) -> Any:
    ctx = make_context(weights, False, 0)
    return algo.apply(weights.params, weights.state, ctx, *inputs, method=method, **named)[0]
