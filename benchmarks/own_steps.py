"""`train_steps` against `train_epoch`, and `train_step` against a bare jitted step.

    python benchmarks/own_steps.py [--only small-mlp] [--rounds 9]

All four run in one process, and take turns of one epoch each. A ratio is taken within a round.
trainalgo logs as it does by default. `train_step` and the bare step get the same NumPy
batches from the host; the bare step donates its state and returns only the loss.
"""

import argparse
import functools
import tempfile
import time

import jax
import optax
from contenders.bare_jax import decayed
from harness.report import spread, table
from harness.targets import ratios
from workloads import DECAY, EPSILON, RATE, WORKLOADS

from trainalgo.algos import Aux, Checkpoints, Execution, TrainingAlgo
from trainalgo.data import Dataset


def cross_entropy(logits: jax.Array, batch: dict) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"]).mean()


class Turns(TrainingAlgo):
    def _loss(self, params, state, batch, ctx):
        logits, state = self.apply(params, state, ctx, batch["features"])
        return cross_entropy(logits, batch), Aux(state)

    def run(self):
        return self.fit()


def own_turns(work, folder: str, body):
    """Each `next` is one whole turn of `epoch_loop`, whose body is `body(algo)`."""
    options = {"checkpoints": Checkpoints(keep=0)}  # a generator cannot be saved
    options |= {
        "learning_rate": RATE,
        "weight_decay": DECAY,
        "execution": Execution(progress=False),
    }
    algo = Turns(folder, Dataset(work.data()), work.batch_size, work.model, epochs=999, **options)
    for _ in algo.epoch_loop():
        body(algo)
        jax.block_until_ready(algo.train_state.step)
        yield


def bare_turns(work, batches: list[dict]):
    optimizer = optax.adamw(RATE, eps=EPSILON, weight_decay=DECAY, mask=decayed)
    model = work.model

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, moments, batch):
        def loss_at(params):
            return cross_entropy(model.apply({"params": params}, batch["features"]), batch)

        loss, gradients = jax.value_and_grad(loss_at)(params)
        updates, moments = optimizer.update(gradients, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    params = model.init(jax.random.key(0), batches[0]["features"])["params"]
    moments = optimizer.init(params)
    while True:
        for batch in batches:
            params, moments, loss = step(params, moments, batch)
        loss.block_until_ready()
        yield


def measure(name: str, rounds: int) -> list[str]:
    work = WORKLOADS[name]
    data, size, steps = work.data(), work.batch_size, work.steps_per_epoch
    batches = [{k: a[i * size : (i + 1) * size] for k, a in data.items()} for i in range(steps)]

    def step_by_step(algo):
        for batch in batches:
            algo.train_step(batch)

    with tempfile.TemporaryDirectory() as folder:
        turns = {
            "epoch": own_turns(work, f"{folder}/epoch", Turns.train_epoch),
            "steps": own_turns(work, f"{folder}/steps", lambda algo: algo.train_steps(steps)),
            "step": own_turns(work, f"{folder}/step", step_by_step),
            "bare": bare_turns(work, batches),
        }
        speeds = {way: [] for way in turns}
        for _ in range(rounds + 2):  # the first two compile and warm up
            for way, turn in turns.items():
                start = time.perf_counter()
                next(turn)
                speeds[way].append(steps / (time.perf_counter() - start))
        for turn in reversed(turns.values()):
            turn.close()
    epoch, several, single, bare = (found[2:] for found in speeds.values())
    return [
        work.title,
        spread(ratios(several, epoch)),
        spread(single, ",.0f"),
        spread(ratios(single, bare)),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["small-mlp", "wide-mlp", "small-cnn"])
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    header = ["Workload", "train_steps over train_epoch", "train_step, a second", "Over bare JAX"]
    print(table(header, [measure(name, flags.rounds) for name in flags.only]))
