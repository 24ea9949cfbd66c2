"""Trainers that keep a run in one file, and resume it exactly."""

from torchnorm.training.algorithms.ppo import PPO
from torchnorm.training.algorithms.sac import SAC
from torchnorm.training.algorithms.td3 import TD3
from torchnorm.training.algorithms.tqc import TQC
from torchnorm.training.callbacks import Callback, SaveBest, SaveCheckpoints
from torchnorm.training.resuming import resume

__all__ = ["PPO", "SAC", "TD3", "TQC", "Callback", "SaveBest", "SaveCheckpoints", "resume"]
