"""The wrappers for a `gym.Env`."""

from typing import Any

import gymnasium as gym
import numpy as np

from torchnorm.obs import ObsNorm
from torchnorm.reward import RewardNorm
from torchnorm.wrappers._observations import ObservationNormalizing
from torchnorm.wrappers._rewards import RewardNormalizing
from torchnorm.wrappers._shared import EPSILON, GAMMA, is_batched


class NormalizeObservation(ObservationNormalizing, gym.ObservationWrapper):
    """gymnasium's `NormalizeObservation`, with its statistics in the module `obs_norm`.

    Args:
        env: The environment. Its observations may be dicts, tuples or batched tensors.
        epsilon: Added to the variance.
        clip: The output's limit on both sides.
        norm: A module to use, such as the agent's. It brings its own settings and no prior.
        collect_only: Learn, but pass raw observations on, as off-policy methods need.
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
        gym.ObservationWrapper.__init__(self, env)
        self._set_up(epsilon, clip, norm, collect_only)

    def observation(self, observation: Any) -> Any:
        return self._process(observation)


class NormalizeReward(RewardNormalizing, gym.Wrapper):
    """gymnasium's `NormalizeReward`, with its statistics in the module `reward_norm`.

    Args:
        env: The environment. Its rewards may be batched tensors.
        gamma: The discount of the return.
        epsilon: Added to the variance.
        clip: The output's limit on both sides.
        norm: A module to use, such as the agent's. It brings its own settings and no prior.
        collect_only: Learn, but pass raw rewards on, as off-policy methods need.
    """

    discounted_reward = property(RewardNormalizing._get_returns, RewardNormalizing._set_returns)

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
        gym.Wrapper.__init__(self, env)
        self._set_up(gamma, epsilon, clip, norm, collect_only)
        self._is_batched = is_batched(env)
        # GPU simulators reset in the step that ends an episode.
        envs = env.unwrapped.num_envs if self._is_batched else 1  # type: ignore[attr-defined]
        self._start_returns(envs, same_step=self._is_batched)
        self._reward, self._terminated = np.zeros(1), np.zeros(1, bool)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._start_using()
        if self._is_batched:
            return self._reset_batch(seed, options)
        return self.env.reset(seed=seed, options=options)  # gymnasium keeps the return here

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if self._is_batched:
            return obs, self._scale(reward, terminated, truncated), terminated, truncated, info
        self._reward[0], self._terminated[0] = float(reward), terminated
        scaled = self._scale(self._reward, self._terminated, None)
        return obs, reward if self._collect_only else scaled[0], terminated, truncated, info
