"""Optimisers of Optax that keep a rate or weights in their state, or need more than gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import assert_close, make, regression_data

from trainalgo.algos import ConfigError, EarlyStopping, Group, Optimization, Schedule, load_run

DATA = regression_data(16)


def loss(params, split="train"):
    x, y = DATA[split]["features"], DATA[split]["target"]
    return jnp.square((x @ params["kernel"] + params["bias"])[:, 0] - y).mean()


def whole_batches(optimizer, epochs=5, **options):
    return make(data=DATA, optimizer=optimizer, epochs=epochs, **options)


def by_optax(tx, params, steps=5, **extra):
    @jax.jit
    def step(params, state):
        at = getattr(params, "fast", params)
        updates, state = tx.update(jax.grad(loss)(at), state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def injected(rate):
    return optax.chain(optax.clip(9.0), optax.inject_hyperparams(optax.sgd)(learning_rate=rate))


def test_a_rate_in_the_state_follows_the_schedule_and_later_assignments():
    def halve(algo, row):
        algo.learning_rate /= 2

    schedule = Schedule("constant * linear_warmup", warmup_steps=2)  # it starts at zero
    algo = whole_batches(injected, learning_rate=0.1, schedule=schedule, callbacks=[halve])
    rates = jnp.array([0, 0.025, 0.025, 0.0125, 0.00625])
    expected = by_optax(optax.chain(optax.clip(9.0), optax.sgd(lambda t: rates[t])), algo.params)
    assert_close(algo.run()[0], expected[0])


def test_rprop_starts_at_the_rate_and_adapts_from_there():
    algo = whole_batches(optax.rprop, learning_rate=0.01)
    expected = by_optax(optax.rprop(0.01), algo.params)[0]
    assert_close(algo.run()[0], expected)


@pytest.mark.parametrize("finished", [False, True])
def test_schedule_free_is_evaluated_returned_and_loaded_at_its_average(finished, tmp_path):
    tx = contrib.schedule_free_adamw(0.2)
    options = {} if finished else {"learning_rate": 0.2, "early_stopping": EarlyStopping()}
    algo = whole_batches(
        tx if finished else contrib.schedule_free_adamw, logdir=tmp_path, **options
    )
    stepped, state = by_optax(tx, algo.params)
    expected = contrib.schedule_free_eval_params(state, stepped)
    assert abs(loss(expected) - loss(stepped)) > 0.05
    assert_close(algo.run()[0], expected)
    assert_close(load_run(tmp_path).params, expected)
    assert_close(algo.history["validation/loss"].iloc[-1], loss(expected, "validation"))


def test_schedule_free_in_one_group_resumes_from_its_training_weights(tmp_path):
    def build(logdir, epochs):
        groups = [Group("kernel", optimizer=contrib.schedule_free_sgd)]
        return whole_batches("sgd", epochs, logdir=logdir, learning_rate=0.1, groups=groups)

    parts = {"kernel": contrib.schedule_free_sgd(0.1), "bias": optax.sgd(0.1)}
    tx = optax.multi_transform(parts, {"kernel": "kernel", "bias": "bias"})
    stepped, state = by_optax(tx, build(None, 5).params)
    z = state.inner_states["kernel"].inner_state.z["kernel"]
    build(tmp_path, 2).run()
    expected = {"bias": stepped["bias"], "kernel": (stepped["kernel"] - 0.1 * z) / 0.9}
    assert_close(build(tmp_path, 5).run()[0], expected)


def test_lookahead_returns_its_slow_weights():
    algo = whole_batches(lambda rate: optax.lookahead(optax.sgd(rate), 2, 0.5), learning_rate=0.1)
    start = optax.LookaheadParams.init_synced(algo.params)
    expected = by_optax(optax.lookahead(optax.sgd(0.1), 2, 0.5), start)[0]
    assert_close(algo.run()[0], expected.slow)


@pytest.mark.parametrize("opaque", [False, True])
def test_sam_is_never_returned_at_the_top_of_its_ascent(opaque):
    ascent = optax.chain(contrib.normalize(), optax.sgd(0.3))
    tx = contrib.sam(optax.sgd(0.1), ascent, opaque_mode=opaque)
    algo = whole_batches(tx, optimization=Optimization(microbatches=2))
    steps = 5 if opaque else 4
    expected = by_optax(tx, algo.params, steps, grad_fn=lambda p, _: jax.grad(loss)(p))[0]
    assert_close(algo.run()[0], expected)


def test_sophia_gets_the_loss_for_its_curvature():
    algo = whole_batches(contrib.sophia(0.1))
    expected = by_optax(contrib.sophia(0.1), algo.params, obj_fn=loss)[0]
    assert_close(algo.run()[0], expected)


def test_private_sgd_is_refused_a_batch_gradient_and_takes_one_for_each_example():
    algo = whole_batches(contrib.dpsgd(0.1, l2_norm_clip=1.0, noise_multiplier=0.0, key=0))
    with pytest.raises(ConfigError, match="each example's gradient"):
        algo.run()
    each = jax.tree.map(lambda p: jnp.ones((3, *p.shape)), algo.params)
    new = algo.update_model(algo.params, each, algo.optimizer_state)[0]
    assert_close(new, jax.tree.map(lambda p: p - 0.1 / np.sqrt(5), algo.params))


def test_an_optimiser_that_cannot_be_made_or_served_is_named():
    with pytest.raises(ConfigError, match=r"group 'default'.*l2_norm_clip"):
        whole_batches(contrib.dpsgd).run()
    for tx, cause in [
        (optax.lbfgs(), "update_model does not"),
        (contrib.schedule_free_sgd(0.1), "keeps both"),
    ]:
        algo = whole_batches(tx)
        with pytest.raises(ConfigError, match=cause):
            algo.update_model(algo.params, algo.params, algo.optimizer_state)


def test_a_warm_start_replaces_the_weights_inside_the_optimiser():
    source = {"kernel": jnp.ones((4, 1)), "bias": jnp.ones(1)}
    algo = whole_batches(contrib.schedule_free_sgd, epochs=1, learning_rate=1e-6)
    algo.parameter_table()  # it makes the optimiser's state
    algo.warm_start(source)
    assert_close(algo.run()[0], source, 1e-4)


@pytest.mark.parametrize("every", [1, 2])
def test_weight_decay_under_schedule_free_is_its_own_kind(every):
    def optimizer(rate, decay=0.0):
        kernel = optax.add_decayed_weights(decay, {"kernel": True, "bias": False})
        inner = contrib.schedule_free(optax.chain(kernel, optax.sgd(rate)), rate)
        return optax.MultiSteps(inner, every)

    algo = whole_batches(optimizer, epochs=6, learning_rate=0.1, weight_decay=2.0)
    stepped, state = by_optax(optimizer(0.1, 2.0), algo.params, 6)
    assert_close(algo.run()[0], contrib.schedule_free_eval_params(state.inner_opt_state, stepped))


def test_schedule_free_over_flattened_parameters_is_refused():
    with pytest.raises(ConfigError, match=r"out of optax\.flatten"):
        whole_batches(optax.flatten(contrib.schedule_free_sgd(0.1))).run()
