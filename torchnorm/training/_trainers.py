"""The loop, paired with each algorithm."""

from torchnorm.training._loop import Trainer
from torchnorm.training.algorithms.ppo import PPOAlgorithm
from torchnorm.training.algorithms.sac import SACAlgorithm
from torchnorm.training.algorithms.td3 import TD3Algorithm
from torchnorm.training.algorithms.tqc import TQCAlgorithm


class PPO(Trainer):
    """Trains a `PPOAgent` by PPO. The defaults are CleanRL's, except that `clip_vloss` is off."""

    ALGORITHM = PPOAlgorithm


class SAC(Trainer):
    """Trains a `SACAgent` by soft actor-critic, with SB3's defaults and update rule."""

    ALGORITHM = SACAlgorithm


class TQC(Trainer):
    """Trains a `TQCAgent` by truncated quantile critics, with sb3-contrib's defaults and rule."""

    ALGORITHM = TQCAlgorithm


class TD3(Trainer):
    """Trains a `TD3Agent` by TD3, with SB3's defaults and update rule, plus exploration noise."""

    ALGORITHM = TD3Algorithm


# A file names its algorithm by a key of this table, never by an import path.
TRAINERS: dict[str, type[Trainer]] = {kind.ALGORITHM.NAME: kind for kind in (PPO, SAC, TQC, TD3)}
