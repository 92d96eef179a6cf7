"""The models and synthetic data that the benchmarks share. Importing it loads no framework."""

from dataclasses import dataclass
from typing import Any

import numpy as np

RATE, DECAY, EPSILON = 1e-3, 1e-2, 1e-8
SAMPLED_PIXELS = 256


@dataclass(frozen=True)
class Workload:
    """A model and its data. `epochs` is the length of the short job."""

    title: str
    kind: str
    example: tuple[int, ...]
    classes: int
    batch_size: int
    steps_per_epoch: int
    epochs: int
    widths: tuple[int, ...] = ()
    clip_norm: float | None = None

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def portable(self) -> bool:
        """Whether Keras and PyTorch have the model too."""
        return self.kind in ("mlp", "cnn")

    @property
    def model(self) -> Any:
        """The Flax module; for Q-Match, the encoder."""
        if self.kind == "cnn":
            from contenders.strided_cnn import StridedCNN

            return StridedCNN(self.widths, self.classes)
        from trainalgo.models import MLP, S5, SlotModel

        if self.kind == "q-match":
            return MLP(None, self.widths, norm="batch")
        if self.kind == "s5":
            return S5(self.classes, dropout=0.1)
        return SlotModel() if self.kind == "savi" else MLP(self.classes, self.widths)

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Gaussian features, labelled by a noisy linear rule so that the loss stays of order 1."""
        random = np.random.default_rng(0)
        rows = self.batch_size * self.steps_per_epoch
        features = random.standard_normal((rows, *self.example), np.float32)
        flat = features.reshape(rows, -1)
        scores = flat @ random.standard_normal((flat.shape[1], self.classes)) / flat.shape[1] ** 0.5
        return features, (scores + random.gumbel(size=scores.shape)).argmax(1).astype(np.int32)

    def data(self) -> dict[str, np.ndarray]:
        """The training set: whole batches, one epoch long."""
        if self.kind == "savi":
            from trainalgo.data.videos.generated.sprites import generate

            frames, size = self.example[:2]
            rows = self.batch_size * self.steps_per_epoch
            clips = generate(rows, seed=0, size=size, frames=frames)
            return {name: clips[name] for name in ("features", "boxes", "segmentations")}
        features, labels = self.arrays()
        if self.kind == "s5":  # a wave for each class, which a pooled model learns in a short job
            features += np.sin(np.outer(labels + 1, np.arange(self.example[0])) / 4)[..., None]
        return {"features": features} | ({} if self.kind == "q-match" else {"target": labels})


WORKLOADS = {
    "small-mlp": Workload("MLP 54-64-64-7", "mlp", (54,), 7, 128, 700, 3, (64, 64)),
    "wide-mlp": Workload("MLP 108-256x4-2", "mlp", (108,), 2, 512, 100, 2, (256,) * 4),
    "small-cnn": Workload("Two strided convolutions", "cnn", (28, 28, 1), 10, 128, 50, 2, (16, 32)),
    "q-match": Workload("Q-Match, 108-256x3", "q-match", (108,), 2, 256, 125, 1, (256,) * 3),
    "savi": Workload(
        "Small SAVi, 6 frames of 32x32", "savi", (6, 32, 32, 3), 0, 8, 32, 1, (), 0.05
    ),
    "s5": Workload("S5, 4 layers, 64 steps", "s5", (64, 1), 10, 32, 100, 1, (), 1.0),
}
