"""WGAN-GP learns a ring: five updates of the critic, on fresh rows, to one of the generator."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

from trainalgo.algos import Aux, Phase, TrainingAlgo
from trainalgo.data import Dataset
from trainalgo.models import MLP


class WGAN(nn.Module):
    @nn.compact
    def __call__(self, real):
        """Fake rows; the critic's scores of both; and its gradient at points between them."""
        noise = jax.random.normal(self.make_rng("noise"), (len(real), 4))
        fake = MLP(2, (48, 48), name="generator")(noise)
        critic = MLP(1, (48, 48), name="critic")
        scores = critic(real), critic(fake)
        between = real + jax.random.uniform(self.make_rng("mix"), (len(real), 1)) * (fake - real)
        return fake, *scores, jax.grad(lambda x: critic(x).sum())(between)


class WGANTraining(TrainingAlgo):
    penalty = 1.0

    def phases(self):
        adam = functools.partial(optax.adam, b1=0.5, b2=0.9)
        return [
            Phase("critic", self.critic_loss, params="critic", optimizer=adam, repeats=5),
            Phase("generator", self._loss, params="generator", optimizer=adam),
        ]

    def critic_loss(self, params, state, batch, ctx):
        (_, real, fake, gradient), state = self.apply(params, state, ctx, batch["features"])
        distance, slope = (real - fake).mean(), optax.safe_norm(gradient, 1e-6, axis=-1)
        loss = self.penalty * ((slope - 1) ** 2).mean() - distance
        return loss, Aux(state, {"distance": distance, "slope": slope})

    def _loss(self, params, state, batch, ctx):
        (_, _, fake, _), state = self.apply(params, state, ctx, batch["features"])
        return -fake.mean(), Aux(state)

    def run(self):
        return self.fit()


def build(logdir, epochs=50, **options):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 12800)
    ring = Dataset(2 * np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    return WGANTraining(logdir, ring, 64, WGAN(), None, 2e-3, epochs, schedule="cosine", **options)


if __name__ == "__main__":
    build("runs/wgan_gp").run()
