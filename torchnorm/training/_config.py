"""Where release 1 kept these classes. Its pickles name this module."""

from torchnorm.training.algorithms.ppo_config import PPOConfig
from torchnorm.training.algorithms.sac import SACConfig

__all__ = ["PPOConfig", "SACConfig"]
