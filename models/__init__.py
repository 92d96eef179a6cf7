"""Plain Flax Linen models, usable without the rest of trainalgo.

The slot models take videos. Each of the others has a field `outputs`, is called as
`model(x, train=False)` and returns `[batch, outputs]`. Those for sequences also take `lengths`.

Each public file holds one family of models. `_fields.py` checks their fields, `revisions.py` keeps
stored weights valid across corrections, and the other underscored names are their layers.
"""

from .adatape import AdaTape
from .bert import BERT
from .cnn import CNN
from .dilated_cnn import DilatedCNN
from .fnet import FNet, Transformer
from .fold_ensemble import FoldEnsemble
from .mlp import MLP
from .residual_mlp import ResidualMLP
from .resnet import ResNet
from .s5 import S5
from .slot_model import SlotModel
from .slot_papers import (
    DINOSAUR,
    InvariantSlotAttention,
    MatchingSlots,
    SAVi,
    SlotAttention,
    SlotContrast,
    VideoSAUR,
)
from .vit import ViT

__all__ = [
    "BERT",
    "CNN",
    "DINOSAUR",
    "MLP",
    "S5",
    "AdaTape",
    "DilatedCNN",
    "FNet",
    "FoldEnsemble",
    "InvariantSlotAttention",
    "MatchingSlots",
    "ResNet",
    "ResidualMLP",
    "SAVi",
    "SlotAttention",
    "SlotContrast",
    "SlotModel",
    "Transformer",
    "ViT",
    "VideoSAUR",
]
