"""A variational autoencoder whose KL weight rises with `ctx.step`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import load_dataset
from trainalgo.models import MLP


class VAE(nn.Module):
    latents: int = 8

    @nn.compact
    def __call__(self, images):
        mean, log_variance = jnp.split(MLP(2 * self.latents, (128,))(images), 2, axis=-1)
        noise = jax.random.normal(self.make_rng("latent"), mean.shape)
        logits = MLP(images[0].size, (128,))(mean + jnp.exp(log_variance / 2) * noise)
        return logits.reshape(images.shape), mean, log_variance


class VAETraining(TrainingAlgo):
    anneal_steps = 300

    def _loss(self, params, state, batch, ctx):
        images = batch["features"]
        (logits, mean, log_variance), state = self.apply(params, state, ctx, images)
        error = optax.sigmoid_binary_cross_entropy(logits, images).sum((1, 2, 3))
        kl = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
        # Evaluation uses the full weight, so that all epochs are judged by the same bound.
        beta = jnp.minimum(ctx.step / self.anneal_steps, 1) if ctx.training else 1.0
        metrics = {"reconstruction": error, "kl": kl, "beta": beta}
        return (error + beta * kl).mean(), Aux(state, metrics)

    def run(self):
        return self.fit()


def build(logdir, epochs=40, **options):
    data = load_dataset("digits")
    return VAETraining(logdir, data, 64, VAE(), learning_rate=3e-3, epochs=epochs, **options)


if __name__ == "__main__":
    algo = build("runs/vae")
    algo.run()
    print(algo.evaluate("test"))
