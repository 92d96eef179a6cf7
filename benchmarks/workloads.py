"""The models and synthetic data that the benchmarks share."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import numpy as np

from trainalgo.models import MLP


class StridedCNN(nn.Module):
    """Written with `nn.Conv`, as a user would write it."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (16, 32):
            x = nn.relu(nn.Conv(channels, (3, 3), strides=2)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    example: tuple[int, ...]
    classes: int
    batch_size: int
    steps_per_epoch: int
    epochs: int

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Gaussian features, labelled by a noisy linear rule so that the loss stays of order 1."""
        random = np.random.default_rng(0)
        rows = self.batch_size * self.steps_per_epoch
        features = random.standard_normal((rows, *self.example), np.float32)
        flat = features.reshape(rows, -1)
        scores = flat @ random.standard_normal((flat.shape[1], self.classes)) / flat.shape[1] ** 0.5
        return features, (scores + random.gumbel(size=scores.shape)).argmax(1).astype(np.int32)


WORKLOADS = {
    "small-mlp": Workload(MLP(7, hidden=(64, 64)), (54,), 7, 128, 700, 30),
    "wide-mlp": Workload(MLP(2, hidden=(256,) * 4), (108,), 2, 512, 200, 4),
    "small-cnn": Workload(StridedCNN(), (28, 28, 1), 10, 128, 50, 12),
}
