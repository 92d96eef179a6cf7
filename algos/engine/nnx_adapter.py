"""The path by which pickled estimators name `NNXAdapter`."""

from .adapters.nnx import NNXAdapter

__all__ = ["NNXAdapter"]
