"""`TrainingAlgo`, the algorithms built on it, and their settings.

Names load on first use, so that the settings can be imported without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainalgo.algos.engine.errors import ConfigError, DivergenceError, RunDirectoryError, RunPaused
from trainalgo.algos.engine.hosts import Hosts
from trainalgo.algos.engine.options import (
    Checkpoints,
    EarlyStopping,
    Execution,
    Group,
    Optimization,
    Schedule,
)
from trainalgo.algos.pretext import METHODS as _METHODS
from trainalgo.algos.s5_presets import s5_groups

if TYPE_CHECKING:
    from trainalgo.algos.base import TrainingAlgo
    from trainalgo.algos.comparison.protocol import pretrain_and_compare
    from trainalgo.algos.comparison.report import Comparison
    from trainalgo.algos.compilation_cache import enable_compilation_cache
    from trainalgo.algos.downstream import FineTuning, LinearProbe
    from trainalgo.algos.engine.metrics import Collected, Mean, Total, Variance
    from trainalgo.algos.engine.optimizers import Phase
    from trainalgo.algos.engine.sharing import shared_compilation
    from trainalgo.algos.engine.state import Aux, Context, TrainState
    from trainalgo.algos.engine.trees import l2_normalize
    from trainalgo.algos.estimators.classifier import NeuralClassifier
    from trainalgo.algos.estimators.transformer import PretextTransformer
    from trainalgo.algos.file_predictions import predict_file
    from trainalgo.algos.plots.confusion import plot_confusion
    from trainalgo.algos.plots.embeddings import plot_embeddings
    from trainalgo.algos.plots.slots import plot_slots
    from trainalgo.algos.pretext.base import PretextTrainingAlgo
    from trainalgo.algos.pretext.dino import DINO
    from trainalgo.algos.pretext.i_mix import IMix
    from trainalgo.algos.pretext.masked_tokens import MaskedTokens
    from trainalgo.algos.pretext.q_match import QMatch
    from trainalgo.algos.pretext.scarf import SCARF
    from trainalgo.algos.pretext.simclr import SimCLR
    from trainalgo.algos.pretext.simsiam import SimSiam
    from trainalgo.algos.pretext.tabnet import TabNetReconstruction
    from trainalgo.algos.pretext.vicreg import VICReg
    from trainalgo.algos.pretext.vime import VIME
    from trainalgo.algos.slots.scores import adjusted_rand_index, mean_iou
    from trainalgo.algos.slots.segmenting import segment_videos
    from trainalgo.algos.slots.training import SlotAttentionTraining
    from trainalgo.algos.supervised import SupervisedTraining
    from trainalgo.algos.sweeps.run import sweep
    from trainalgo.algos.trained_run import TrainedRun, load_run

__all__ = [
    "DINO",
    "SCARF",
    "VIME",
    "Aux",
    "Checkpoints",
    "Collected",
    "Comparison",
    "ConfigError",
    "Context",
    "DivergenceError",
    "EarlyStopping",
    "Execution",
    "FineTuning",
    "Group",
    "Hosts",
    "IMix",
    "LinearProbe",
    "MaskedTokens",
    "Mean",
    "NeuralClassifier",
    "Optimization",
    "Phase",
    "PretextTrainingAlgo",
    "PretextTransformer",
    "QMatch",
    "RunDirectoryError",
    "RunPaused",
    "Schedule",
    "SimCLR",
    "SimSiam",
    "SlotAttentionTraining",
    "SupervisedTraining",
    "TabNetReconstruction",
    "Total",
    "TrainState",
    "TrainedRun",
    "TrainingAlgo",
    "VICReg",
    "Variance",
    "adjusted_rand_index",
    "enable_compilation_cache",
    "l2_normalize",
    "load_run",
    "mean_iou",
    "plot_confusion",
    "plot_embeddings",
    "plot_slots",
    "predict_file",
    "pretrain_and_compare",
    "s5_groups",
    "segment_videos",
    "shared_compilation",
    "sweep",
]

_MODULES = {
    "base": ("TrainingAlgo",),
    "comparison.protocol": ("pretrain_and_compare",),
    "comparison.report": ("Comparison",),
    "compilation_cache": ("enable_compilation_cache",),
    "downstream": ("FineTuning", "LinearProbe"),
    "engine.metrics": ("Collected", "Mean", "Total", "Variance"),
    "engine.optimizers": ("Phase",),
    "engine.sharing": ("shared_compilation",),
    "engine.state": ("Aux", "Context", "TrainState"),
    "engine.trees": ("l2_normalize",),
    "estimators.classifier": ("NeuralClassifier",),
    "estimators.transformer": ("PretextTransformer",),
    "file_predictions": ("predict_file",),
    **{f"plots.{kind}": (f"plot_{kind}",) for kind in ("confusion", "embeddings", "slots")},
    "pretext.base": ("PretextTrainingAlgo",),
    "pretext.masked_tokens": ("MaskedTokens",),
    **{f"pretext.{module}": (name,) for module, name in _METHODS.items()},
    "slots.scores": ("adjusted_rand_index", "mean_iou"),
    "slots.segmenting": ("segment_videos",),
    "slots.training": ("SlotAttentionTraining",),
    "supervised": ("SupervisedTraining",),
    "sweeps.run": ("sweep",),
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
