"""Observation and reward normalizers whose statistics are saved with the agent."""

from torchnorm import _compat, cli  # noqa: F401  (these must come first)
from torchnorm.checking.diagnosis import diagnose
from torchnorm.checking.evaluation import evaluate
from torchnorm.checking.step_model import StepModel
from torchnorm.checking.verification import verify
from torchnorm.envs.names import names_of
from torchnorm.exporting import export
from torchnorm.files import CheckpointError
from torchnorm.fusing.function import fuse
from torchnorm.normalizers.base import frozen
from torchnorm.normalizers.concat import ConcatObs
from torchnorm.normalizers.distributed.sync import prepare_ddp, sync
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.normalizers.stats import RunningMeanStd
from torchnorm.normalizers.tying import tie
from torchnorm.normalizers.value import PercentileScale, PopArt, ValueNorm
from torchnorm.saving import load, save
from torchnorm.tuning.keeping import keeping_outputs
from torchnorm.tuning.remapping import remap

__version__ = "0.3.0"
__all__ = [
    "CheckpointError",
    "ConcatObs",
    "ObsNorm",
    "PercentileScale",
    "PopArt",
    "RewardNorm",
    "RunningMeanStd",
    "StepModel",
    "ValueNorm",
    "diagnose",
    "evaluate",
    "export",
    "frozen",
    "fuse",
    "keeping_outputs",
    "load",
    "names_of",
    "prepare_ddp",
    "remap",
    "save",
    "sync",
    "tie",
    "verify",
]
