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
    "SupervisedTraining",
    "Total",
    "TrainState",
    "TrainedRun",
    "TrainingAlgo",
    "l2_normalize",
    "load_run",
]

_MODULES = {
    "base": ("TrainingAlgo",),
    "engine.metrics": ("Collected", "Mean", "Total"),
    "engine.optimizers": ("Phase",),
    "engine.state": ("Aux", "Context", "TrainState"),
    "engine.trees": ("l2_normalize",),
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
