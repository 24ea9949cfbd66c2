"""The wrappers for a `VectorEnv`, in all three autoreset modes."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym

from torchnorm.normalizers.inputs import Numbers, Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.options import GAMMA
from torchnorm.wrappers.base import EPSILON
from torchnorm.wrappers.observations import ObservationNormalizing
from torchnorm.wrappers.rewards import RewardNormalizing

if not hasattr(gym.vector, "AutoresetMode"):
    raise ImportError(
        f"torchnorm's vector wrappers need gymnasium 1.1 or newer, found {gym.__version__}. "
        "Upgrade it. With gymnasium 0.29, put those of torchnorm.wrappers around the batch."
    )

__all__ = ["NormalizeObservation", "NormalizeReward"]


class NormalizeObservation(ObservationNormalizing, gym.vector.VectorObservationWrapper):
    """gymnasium's vector `NormalizeObservation`, with its statistics in the module `obs_norm`.

    Final observations in `info` are normalized, but not learned from. When only some environments
    are reset, only their observations are learned from.

    Args:
        env: The vector environment or batched simulator, in any autoreset mode.
        epsilon: Added to the variance. The default is 1e-8.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        norm: An `ObsNorm` to use, such as the agent's, in place of a new one. Its own settings
            apply, and its count does not start from gymnasium's 1e-4.
        collect_only: Update the statistics, but pass on raw observations, as a replay buffer needs.
    """

    _HOOK = "observations"

    def __init__(
        self,
        env: gym.vector.VectorEnv,
        epsilon: float = EPSILON,
        *,
        clip: float | None = None,
        norm: ObsNorm | None = None,
        collect_only: bool = False,
    ) -> None:
        self._wrap(gym.vector.VectorWrapper, env)  # the direct base would refuse same-step
        self._set_up(epsilon, clip, norm, collect_only)

    def observations(self, observations: Observation) -> Any:
        """Learn from `observations` unless learning is switched off, and return them normalized."""
        return self._process(observations)


class NormalizeReward(RewardNormalizing, gym.vector.VectorWrapper):
    """gymnasium's vector `NormalizeReward`, with its statistics in the module `reward_norm`.

    Args:
        env: The vector environment or batched simulator, in any autoreset mode.
        gamma: The discount of the return. The default is 0.99.
        epsilon: Added to the variance. The default is 1e-8.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        norm: A `RewardNorm` to use, such as the agent's, in place of a new one. Its own settings
            apply, and its count does not start from gymnasium's 1e-4.
        collect_only: Update the statistics, but pass on raw rewards, as a replay buffer needs.
    """

    def __init__(
        self,
        env: gym.vector.VectorEnv,
        gamma: float = GAMMA,
        epsilon: float = EPSILON,
        *,
        clip: float | None = None,
        norm: RewardNorm | None = None,
        collect_only: bool = False,
    ) -> None:
        self._wrap(gym.vector.VectorWrapper, env)
        self._set_up(gamma, epsilon, clip, norm, collect_only)
        self._start_returns()

    @property
    def accumulated_reward(self) -> Any:
        """Each environment's discounted return, under gymnasium's name. It can be assigned."""
        return self._returns.values

    @accumulated_reward.setter
    def accumulated_reward(self, value: object) -> None:
        self._returns.assign(value)

    def reset(
        self,
        *,
        seed: object = None,
        options: Mapping[str, object] | None = None,
        env_ids: Numbers | None = None,
    ) -> Any:
        """Reset all environments or some, and clear the returns of those that are reset.

        Args:
            seed: Passed on to the environment.
            options: Passed on to the environment.
            env_ids: The environments to reset, for a simulator whose `reset` takes this.
        """
        self._start_using()
        return self._reset_batch(seed, options, env_ids)

    def step(self, actions: object) -> Any:
        """Step the environments with `actions`, learn from the rewards, and return them scaled."""
        return self._step_batch(actions)

    def normalize(self, reward: Numbers) -> Any:
        """Scale `reward`. As in gymnasium, the present returns are learned from once more."""
        if self._update_running_mean:
            self.return_rms.update(self._returns.values)
        return self._reward_norm._scale_quietly(reward).double().cpu().numpy()[()]
