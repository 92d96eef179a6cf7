"""Plain Flax Linen models, usable without the rest of trainalgo.

Each has a field `outputs`, is called as `model(x, train=False)` and returns `[batch, outputs]`.
"""

from trainalgo.models.cnn import CNN
from trainalgo.models.mlp import MLP
from trainalgo.models.residual_mlp import ResidualMLP
from trainalgo.models.resnet import ResNet
from trainalgo.models.vit import ViT

__all__ = ["CNN", "MLP", "ResNet", "ResidualMLP", "ViT"]
