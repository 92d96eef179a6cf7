"""REINFORCE balances a pole on a cart. Each batch is played by the weights as they are then."""

import numpy as np
import optax

from trainalgo.algos import Aux, TrainingAlgo
from trainalgo.models import MLP


def push(carts, right):
    """Carts `[games, 4]`, 20 ms after a push to the left or right."""
    _, speed, angle, spin = carts.T
    force = (np.where(right, 10, -10) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - force * np.cos(angle)) / (2 / 3 - np.cos(angle) ** 2 / 22)
    return carts + 0.02 * np.stack([speed, force - turn * np.cos(angle) / 22, spin, turn], -1)


def play(policy, random, games=32, moves=100):
    """Arrays `[games, moves, ...]`. A move earns 1 until the pole tips or the cart leaves."""
    carts, alive, played = random.uniform(-0.05, 0.05, (games, 4)), np.ones(games, bool), []
    for _ in range(moves):
        action = (policy(carts) + random.gumbel(size=(games, 2))).argmax(-1)
        played.append((carts, action, alive))
        carts = np.where(alive[:, None], push(carts, action), carts)
        alive = alive & (abs(carts[:, 0]) < 2.4) & (abs(carts[:, 2]) < 0.21)
    carts, action, alive = (np.stack(column, 1) for column in zip(*played, strict=True))
    return {"carts": carts, "action": action, "alive": alive}


class Reinforce(TrainingAlgo):
    def model_inputs(self, batch):
        return (np.zeros((1, 4)),)

    def _loss(self, params, state, batch, ctx):
        logits, state = self.apply(params, state, ctx, batch["carts"].reshape(-1, 4))
        surprise = optax.softmax_cross_entropy_with_integer_labels(logits, batch["action"].ravel())
        alive = batch["alive"]
        to_come = alive[:, ::-1].cumsum(1)[:, ::-1]
        advantage = alive * (to_come - to_come.sum(0) / alive.sum(0).clip(1))
        return (surprise * advantage.ravel()).mean(), Aux(state, {"return": alive.sum(1)})

    def run(self):
        random = np.random.default_rng(self.seed)
        for _ in self.epoch_loop():
            for _ in range(5):
                self.train_step(play(self.infer, random))
        return self.params, self.state


def build(logdir, steps=25, **options):
    return Reinforce(logdir, None, None, MLP(2, (32,)), learning_rate=2e-2, steps=steps, **options)


if __name__ == "__main__":
    algo = build("runs/policy_gradient")
    algo.run()
    print(algo.history[["step", "train/return"]])
