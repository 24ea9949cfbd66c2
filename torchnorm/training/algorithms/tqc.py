"""Truncated quantile critics: SAC, with distributions in place of the two Q values."""

import dataclasses

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from torchnorm.agents import TQCAgent
from torchnorm.training.algorithms.sac import SACAlgorithm, SACConfig


@dataclasses.dataclass(frozen=True)
class TQCConfig(SACConfig):
    num_critics: int = 2
    """How many critics there are."""
    num_quantiles: int = 25
    """How many quantiles of the return each critic gives."""
    dropped_quantiles: int = 2
    """How many of the highest quantiles are dropped from the target, per critic."""

    def check_sizes(self) -> None:
        super().check_sizes()
        if self.dropped_quantiles >= self.num_quantiles:
            raise ValueError(
                f"dropped_quantiles must be below num_quantiles, {self.num_quantiles}."
            )


class TQCAlgorithm(SACAlgorithm):
    NAME, CONFIG, AGENT = "tqc", TQCConfig, TQCAgent

    def _cautious(self, values: Tensor) -> Tensor:
        kept = values.shape[1] - self.config.num_critics * self.config.dropped_quantiles
        return values.sort(-1).values[:, :kept]

    def _regression_loss(self, values: Tensor, wanted: Tensor) -> Tensor:
        """The quantile Huber loss, of every quantile against every sample of the target."""
        quantiles = self.config.num_quantiles
        levels = (torch.arange(values.shape[1], device=values.device) % quantiles + 0.5) / quantiles
        values, wanted = torch.broadcast_tensors(values[:, :, None], wanted[:, None, :])
        weights = torch.where(wanted < values, 1 - levels[:, None], levels[:, None])
        return (weights * huber_loss(values, wanted, reduction="none")).mean()

    def _worth(self, values: Tensor) -> Tensor:
        return values.mean(-1)
