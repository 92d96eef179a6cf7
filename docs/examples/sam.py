"""Sharpness-aware minimisation: each update takes its gradient from the worst weights nearby."""

import jax
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import load_dataset
from trainalgo.models import MLP


class SAM(TrainingAlgo):
    radius = 0.2

    def _loss(self, params, state, batch, ctx):
        logits, state = self.apply(params, state, ctx, batch["features"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"])
        return losses.mean(), Aux(state, {"accuracy": logits.argmax(-1) == batch["target"]})

    def differentiate(self, loss, params, batch, ctx):
        value, uphill = super().differentiate(loss, params, batch, ctx)
        scale = self.radius / (optax.tree.norm(uphill) + 1e-12)
        worst = jax.tree.map(lambda weight, slope: weight + scale * slope, params, uphill)
        _, gradients = super().differentiate(loss, worst, batch, ctx)
        return value, gradients  # the metrics and statistics are those of the true weights

    def run(self):
        return self.fit()


def build(logdir, epochs=40, **options):
    options |= {"optimizer": "sgd", "learning_rate": 0.3, "epochs": epochs}
    return SAM(logdir, load_dataset("digits"), 64, MLP(10, (64,)), **options)


if __name__ == "__main__":
    algo = build("runs/sam")
    algo.run()
    print(algo.evaluate("test"))
