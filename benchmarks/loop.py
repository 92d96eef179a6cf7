"""`run()`, with logging, guards and checkpoints on, against loops written by hand.

Every contender trains the same model on the same rows with AdamW, reshuffling each epoch. Each is
compiled first; then they take turns, and each ratio is the median over the rounds.

    python benchmarks/loop.py [--rounds 11] [--only small-mlp]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import optax
from workloads import WORKLOADS, Workload

from trainalgo.algos import Execution, SupervisedTraining, TrainingAlgo
from trainalgo.data import Dataset

RATE, DECAY = 1e-3, 1e-2
Contender = Callable[[int], None]  # trains for that many epochs


def cross_entropy(model, params, features, labels):
    logits = model.apply({"params": params}, features)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def shuffles(work: Workload, epochs: int):
    random = np.random.default_rng(0)
    for _ in range(epochs):
        order = random.permutation(work.batch_size * work.steps_per_epoch).astype(np.int32)
        yield order.reshape(-1, work.batch_size)


def bare(work: Workload, arrays, scanned: bool) -> Contender:
    """Data on the device and a donated step, with no metrics, guard or logging."""
    data = jax.device_put(arrays)
    params = work.model.init(jax.random.key(0), arrays[0][:1])["params"]
    optimizer = optax.adamw(RATE, weight_decay=DECAY)
    carry = (params, optimizer.init(params))

    def step(carry, data, rows):
        params, state = carry
        gradients = jax.grad(cross_entropy, 1)(work.model, params, data[0][rows], data[1][rows])
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def epoch(carry, data, order):
        return jax.lax.scan(lambda carry, rows: (step(carry, data, rows), None), carry, order)[0]

    compiled = jax.jit(epoch if scanned else step, donate_argnums=0)

    def train(epochs: int) -> None:
        nonlocal carry
        for order in shuffles(work, epochs):
            for rows in [order] if scanned else order:
                carry = compiled(carry, data, rows)
        jax.block_until_ready(carry)

    return train


class ByHand(TrainingAlgo):
    def _loss(self, params, features, labels):
        return cross_entropy(self.model, params, features, labels), None

    def run(self):
        grad_fn, train = self.get_grad_fn(), self.dataset["train"]
        for order in shuffles(self.work, self.epochs):
            for rows in order:
                gradients, _ = grad_fn(self.params, train["features"][rows], train["target"][rows])
                self.params, self.optimizer_state = self.update_model(
                    self.params, gradients, self.optimizer_state
                )
                self.update_rngs()
        return jax.block_until_ready((self.params, self.state))


def by_hand(work: Workload, arrays) -> Contender:
    algo = ByHand(None, Dataset(arrays), work.batch_size, work.model, weight_decay=DECAY)
    algo.work = work

    def train(epochs: int) -> None:
        algo.epochs = epochs
        algo.run()

    return train


def engine(work: Workload, arrays, logdir: str, loop: str) -> Contender:
    algo = SupervisedTraining(
        logdir,
        Dataset(arrays),
        work.batch_size,
        work.model,
        learning_rate=RATE,
        weight_decay=DECAY,
        epochs=0,
        execution=Execution(loop=loop),
    )

    def train(epochs: int) -> None:
        algo.epochs += epochs
        jax.block_until_ready(algo.run())

    return train


def steps_per_second(work: Workload, train: Contender, epochs: int) -> float:
    start = time.perf_counter()
    train(epochs)
    return epochs * work.steps_per_epoch / (time.perf_counter() - start)


def compare(name: str, rounds: int, loop: str, logdir: str) -> None:
    work = WORKLOADS[name]
    arrays = work.arrays()
    contenders = {
        "bare, per step": bare(work, arrays, scanned=False),
        "run()": engine(work, arrays, logdir, loop),  # between the two that it is compared with
        "bare, scanned": bare(work, arrays, scanned=True),
        "by hand": by_hand(work, arrays),
    }
    for train in contenders.values():
        train(1)
    # A contender that is far behind gets one epoch a round; it decides no ratio that is close.
    first = {label: steps_per_second(work, train, 1) for label, train in contenders.items()}
    behind = {label for label in first if first[label] < max(first.values()) / 2} - {"run()"}
    speeds = {label: [] for label in contenders}
    for index in range(rounds):
        for label in list(contenders)[:: 1 if index % 2 else -1]:
            epochs = 1 if label in behind else work.epochs
            speeds[label].append(steps_per_second(work, contenders[label], epochs))

    print(f"\n{name}, {work.steps:,} steps a round")
    for label, values in speeds.items():
        print(f"  {label:16}{statistics.median(values):9.0f} steps/s")
    best = max(("bare, per step", "bare, scanned"), key=lambda x: statistics.median(speeds[x]))
    for label in (best, "by hand"):
        ratios = np.divide(speeds["run()"], speeds[label])
        print(
            f"  run() / {label}: {np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--loop", choices=("auto", "compiled", "python"), default="auto")
    flags = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in [flags.only] if flags.only else WORKLOADS:
        with tempfile.TemporaryDirectory() as logdir:
            compare(name, flags.rounds, flags.loop, logdir)
