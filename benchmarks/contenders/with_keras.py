"""Keras on JAX: one silent `fit` on NumPy arrays, with no metric but the loss."""

from typing import Any

import jax
import keras
from workloads import DECAY, EPSILON, RATE, Workload

from contenders.job import Job, Tree


def network(work: Workload, params: Tree) -> keras.Model:
    def starting(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "kernel_initializer": lambda *_, **__: params[name]["kernel"],
            "bias_initializer": lambda *_, **__: params[name]["bias"],
        }

    layers = [keras.Input(work.example)]
    for index, width in enumerate(work.widths):
        if work.kind == "cnn":
            options = starting(f"conv_{index}")
            layers.append(keras.layers.Conv2D(width, 3, 2, "same", activation="relu", **options))
        else:
            layers.append(keras.layers.Dense(width, "relu", **starting(f"dense_{index}")))
    if work.kind == "cnn":
        layers.append(keras.layers.Flatten())
    return keras.Sequential([*layers, keras.layers.Dense(work.classes, **starting("head"))])


def report_first_step(job: Job, model: keras.Model) -> None:
    """A callback on batches would make Keras wait for every step, so one call is wrapped."""
    model.make_train_function()
    step = model.train_function

    def first(*args: Any) -> Any:
        model.train_function = step
        result = step(*args)
        job.step_done(jax.block_until_ready, result)
        return result

    model.train_function = first


def train(job: Job) -> None:
    def params_now() -> Tree:
        layers = [layer for layer in model.layers if layer.weights]
        return {x.name: {"kernel": x.kernel.numpy(), "bias": x.bias.numpy()} for x in layers}

    class EpochDone(keras.callbacks.Callback):
        def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
            job.epoch_done(lambda: None, params_now)  # the logs were read from the device

    job.use_jax_cache()
    data, model = job.data(), network(job.work, job.variables()["params"])
    optimizer = keras.optimizers.AdamW(RATE, weight_decay=DECAY, epsilon=EPSILON)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=int(job.variant.split()[0]),
        jit_compile=True,
    )
    report_first_step(job, model)
    options = {"epochs": job.epochs, "verbose": 0, "callbacks": [EpochDone()]}
    model.fit(data["features"], data["target"], job.work.batch_size, **options)
