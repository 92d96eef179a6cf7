"""A GAN that learns a ring: each step updates the critic, then the generator."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax

from trainalgo.algos import Aux, Phase, TrainingAlgo
from trainalgo.data import Dataset
from trainalgo.models import MLP


class GAN(nn.Module):
    @nn.compact
    def __call__(self, real):
        noise = jax.random.normal(self.make_rng("noise"), (len(real), 4))
        fake = MLP(2, (64, 64), name="generator")(noise)
        critic = MLP(1, (64, 64), name="critic")
        return fake, critic(real), critic(fake)


class GANTraining(TrainingAlgo):
    def phases(self):
        adam = functools.partial(optax.adam, b1=0.5)
        return [
            Phase("critic", self.critic_loss, params="critic", optimizer=adam, rate_factor=2),
            Phase("generator", self._loss, params="generator", optimizer=adam),
        ]

    def critic_loss(self, params, state, batch, ctx):
        (_, real_score, fake_score), state = self.apply(params, state, ctx, batch["features"])
        return (nn.softplus(-real_score) + nn.softplus(fake_score)).mean(), Aux(state)

    def _loss(self, params, state, batch, ctx):
        (fake, _, fake_score), state = self.apply(params, state, ctx, batch["features"])
        off_ring = abs(jax.numpy.linalg.norm(fake, axis=-1) - 2)
        return nn.softplus(-fake_score).mean(), Aux(state, {"off_ring": off_ring})

    def run(self):
        return self.fit()


def build(logdir, epochs=80, **options):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 4096)
    ring = Dataset(2 * np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    return GANTraining(logdir, ring, 128, GAN(), epochs=epochs, schedule="cosine", **options)


if __name__ == "__main__":
    algo = build("runs/gan")
    algo.run()
    print(algo.history.tail(1))
