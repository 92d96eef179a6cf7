"""Data on the device and a donated step, with no metrics, guard, logging or checkpoint."""

from typing import Any

import jax
import numpy as np
import optax
from workloads import DECAY, EPSILON, RATE

from contenders.job import Job, Tree
from contenders.objectives import objective_of


def decayed(params: Tree) -> Tree:
    return jax.tree.map_with_path(
        lambda path, _: path[-1].key != "scale" and not path[-1].key.endswith("bias"), params
    )


def train(job: Job) -> None:
    job.use_jax_cache()
    objective, scanned = objective_of(job.work), job.variant == "scanned"
    optimizer = optax.adamw(RATE, eps=EPSILON, weight_decay=DECAY, mask=decayed)
    if job.work.clip_norm:
        optimizer = optax.chain(optax.clip_by_global_norm(job.work.clip_norm), optimizer)
    data, variables = jax.device_put(job.data()), job.variables()
    params, state = variables["params"], objective.first_state(variables)
    carry = jax.device_put((params, state, jax.jit(optimizer.init)(params), np.int32(0)))

    def step(carry: Any, data: Tree, rows: jax.Array) -> Any:
        params, state, moments, count = carry
        batch = {name: array.at[rows].get(mode="promise_in_bounds") for name, array in data.items()}
        key = jax.random.fold_in(jax.random.key(0), count)
        gradients, state = jax.grad(objective.loss, has_aux=True)(params, state, batch, key)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        return params, objective.after_update(state, params), moments, count + 1

    def epoch(carry: Any, data: Tree, order: jax.Array) -> Any:
        return jax.lax.scan(lambda carry, rows: (step(carry, data, rows), None), carry, order)[0]

    def params_now() -> Tree:
        return jax.block_until_ready(carry)[0]

    compiled = jax.jit(epoch if scanned else step, donate_argnums=0)
    for order in job.shuffles():
        for rows in [order] if scanned else order:
            carry = compiled(carry, data, rows)
            job.step_done(params_now)
        job.epoch_done(params_now, params_now)
    params_now()
