"""`TrainingAlgo`, the algorithms built on it, and their settings.

Names load on first use, so that the settings can be imported without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine.errors import ConfigError, DivergenceError, RunDirectoryError, RunPaused
from trainalgo.algos.engine.options import (
    Checkpoints,
    EarlyStopping,
    Execution,
    Group,
    Optimization,
    Schedule,
)

if TYPE_CHECKING:
    from trainalgo.algos.base import TrainingAlgo
    from trainalgo.algos.engine.metrics import Collected, Mean, Total
    from trainalgo.algos.engine.optimizers import Phase
    from trainalgo.algos.engine.state import Aux, Context, TrainState
    from trainalgo.algos.engine.trees import l2_normalize
    from trainalgo.algos.slots.scores import adjusted_rand_index, mean_iou
    from trainalgo.algos.slots.segmenting import segment_videos
    from trainalgo.algos.slots.training import SlotAttentionTraining
    from trainalgo.algos.supervised import SupervisedTraining
    from trainalgo.algos.trained_run import TrainedRun, load_run

__all__ = [
    "Aux",
    "Checkpoints",
    "Collected",
    "ConfigError",
    "Context",
    "DivergenceError",
    "EarlyStopping",
    "Execution",
    "Group",
    "Mean",
    "Optimization",
    "Phase",
    "RunDirectoryError",
    "RunPaused",
    "Schedule",
    "SlotAttentionTraining",
    "SupervisedTraining",
    "Total",
    "TrainState",
    "TrainedRun",
    "TrainingAlgo",
    "adjusted_rand_index",
    "l2_normalize",
    "load_run",
    "mean_iou",
    "segment_videos",
]

_MODULES = {
    "base": ("TrainingAlgo",),
    "engine.metrics": ("Collected", "Mean", "Total"),
    "engine.optimizers": ("Phase",),
    "engine.state": ("Aux", "Context", "TrainState"),
    "engine.trees": ("l2_normalize",),
    "slots.scores": ("adjusted_rand_index", "mean_iou"),
    "slots.segmenting": ("segment_videos",),
    "slots.training": ("SlotAttentionTraining",),
    "supervised": ("SupervisedTraining",),
    "trained_run": ("TrainedRun", "load_run"),
}

if not TYPE_CHECKING:  # it would make any misspelt import valid to mypy

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
