"""One file for each algorithm: its hyperparameters, its losses and its trainer."""

from torchnorm.training.algorithms import ppo, sac, td3, tqc
from torchnorm.training.trainer import Trainer

# Each has a `train` command. A file names its algorithm by a key here, never by an import path.
_ALL: list[type[Trainer]] = [ppo.PPO, sac.SAC, tqc.TQC, td3.TD3]
TRAINERS = {trainer.ALGORITHM.NAME: trainer for trainer in _ALL}
