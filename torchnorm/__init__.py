"""Observation and reward normalizers whose statistics are saved with the agent."""

from torchnorm import _startup, _without_symlinks  # noqa: F401  (these must come first)
from torchnorm.concat import ConcatObs
from torchnorm.diagnose import diagnose
from torchnorm.distributed.ddp import prepare_ddp
from torchnorm.distributed.sync import sync
from torchnorm.evaluate import evaluate
from torchnorm.export import export
from torchnorm.files import CheckpointError
from torchnorm.normalizer import frozen
from torchnorm.obs import ObsNorm
from torchnorm.reward import RewardNorm
from torchnorm.saving import load, save
from torchnorm.stats import RunningMeanStd
from torchnorm.tying import tie
from torchnorm.value import PercentileScale, PopArt, ValueNorm
from torchnorm.verify import verify

__version__ = "0.2.0"
__all__ = [
    "CheckpointError",
    "ConcatObs",
    "ObsNorm",
    "PercentileScale",
    "PopArt",
    "RewardNorm",
    "RunningMeanStd",
    "ValueNorm",
    "diagnose",
    "evaluate",
    "export",
    "frozen",
    "load",
    "prepare_ddp",
    "save",
    "sync",
    "tie",
    "verify",
]
