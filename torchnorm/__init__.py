"""Observation and reward normalizers whose statistics are saved with the agent."""

from torchnorm.concat import ConcatObs
from torchnorm.normalizer import frozen
from torchnorm.obs import ObsNorm
from torchnorm.reward import RewardNorm
from torchnorm.stats import RunningMeanStd

__version__ = "0.1.0"
__all__ = ["ConcatObs", "ObsNorm", "RewardNorm", "RunningMeanStd", "frozen"]
