"""Feeds a run's rewards to the agent's normalizer."""

from typing import Any

import torch
from torch import Tensor

from torchnorm.envs.source import Transition
from torchnorm.returns import Returns
from torchnorm.reward import RewardNorm


class RewardScaler:
    def __init__(self, norm: RewardNorm | None, num_envs: int, device: torch.device) -> None:
        self._norm = norm
        self._returns = Returns(torch.zeros(num_envs, dtype=torch.float64, device=device))

    def observe(self, step: Transition) -> Tensor:
        """Learn from one step's rewards, and return them scaled."""
        if self._norm is None:
            return step.reward
        flags = step.terminated, step.ended, step.valid
        scaled: Tensor = self._norm.advance(self._returns, step.reward, *flags)
        self._returns.values.mul_(step.valid)  # a row that is left out ends its episode too
        return scaled

    def end_episodes(self, envs: list[int]) -> None:
        self._returns.values[envs] = 0

    def state_dict(self) -> dict[str, Any]:
        """With the statistics, since each rank's differ between two syncs."""
        norm = self._norm
        return {
            "returns": self._returns.values.cpu(),
            "statistics": norm and {name: b.cpu() for name, b in norm.learned_buffers().items()},
            "history": norm and norm.sync_history.statistics(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._returns.assign(state["returns"])
        if self._norm is not None:
            self._norm.overwrite_learned(state["statistics"])
            self._norm.sync_history.restore(state["history"])
