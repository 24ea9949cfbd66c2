"""The part of a normalized SB3 model that its zip holds.

Saved models name `NormalizingExtractor` by this module's path, and record its arguments and its
attributes' names. None of them may change.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchnorm.adapters._peers import importing
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm

with importing("stable_baselines3"):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class NormalizingExtractor(BaseFeaturesExtractor):
    """Normalizes observations, then hands them to the extractor that the policy would have had.

    The arguments only say what exists; eps, clips and gamma are in the normalizers' state.
    `reward_norm` takes no part in `forward`. It is here to be in the policy's `state_dict`.
    """

    def __init__(
        self,
        observation_space: Any,
        extractor_class: type[BaseFeaturesExtractor],
        extractor_kwargs: dict[str, Any],
        norm_obs: bool,
        norm_obs_keys: list[str] | None,
        norm_reward: bool,
    ) -> None:
        extractor = extractor_class(observation_space, **extractor_kwargs)
        super().__init__(observation_space, extractor.features_dim)
        self.extractor = extractor
        self.obs_norm = ObsNorm(observation_space, keys=norm_obs_keys) if norm_obs else None
        self.reward_norm = RewardNorm() if norm_reward else None
        self.is_fed = False  # whether an algorithm updates the statistics

    def forward(self, observations: Any) -> Tensor:
        if self.obs_norm is None:
            return self.extractor(observations)
        normalized = self.obs_norm(observations)
        if isinstance(observations, dict):  # an extractor may rely on the order of the keys
            normalized = {key: normalized[key] for key in observations}
        return self.extractor(normalized)

    def _apply(
        self, fn: Callable[[Tensor], Tensor], recurse: bool = True
    ) -> "NormalizingExtractor":
        """`reward_norm` stays on the CPU with SB3's rewards. On a GPU each step would wait."""
        reward_norm, self.reward_norm = self.reward_norm, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self.reward_norm = reward_norm

    def train(self, mode: bool = True) -> "NormalizingExtractor":
        if mode and not self.is_fed:
            warnings.warn(
                "This policy comes from normalized(Algorithm) and is being trained without it, so "
                "its statistics stand still and its rewards are not scaled. To go on training, "
                "load it with normalized(Algorithm).load(path, env).",
                stacklevel=1,  # one place, so that Python shows it once
            )
        return super().train(mode)
