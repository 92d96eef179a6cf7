"""A physics-informed network, with no data: Adam gets near, and L-BFGS finishes.

It solves the damped oscillator u'' + 2 u' + 65 u = 0 on [0, 1], from u(0) = 1 and u'(0) = -1.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.models import MLP


def derivative(f):
    """Of a function that acts on each point alone."""
    return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]


class PINN(TrainingAlgo):
    adam_epochs = 5

    def model_inputs(self, batch):
        return (jnp.zeros((1, 1)),)

    def _loss(self, params, state, batch, ctx):
        def u(t):
            return self.apply(params, state, ctx, t)[0]

        du, t = derivative(u), jnp.linspace(0, 1, 64)[:, None]  # L-BFGS needs fixed points
        equation = (((derivative(du)(t) + 2 * du(t)) / 65 + u(t)) ** 2).mean()
        start = ((u(t[:1]) - 1) ** 2 + ((du(t[:1]) + 1) / 8) ** 2).sum()
        return 10 * equation + start, Aux(state, {"equation": equation, "start": start})

    def epoch_metrics(self):
        t = np.linspace(0, 1, 201)[:, None]
        return {"error": abs(self.infer(t) - np.exp(-t) * np.cos(8 * t)).max()}

    def run(self):
        for epoch in self.epoch_loop():
            if epoch == self.adam_epochs:
                self.optimizer = optax.lbfgs()
            self.train_epoch()
        return self.params, self.state


def build(logdir, steps=2000, steps_per_epoch=200, **options):
    options |= {"steps": steps, "steps_per_epoch": steps_per_epoch, "learning_rate": 1e-2}
    return PINN(logdir, None, None, MLP(1, (24, 24), activation="tanh"), **options)


if __name__ == "__main__":
    algo = build("runs/pinn")
    algo.run()
    print(algo.history[["step", "train/loss", "error"]])
