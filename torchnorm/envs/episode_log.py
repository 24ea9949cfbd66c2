"""Adds up a batch's episodes. Steps stay on the device until `read`, which fetches all at once."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.envs import source
from torchnorm.envs.source import Episode

STUCK_AFTER = 30  # time-outs in a row; chance would not give as many


class Outcome(NamedTuple):
    """What happened in one step, with a value for each environment."""

    reward: Tensor
    played: Tensor  # not a filler step
    ended: Tensor
    timed_out: Tensor
    bad: Tensor


class EpisodeLog:
    def __init__(self, num_envs: int) -> None:
        self.skipped_steps = 0
        self.lacks_final_obs = False
        self._steps: list[Outcome] = []
        self._lost_values: list[Tensor] = []
        self._warned: set[str] = set()
        self._num_envs = num_envs
        self.start_over()

    def start_over(self, in_mid_episode: Any = False) -> None:
        """Episodes that are under way already are never reported."""
        self._totals = np.zeros(self._num_envs)
        self._lengths = np.zeros(self._num_envs, np.int64)
        self._is_partial = np.zeros(self._num_envs, bool) | in_mid_episode
        self._timeouts = np.zeros(self._num_envs, np.int64)  # in a row
        self._steps.clear()

    def add(self, outcome: Outcome) -> None:
        self._steps.append(outcome)

    def note_cast(self, has_lost_values: Tensor) -> None:
        self._lost_values.append(has_lost_values)

    def read(self) -> list[Episode]:
        if not self._steps:
            return []
        columns = (torch.stack(column).cpu().numpy() for column in zip(*self._steps, strict=True))
        steps = [Outcome(*row) for row in zip(*columns, strict=True)]
        self._steps.clear()
        episodes = []
        for i, step in enumerate(steps):
            episodes += self._add_up(step, steps_ago=len(steps) - 1 - i)
        lost_values, self._lost_values = self._lost_values, []
        if lost_values and torch.stack(lost_values).any() and self._is_first("cast"):
            source.warn_about_lossy_cast()
        return episodes

    def _add_up(self, step: Any, steps_ago: int) -> list[Episode]:
        self._totals += step.reward
        self._lengths += step.played
        if skipped := int(step.bad.sum()):
            if not self.skipped_steps:
                source.warn_about_bad_values()
            self.skipped_steps += skipped
        is_counting = (self._lengths > 1) | (self._timeouts > 0)  # episodes of one step are fine
        self._timeouts[:] = (self._timeouts + 1) * (step.timed_out & is_counting)
        if self._timeouts.max() >= STUCK_AFTER:
            raise RuntimeError(
                "Every step after a time-out times out too, so the environment does not reset "
                'itself. Say so with metadata = {"autoreset_mode": "Disabled"}, and give it '
                'reset(options={"reset_mask": mask}).'
            )
        if not step.ended.any():
            return []
        if self.lacks_final_obs and step.timed_out.any() and self._is_first("final"):
            warnings.warn(
                "The environment gives no last observation of an episode that times out. PPO "
                "uses the value of the step before, and off-policy algorithms leave that step out.",
                stacklevel=2,
            )
        whole = np.flatnonzero(step.ended & ~self._is_partial)
        rows = self._totals[whole].tolist(), self._lengths[whole].tolist(), whole.tolist()
        self._totals[step.ended], self._lengths[step.ended] = 0, 0
        self._is_partial &= ~step.ended
        return [Episode(*row, steps_ago) for row in zip(*rows, strict=True)]

    def _is_first(self, warning: str) -> bool:
        is_first = warning not in self._warned
        self._warned.add(warning)
        return is_first

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            "totals": self._totals,
            "lengths": self._lengths,
            "is_partial": self._is_partial,
            "timeouts": self._timeouts,
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self._arrays().items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._steps.clear()
        for name, array in self._arrays().items():
            array[:] = state[name].numpy()
