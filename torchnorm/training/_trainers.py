"""The loop, paired with each algorithm."""

from torchnorm.training._loop import Trainer
from torchnorm.training._run import Run
from torchnorm.training.algorithms.ppo import PPOAlgorithm
from torchnorm.training.algorithms.sac import SACAlgorithm
from torchnorm.training.algorithms.td3 import TD3Algorithm
from torchnorm.training.algorithms.tqc import TQCAlgorithm


class PPO(Trainer):
    __doc__ = f"PPO, with CleanRL's defaults but no value clip.\n{Run.__doc__}"
    ALGORITHM = PPOAlgorithm


class SAC(Trainer):
    __doc__ = f"Soft actor-critic, with SB3's defaults and update rule.\n{Run.__doc__}"
    ALGORITHM = SACAlgorithm


class TQC(Trainer):
    __doc__ = f"Truncated quantile critics, with sb3-contrib's defaults and rule.\n{Run.__doc__}"
    ALGORITHM = TQCAlgorithm


class TD3(Trainer):
    __doc__ = f"TD3, with SB3's defaults and update rule, and exploration noise.\n{Run.__doc__}"
    ALGORITHM = TD3Algorithm


# A file names its algorithm by a key of this table, never by an import path.
TRAINERS: dict[str, type[Trainer]] = {kind.ALGORITHM.NAME: kind for kind in (PPO, SAC, TQC, TD3)}
