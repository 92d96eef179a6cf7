"""trainalgo's `get_grad_fn`, `update_model` and `update_rngs`, on NumPy batches."""

from typing import Any

import jax
import optax
from workloads import DECAY, RATE

from contenders.job import Job, Tree
from trainalgo.algos import TrainingAlgo, enable_compilation_cache
from trainalgo.data import Dataset


class ByHand(TrainingAlgo):
    job: Job

    def _loss(self, params: Tree, features: jax.Array, labels: jax.Array) -> tuple[Any, None]:
        logits = self.model.apply({"params": params}, features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), None

    def params_now(self) -> Tree:
        return jax.block_until_ready(self.params)

    def run(self) -> tuple[Tree, Tree]:
        grad_fn, data, job = self.get_grad_fn(), self.dataset["train"], self.job
        for order in job.shuffles():
            for rows in order:
                gradients, _ = grad_fn(self.params, data["features"][rows], data["target"][rows])
                self.params, self.optimizer_state = self.update_model(
                    self.params, gradients, self.optimizer_state
                )
                self.update_rngs()
                job.step_done(self.params_now)
            job.epoch_done(self.params_now, self.params_now)
        return self.params_now(), self.state


def train(job: Job) -> None:
    enable_compilation_cache(job.cache)
    options = {"learning_rate": RATE, "weight_decay": DECAY, "params": job.variables()["params"]}
    algo = ByHand(None, Dataset(job.data()), job.work.batch_size, job.work.model, **options)
    algo.job = job
    algo.run()
