"""The wrappers for a `VectorEnv`, in all three autoreset modes."""

from typing import Any

import gymnasium as gym

from torchnorm.obs import ObsNorm
from torchnorm.reward import RewardNorm
from torchnorm.wrappers._observations import ObservationNormalizing
from torchnorm.wrappers._rewards import RewardNormalizing
from torchnorm.wrappers._shared import EPSILON, GAMMA

if not hasattr(gym.vector, "AutoresetMode"):
    raise ImportError(
        f"torchnorm's vector wrappers need gymnasium 1.1 or newer, found {gym.__version__}. "
        "Upgrade it, or wrap each environment with torchnorm.wrappers and a shared norm=."
    )

__all__ = ["NormalizeObservation", "NormalizeReward"]


class NormalizeObservation(ObservationNormalizing, gym.vector.VectorObservationWrapper):
    """gymnasium's vector `NormalizeObservation`. Arguments are as in the single version.

    Final observations in `info` are normalized but not counted. A partial reset counts only the
    environments that it resets.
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

    def observations(self, observations: Any) -> Any:
        return self._process(observations)


class NormalizeReward(RewardNormalizing, gym.vector.VectorWrapper):
    """gymnasium's vector `NormalizeReward`. Arguments are as in the single version.

    A partial reset clears only the returns of the environments that it resets.
    """

    accumulated_reward = property(RewardNormalizing._get_returns, RewardNormalizing._set_returns)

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

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, env_ids: Any = None
    ) -> Any:
        self._start_using()
        return self._reset_batch(seed, options, env_ids)

    def step(self, actions: Any) -> Any:
        return self._step_batch(actions)

    def normalize(self, reward: Any) -> Any:
        """As in gymnasium, this also counts the current returns once more."""
        if self._update_running_mean:
            self.return_rms.update(self._returns.values)
        return self._reward_norm.scale_quietly(reward).double().cpu().numpy()[()]
