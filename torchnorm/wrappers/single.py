"""The wrappers for a `gym.Env`."""

import functools
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from torchnorm.envs.serial import one_number
from torchnorm.envs.simulators import is_batched
from torchnorm.normalizers.inputs import Numbers, Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.options import GAMMA
from torchnorm.wrappers.base import EPSILON
from torchnorm.wrappers.observations import ObservationNormalizing
from torchnorm.wrappers.rewards import RewardNormalizing


class NormalizeObservation(ObservationNormalizing, gym.ObservationWrapper):
    """gymnasium's `NormalizeObservation`, with its statistics in the module `obs_norm`.

    Args:
        env: The environment. Its observations may be dicts, tuples or batched tensors.
        epsilon: Added to the variance. The default is 1e-8.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        norm: An `ObsNorm` to use, such as the agent's, in place of a new one. Its own settings
            apply, and its count does not start from gymnasium's 1e-4.
        collect_only: Update the statistics, but pass on raw observations, as a replay buffer needs.
    """

    _HOOK = "observation"

    def __init__(
        self,
        env: gym.Env,
        epsilon: float = EPSILON,
        *,
        clip: float | None = None,
        norm: ObsNorm | None = None,
        collect_only: bool = False,
    ) -> None:
        self._wrap(gym.Wrapper, env)
        self._set_up(epsilon, clip, norm, collect_only)

    def observation(self, observation: Observation) -> Any:
        """Learn from `observation` unless learning is switched off, and return it normalized."""
        return self._process(observation)


class NormalizeReward(RewardNormalizing, gym.Wrapper):
    """gymnasium's `NormalizeReward`, with its statistics in the module `reward_norm`.

    Args:
        env: The environment. Its rewards may be batched tensors.
        gamma: The discount of the return. The default is 0.99.
        epsilon: Added to the variance. The default is 1e-8.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        norm: A `RewardNorm` to use, such as the agent's, in place of a new one. Its own settings
            apply, and its count does not start from gymnasium's 1e-4.
        collect_only: Update the statistics, but pass on raw rewards, as a replay buffer needs.
    """

    def __init__(
        self,
        env: gym.Env,
        gamma: float = GAMMA,
        epsilon: float = EPSILON,
        *,
        clip: float | None = None,
        norm: RewardNorm | None = None,
        collect_only: bool = False,
    ) -> None:
        self._wrap(gym.Wrapper, env)
        self._set_up(gamma, epsilon, clip, norm, collect_only)
        self._is_batched = is_batched(env)
        self._start_returns()

    @functools.cached_property
    def _step_arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One step's reward and flags, as a batch of one. Making them anew would be slower."""
        return np.zeros(1), np.zeros(1, bool), np.zeros(1, bool)

    @property
    def discounted_reward(self) -> Any:
        """The running discounted return, under gymnasium's name. It can be assigned."""
        return self._returns.values

    @discounted_reward.setter
    def discounted_reward(self, value: object) -> None:
        self._returns.assign(value)

    def reset(
        self,
        *,
        seed: int | None = None,
        options: Mapping[str, object] | None = None,
        env_ids: Numbers | None = None,
    ) -> Any:
        """Reset the environment. As in gymnasium, a single environment keeps its running return.

        Args:
            seed: Passed on to the environment.
            options: Passed on to the environment.
            env_ids: The environments to reset, for a simulator whose `reset` takes this.
        """
        self._start_using()
        if self._is_batched:
            return self._reset_batch(seed, options, env_ids)
        return self._reset_env(seed, options, env_ids)  # gymnasium keeps the return here

    def step(self, action: object) -> Any:
        """Step the environment with `action`, learn from the reward, and return it scaled."""
        if self._is_batched:
            return self._step_batch(action)
        obs, reward, terminated, truncated, info = self.env.step(action)
        rewards, terminations, truncations = self._step_arrays
        rewards[0] = one_number("reward", reward)
        terminations[0], truncations[0] = terminated, truncated
        scaled = self._scale(rewards, terminations, truncations)
        return obs, reward if self._collect_only else scaled[0], terminated, truncated, info
