"""The path by which pickled estimators name `Same`."""

from .tracing.snapshots import Same

__all__ = ["Same"]
