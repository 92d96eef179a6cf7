"""DP-SGD: each row's gradient is clipped, and their sum gets Gaussian noise.

That bounds what one row adds to one update. It does not make this run private:

- Batches are shuffled, not Poisson-sampled, so the usual accountants' epsilon does not apply.
- There is no accountant, and no epsilon is claimed.
- The logged loss and metrics are exact, and the run's folder holds hashes of the rows.
- The noise comes from the seed. Whoever has that, or a checkpoint, can draw it again.
"""

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import load_dataset
from trainalgo.models import MLP


class DPSGD(TrainingAlgo):
    max_norm, noise_multiplier = 0.5, 2.0

    def _loss(self, params, state, batch, ctx):
        logits, state = self.apply(params, state, ctx, batch["features"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["target"])
        return losses.mean(), Aux(state, {"accuracy": logits.argmax(-1) == batch["target"]})

    def differentiate(self, loss, params, batch, ctx):
        weights, unravel = ravel_pytree(params)

        def clipped_gradient(row):
            alone = jax.tree.map(lambda x: x[None], row)
            gradient = jax.grad(lambda w: loss(unravel(w), alone)[0])(weights)
            return gradient / jnp.maximum(1, jnp.linalg.norm(gradient) / self.max_norm)

        clipped = jax.vmap(clipped_gradient)(batch)  # [rows, weights]
        noise = jax.random.normal(ctx.rng("privacy"), weights.shape)
        total = clipped.sum(0) + self.noise_multiplier * self.max_norm * noise
        return loss(params, batch), unravel(total / len(clipped))

    def run(self):
        return self.fit()


def build(logdir, epochs=30, **options):
    options |= {"optimizer": "sgd", "learning_rate": 2.0, "schedule": "cosine", "epochs": epochs}
    model = MLP(10, (32,))  # without batch norm, whose statistics would get no noise
    return DPSGD(logdir, load_dataset("digits"), 128, model, **options)


if __name__ == "__main__":
    algo = build("runs/dp_sgd")
    algo.run()
    print(algo.evaluate("test"))
