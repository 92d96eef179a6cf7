"""Plain Flax Linen models, usable without the rest of trainalgo."""

from trainalgo.models.mlp import MLP

__all__ = ["MLP"]
