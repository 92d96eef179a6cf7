"""Distillation: a small student learns from a frozen teacher's outputs, without labels."""

import jax
import optax

from trainalgo.algos import Aux, SupervisedTraining, TrainingAlgo
from trainalgo.data import load_dataset
from trainalgo.models import MLP


class Distillation(TrainingAlgo):
    temperature = 2.0
    traced_settings = ("temperature",)  # so that changing it compiles nothing

    def __init__(self, *args, teacher, teacher_params, **kwargs):
        super().__init__(*args, **kwargs)
        # Arrays on `self` are inputs of the step. Only `params` is trained.
        self.teacher, self.teacher_params = teacher, teacher_params

    def _loss(self, params, state, batch, ctx):
        taught = self.teacher.apply({"params": self.teacher_params}, batch["features"])
        logits, state = self.apply(params, state, ctx, batch["features"])
        soft = jax.nn.softmax(taught / self.temperature)
        kl = optax.kl_divergence(jax.nn.log_softmax(logits / self.temperature), soft)
        metrics = {"accuracy": logits.argmax(-1) == batch["target"]}
        return self.temperature**2 * kl.mean(), Aux(state, metrics)

    def run(self):
        return self.fit()


def build(logdir, epochs=40, **options):
    data, teacher = load_dataset("digits"), MLP(10, (128, 128))
    params, _ = SupervisedTraining(None, data, 64, teacher, learning_rate=3e-3, epochs=20).run()
    options |= {"teacher": teacher, "teacher_params": params, "epochs": epochs}
    return Distillation(logdir, data, 64, MLP(10, (24,)), learning_rate=1e-2, **options)


if __name__ == "__main__":
    algo = build("runs/distillation")
    algo.run()
    print(algo.evaluate("test"))
