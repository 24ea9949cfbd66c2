"""PPO and SAC trainers that resume bit for bit from one file."""

from torchnorm.training._ppo import PPO
from torchnorm.training._resume import resume
from torchnorm.training._sac import SAC

__all__ = ["PPO", "SAC", "resume"]
