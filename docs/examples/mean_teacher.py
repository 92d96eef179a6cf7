"""Mean teacher: on unlabelled rows, a student follows a moving average of itself."""

import jax
import numpy as np
import optax

from trainalgo.algos import Aux, Mean, TrainingAlgo
from trainalgo.data import Dataset, load_dataset
from trainalgo.models import MLP


class MeanTeacher(TrainingAlgo):
    decay, noise, consistency = 0.99, 0.25, 3.0

    def init_algo_state(self, params, key):
        return params  # the teacher starts as the student

    def after_update(self, algo_state, params, aux):
        return optax.incremental_update(params, algo_state, 1 - self.decay)

    def _loss(self, params, state, batch, ctx):
        x, y, known = batch["features"], batch["target"], batch["known"]
        noisy = x + ctx.training * self.noise * jax.random.normal(ctx.rng("noise"), x.shape)
        teacher, _ = self.apply(ctx.algo_state, state, ctx, x)
        student, state = self.apply(params, state, ctx, noisy)
        supervised = known * optax.softmax_cross_entropy_with_integer_labels(student, y)
        gap = ((jax.nn.softmax(student) - jax.nn.softmax(teacher)) ** 2).sum(-1)
        metrics = {"teacher_accuracy": Mean(teacher.argmax(-1) == y, weights=known)}
        loss = supervised.sum() / known.sum().clip(1) + self.consistency * gap.mean()
        return loss, Aux(state, metrics)

    def run(self):
        return self.fit()


def build(logdir, epochs=60, **options):
    splits = load_dataset("digits").splits
    for name, split in splits.items():
        every = 12 if name == "train" else 1  # one training row in twelve keeps its label
        split["known"] = np.arange(len(split["target"])) % every == 0
        split["target"] = np.where(split["known"], split["target"], 0)
    model = MLP(10, (128,))
    return MeanTeacher(logdir, Dataset(**splits), 64, model, None, 3e-3, epochs, **options)


if __name__ == "__main__":
    algo = build("runs/mean_teacher")
    algo.run()
    print(algo.evaluate("test"))
