"""Trainers that keep a run in one file, and resume it exactly."""

from torchnorm.training._callbacks import Callback, SaveBest, SaveCheckpoints
from torchnorm.training._resume import resume
from torchnorm.training._trainers import PPO, SAC, TD3, TQC

__all__ = ["PPO", "SAC", "TD3", "TQC", "Callback", "SaveBest", "SaveCheckpoints", "resume"]
