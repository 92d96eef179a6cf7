"""Flow matching: a velocity carries noise to digits, and TensorBoard shows where it leads."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.data import load_dataset
from trainalgo.models import MLP


class Velocity(nn.Module):
    @nn.compact
    def __call__(self, x, t):
        inputs = jnp.hstack([x.reshape(len(x), -1), jnp.cos(t[:, None] * jnp.arange(1, 9))])
        shift, scale = jnp.split(MLP(2 * x[0].size, (192, 192))(inputs), 2, axis=-1)
        return shift.reshape(x.shape) + scale.reshape(x.shape) * x


class FlowMatching(TrainingAlgo):
    def model_inputs(self, batch):
        return batch["features"], jnp.zeros(len(batch["features"]))

    def _loss(self, params, state, batch, ctx):
        images = 2 * batch["features"] - 1
        noise = jax.random.normal(ctx.rng("noise"), images.shape)
        t = jax.random.uniform(ctx.rng("time"), (len(images),))
        between = noise + t[:, None, None, None] * (images - noise)
        velocity, state = self.apply(params, state, ctx, between, t)
        return ((velocity - (images - noise)) ** 2).mean(), Aux(state)

    def sample(self, count, steps=20):
        """Images `[count, 8, 8, 1]`, by Euler's method and always from the same noise."""
        x = np.random.default_rng(0).standard_normal((count, 8, 8, 1), np.float32)
        for t in np.arange(steps) / steps:
            x = x + self.infer(x, np.full(count, t)) / steps
        return ((x + 1) / 2).clip(0, 1)

    def run(self):
        for _ in self.epoch_loop():
            self.train_epoch()
            self.evaluate("validation")
            sheet = np.vstack([np.hstack(row) for row in np.split(self.sample(64), 8)])
            self.writer.add_image("samples", sheet, self.step, dataformats="HWC")
        return self.params, self.state


def build(logdir, steps=3000, steps_per_epoch=300, **options):
    options |= {"steps": steps, "steps_per_epoch": steps_per_epoch, "schedule": "cosine"}
    data = load_dataset("digits")
    return FlowMatching(logdir, data, 64, Velocity(), learning_rate=4e-3, **options)


if __name__ == "__main__":
    algo = build("runs/flow_matching")
    algo.run()
    print(algo.evaluate("test"))
