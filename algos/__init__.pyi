from .base import TrainingAlgo
from .comparison.compare import pretrain_and_compare
from .comparison.report import Comparison
from .compilation_cache import enable_compilation_cache
from .engine.errors import ConfigError, DivergenceError, RunDirectoryError, RunPaused
from .engine.hosts import Hosts
from .engine.options import Checkpoints, EarlyStopping, Execution, Group, Optimization, Schedule
from .engine.step.metrics import Collected, Mean, Total, Variance
from .engine.step.spec import Hyper, Phase, StepSpec
from .engine.step.state import Aux, Context, TrainState
from .engine.step.step import train_step
from .engine.step.trees import l2_normalize
from .engine.tracing.sharing import shared_compilation
from .estimators.classifier import NeuralClassifier
from .estimators.transformer import PretextTransformer
from .finetuning import FineTuning, LinearProbe
from .plots.confusion import plot_confusion
from .plots.embeddings import plot_embeddings
from .plots.slots import plot_slots
from .pretext.base import PretextTrainingAlgo
from .pretext.dino import DINO
from .pretext.i_mix import IMix
from .pretext.masked_tokens import MaskedTokens
from .pretext.q_match import QMatch
from .pretext.scarf import SCARF
from .pretext.simclr import SimCLR
from .pretext.simsiam import SimSiam
from .pretext.tabnet import TabNetReconstruction
from .pretext.vicreg import VICReg
from .pretext.vime import VIME
from .recipes.pretext import pretext_encoder
from .recipes.sequences import sequence_recipe
from .recipes.slots import slot_recipe
from .recipes.supervised import supervised_recipe
from .runs.predict_file import predict_file
from .runs.trained_run import TrainedRun, load_run
from .s5_training import s5_groups
from .slots.scores import adjusted_rand_index, mean_iou
from .slots.segmenting import segment_videos
from .slots.training import SlotAttentionTraining
from .supervised import SupervisedTraining
from .sweeps.run import sweep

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
    "Hyper",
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
    "StepSpec",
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
    "pretext_encoder",
    "pretrain_and_compare",
    "s5_groups",
    "segment_videos",
    "sequence_recipe",
    "shared_compilation",
    "slot_recipe",
    "supervised_recipe",
    "sweep",
    "train_step",
]
