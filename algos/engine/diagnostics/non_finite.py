"""Finding where a NaN comes from: after a streak of skipped steps, or step by step."""

import sysconfig
import traceback
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..algorithm.interface import Algorithm
from ..algorithm.step_spec import gradients_of, train_step_of
from ..errors import DivergenceError, listed
from ..run_state import BodyRecord, RunState
from ..step.state import TrainState
from ..step.step import Report
from ..step.trees import Batch, Tree, global_norm, named_leaves
from ..tracing.programs import ProgramCache


def non_finite_leaves(tree: Tree) -> list[str]:
    return [name for name, leaf in named_leaves(tree).items() if not jnp.isfinite(leaf).all()]


def _what_failed(results: list[tuple[jax.Array, Tree]], params: Tree) -> str:
    losses = ", ".join(f"{float(loss):g}" for loss, _ in results)
    if names := non_finite_leaves(params):
        return f"These parameters are themselves not finite: {listed(names)}."
    if names := [name for _, gradients in results for name in non_finite_leaves(gradients)]:
        return f"The loss is {losses}, and the gradient is not finite for: {listed(names)}."
    if all(jnp.isfinite(loss) and jnp.isfinite(global_norm(g)) for loss, g in results):
        return "The loss and gradient start out finite, so look at after_update or a later phase."
    sizes = {
        name: float(jnp.abs(leaf).max(initial=0))
        for _, gradients in results
        for name, leaf in named_leaves(gradients).items()
    }
    largest = sorted(sizes, key=lambda name: -sizes[name])[:3]
    shown = listed(f"{name} ({sizes[name]:.3g})" for name in largest)
    return f"The loss is {losses}, and the gradient is largest for: {shown}."


def divergence_error(run: RunState, programs: ProgramCache, batch: Batch | None) -> DivergenceError:
    """Repeats the first of a streak of skipped steps, whose weights remain, to see what failed.

    `batch` is the caller's latest, if the steps did not draw from the feed.
    """
    train = run.train.share()
    if run.body.left_record is not None:  # the weights are to stay where they failed
        run.body = BodyRecord(run.body.opening, run.body.mark)
    last, streak = int(train.step), int(train.streak)
    # The device takes no step while the streak is at its limit. Clearing it lets the user go on.
    run.train.put(replace(train, streak=jnp.zeros_like(train.streak)), last, shared=True)
    first = last - streak
    at_first = replace(train, step=train.step - streak)
    batch = run.feed().batch(first) if batch is None else batch
    results = programs.call(gradients_of, at_first, batch)
    return DivergenceError(
        f"Training stopped at step {last}: the {streak} steps from step {first + 1} on all had a "
        f"non-finite loss or gradient. {_what_failed(results, train.params)} The weights are those "
        f"after step {first}. Lower the learning rate, clip the gradients, or find the operation "
        "at fault with Execution(debug=True)."
    )


def _users_line(error: BaseException) -> str:
    """Names the innermost line of the traceback that is neither the engine's nor a library's."""
    foreign = (str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("purelib", "stdlib")))
    places: list[traceback.FrameSummary] = []
    # For a NaN in the backward pass, JAX chains the stack of the forward operation.
    link: BaseException | None = error
    while link is not None and not places:
        frames = traceback.extract_tb(link.__traceback__)
        places = [frame for frame in frames if not frame.filename.startswith(foreign)]
        link = link.__cause__ or link.__context__
    if not places:
        return ""
    return f" at {places[-1].filename}:{places[-1].lineno}, `{places[-1].line}`"


def _raise_at_origin(algo: Algorithm, train: TrainState, batch: Batch) -> NoReturn:
    step = int(train.step) + 1
    results = gradients_of(algo, train, batch)
    # NaNs are sought first, since an infinity may be deliberate, as in an attention mask. If the
    # loss is infinite, though, that is the cause of any NaN in its gradient.
    traps = [] if any(np.isinf(loss) for loss, _ in results) else [("NaN", jax.debug_nans)]
    for kind, trap in (*traps, ("infinity", jax.debug_infs)):
        try:
            with trap(True):
                train_step_of(algo, train, batch)
        except FloatingPointError as cause:
            operation = str(cause).splitlines()[0]
            raise DivergenceError(
                f"The first {kind} of step {step} arose{_users_line(cause)}: {operation}"
            ) from cause
    raise DivergenceError(f"Step {step} is not finite. {_what_failed(results, train.params)}")


def eager_step(algo: Algorithm, train: TrainState, batch: Batch) -> tuple[TrainState, Report]:
    """One uncompiled step, so that `print` and `pdb` see values. Raises if it is not finite."""
    with jax.disable_jit():
        new, report = train_step_of(algo, train, batch)
        if new.skipped > train.skipped:
            _raise_at_origin(algo, train, batch)
    return new, report
