"""FixMatch on 40 labels: each step draws seven unlabelled rows for every labelled one."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import Dataset, load_dataset
from trainalgo.models import MLP

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def augment(key, images, strength):
    """Adds noise, and blanks some pixels."""
    noise_key, blank_key = jax.random.split(key)
    kept = jax.random.bernoulli(blank_key, 1 - strength / 2, images.shape)
    return kept * images + strength * jax.random.normal(noise_key, images.shape)


class FixMatch(TrainingAlgo):
    threshold, weak, strong = 0.8, 0.05, 0.35

    def _loss(self, params, state, batch, ctx):
        x = augment(ctx.rng("labelled"), batch["features"], self.weak * ctx.training)
        logits, state = self.apply(params, state, ctx, x)
        loss = cross_entropy(logits, batch["target"]).mean()
        metrics = {"accuracy": logits.argmax(-1) == batch["target"]}
        if ctx.training:
            u = batch["unlabelled"]["features"]
            guess, _ = self.apply(params, state, ctx, augment(ctx.rng("weak"), u, self.weak))
            logits, _ = self.apply(params, state, ctx, augment(ctx.rng("strong"), u, self.strong))
            # The paper's distribution alignment keeps one class from taking over another.
            guess -= jnp.log(jax.nn.softmax(guess).mean(0))
            metrics["confident"] = jax.nn.softmax(guess).max(-1) >= self.threshold
            loss += (metrics["confident"] * cross_entropy(logits, guess.argmax(-1))).mean()
        return loss, Aux(state, metrics)

    def run(self):
        return self.fit()


def build(logdir, steps=2000, steps_per_epoch=200, **options):
    digits = load_dataset("digits")
    x, y = digits["train"]["features"], digits["train"]["target"]
    known = np.concatenate([np.flatnonzero(y == digit)[:4] for digit in range(10)])
    data = Dataset((x[known], y[known]), digits["validation"], digits["test"], unlabelled=x)
    options |= {"steps": steps, "steps_per_epoch": steps_per_epoch, "learning_rate": 3e-3}
    return FixMatch(logdir, data, 16, MLP(10, (128,)), side_batches={"unlabelled": 112}, **options)


if __name__ == "__main__":
    algo = build("runs/fixmatch")
    algo.run()
    print(algo.evaluate("test"))
