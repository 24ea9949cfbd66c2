"""Truncated quantile critics: SAC, with distributions in place of the two Q values."""

import dataclasses

import torch
from torch import Tensor

from torchnorm import options
from torchnorm.agents import TQCAgent
from torchnorm.agents.policy import OPTIONS
from torchnorm.training.algorithms.sac import SACConfig, SoftActorCritic
from torchnorm.training.config import hyperparameter
from torchnorm.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class TQCConfig(SACConfig):
    num_critics: int = hyperparameter(2, OPTIONS["num_critics"])
    """How many critics there are."""
    num_quantiles: int = hyperparameter(25, OPTIONS["num_quantiles"])
    """How many quantiles of the return each critic gives."""
    dropped_quantiles: int = hyperparameter(2, options.count_or_zero)
    """How many of the highest quantiles are dropped from the target, per critic."""

    def check_sizes(self) -> None:
        super().check_sizes()
        if self.dropped_quantiles >= self.num_quantiles:
            raise ValueError(
                f"dropped_quantiles must be below num_quantiles, {self.num_quantiles}."
            )


class TQCAlgorithm(SoftActorCritic[TQCAgent, TQCConfig]):
    NAME, CONFIG, AGENT = "tqc", TQCConfig, TQCAgent

    def _pessimistic(self, values: Tensor) -> Tensor:
        kept = values.shape[1] - self.config.num_critics * self.config.dropped_quantiles
        return values.sort(-1).values[:, :kept]

    def _regression_loss(self, values: Tensor, wanted: Tensor) -> Tensor:
        """The quantile Huber loss, of every quantile against every sample of the target.

        Its slope is written out, since autograd would walk the table of errors many more times.
        """
        quantiles = self.config.num_quantiles
        levels = (torch.arange(values.shape[1], device=values.device) % quantiles + 0.5) / quantiles
        with torch.no_grad():
            errors = wanted[:, None, :] - values[:, :, None]
            limited = errors.clamp(-1, 1)
            # A positive error weighs `level`, and a negative one `1 - level`.
            slopes = limited.abs().mul_(levels[:, None] - 0.5).add_(limited, alpha=0.5)
            loss = errors.sub_(limited, alpha=0.5).mul_(slopes).mean()
        return loss - ((values - values.detach()) * slopes.mean(-1)).mean()

    def _value_for_actor(self, values: Tensor) -> Tensor:
        return values.mean(-1)


class TQC(Trainer[TQCAgent, TQCConfig]):
    """Trains a `TQCAgent` by truncated quantile critics, with sb3-contrib's defaults and rule."""

    ALGORITHM = TQCAlgorithm
