"""Plain Flax Linen models, usable without the rest of trainalgo.

The slot models take videos. Each of the others has a field `outputs`, is called as
`model(x, train=False)` and returns `[batch, outputs]`.
"""

from trainalgo.models.cnn import CNN
from trainalgo.models.mlp import MLP
from trainalgo.models.residual_mlp import ResidualMLP
from trainalgo.models.resnet import ResNet
from trainalgo.models.slot_model import SlotModel
from trainalgo.models.slot_papers import InvariantSlotAttention, SAVi, SlotAttention
from trainalgo.models.vit import ViT

__all__ = [
    "CNN",
    "MLP",
    "InvariantSlotAttention",
    "ResNet",
    "ResidualMLP",
    "SAVi",
    "SlotAttention",
    "SlotModel",
    "ViT",
]
