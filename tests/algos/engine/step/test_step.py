"""The step as a function of values, against NumPy. No algorithm object is made."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from trainalgo.algos import (
    Aux,
    Group,
    Hyper,
    Optimization,
    Phase,
    Schedule,
    StepSpec,
    TrainState,
    train_step,
)
from trainalgo.algos.engine.step.optimizers import init_optimizer
from trainalgo.algos.engine.step.state import seeded_rngs
from trainalgo.algos.engine.step.step import eval_step

RANDOM = np.random.default_rng(0)
BATCH = {"x": RANDOM.normal(size=(8, 3)), "y": RANDOM.normal(size=8)}
KERNEL, BIAS = np.array([0.5, -1.0, 2.0]), 0.25


def squared_error(params, state, batch, ctx):
    error = batch["x"] @ params["kernel"] + params["bias"] - batch["y"]
    return (error**2).mean(), Aux(metrics={"mae": abs(error)})


def by_numpy(kernel, bias):
    """The errors, and the gradients of the kernel and the bias."""
    error = BATCH["x"] @ kernel + bias - BATCH["y"]
    return error, 2 * BATCH["x"].T @ error / len(error), 2 * error.mean()


def start(algo_state=None, phases=(Phase("main", squared_error),), **settings):  # noqa: B008
    spec = StepSpec(phases, optimizer="sgd", **settings)
    params, zero = {"kernel": jnp.float32(KERNEL), "bias": jnp.float32(BIAS)}, jnp.int32(0)
    moments = init_optimizer(spec, params)
    return spec, TrainState(zero, seeded_rngs(0), params, {}, moments, algo_state, None, zero, zero)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_a_step_descends_and_decays_the_kernel_alone(microbatches):
    spec, train = start(optimization=Optimization(microbatches=microbatches))
    new, report = train_step(spec, Hyper(learning_rate=0.1, weight_decay=0.5), train, BATCH)
    error, kernel_gradient, bias_gradient = by_numpy(KERNEL, BIAS)
    expected = KERNEL - 0.1 * (kernel_gradient + 0.5 * KERNEL)
    np.testing.assert_allclose(new.params["kernel"], expected, 1e-5)
    np.testing.assert_allclose(new.params["bias"], BIAS - 0.1 * bias_gradient, 1e-5)
    assert report.means() == pytest.approx({"loss": (error**2).mean(), "mae": abs(error).mean()})
    assert (new.step, train.step) == (1, 0)
    np.testing.assert_array_equal(train.params["kernel"], KERNEL)


def test_one_trace_serves_many_hypers_at_once():
    spec, train = start(schedule=Schedule("cosine"), groups=(Group("bias", frozen=True),))
    step = jax.jit(jax.vmap(functools.partial(train_step, spec), (0, None, None)))
    rates, totals = np.array([0.1, 0.02]), np.array([2.0, 3.0])
    hypers = Hyper(rates, np.zeros(2), np.array([1.0, 0.5]), totals)
    first = jax.tree.map(lambda leaf: leaf[0], step(hypers, train, BATCH)[0])
    second = step(hypers, first, BATCH)[0]

    kernel = KERNEL - 0.1 * by_numpy(KERNEL, BIAS)[1]
    scheduled = rates * [1.0, 0.5] * (1 + np.cos(np.pi / totals)) / 2
    expected = kernel - scheduled[:, None] * by_numpy(kernel, BIAS)[1]
    np.testing.assert_allclose(second.params["kernel"], expected, 1e-5)
    assert second.params["bias"].tolist() == [BIAS, BIAS]


def test_phases_run_in_order_and_after_update_sees_the_result():
    phases = (Phase("a", squared_error, "kernel"), Phase("b", squared_error, "bias", None, 2.0))
    spec, train = start(
        jnp.float32(1),
        phases,
        after_update=lambda params, state, aux, ctx: ctx.algo_state + params["bias"],
    )
    new, _ = train_step(spec, Hyper(0.1), train, BATCH)
    kernel = KERNEL - 0.1 * by_numpy(KERNEL, BIAS)[1]
    bias = BIAS - 0.2 * by_numpy(kernel, BIAS)[2]
    np.testing.assert_allclose(new.params["kernel"], kernel, 1e-5)
    np.testing.assert_allclose([new.params["bias"], new.algo_state], [bias, 1 + bias], 1e-5)


def test_a_batch_that_is_not_finite_moves_only_the_counters():
    spec, train = start()
    new, _ = train_step(spec, Hyper(0.1), train, BATCH | {"y": np.full(8, np.nan)})
    np.testing.assert_array_equal(new.params["kernel"], KERNEL)
    assert (new.step, new.skipped, new.streak, new.optimizer_state["count"]) == (1, 1, 1, 0)


def test_evaluation_gives_sums_and_counts():
    spec, train = start()
    tallies, _ = eval_step(spec.phases, train, BATCH, 0)
    np.testing.assert_allclose(tallies["mae"].sums, [abs(by_numpy(KERNEL, BIAS)[0]).sum(), 8], 1e-5)


def test_the_step_loads_no_other_part_of_the_engine():
    code = "import sys, trainalgo.algos.engine.step.step; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    parts = {name.split(".")[3] for name in loaded if name.startswith("trainalgo.algos.engine.")}
    assert parts == {"step", "errors", "options"}
