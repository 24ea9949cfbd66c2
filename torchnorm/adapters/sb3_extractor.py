"""The part of a normalized SB3 model that its zip holds.

Saved models name `NormalizingExtractor` by this module's path, and record its arguments and its
attributes' names. None of them may change.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchnorm.adapters._peers import importing
from torchnorm.agents.encoders import Padding, Reading
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.inputs import Observation
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.normalizers.stats import magnifies_rounding
from torchnorm.spaces import Path, entry_text, pick, to_spec

with importing("stable_baselines3"):
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

_MOST_ROUNDING = 0.1  # of a standard deviation


class NormalizingExtractor(BaseFeaturesExtractor):
    """Normalizes observations, then hands them to the extractor that the policy would have had.

    The arguments only say what exists; eps, clips and gamma are in the normalizers' state.
    `reward_norm` takes no part in `forward`. It is here to be in the policy's `state_dict`.
    `stacks` is the layout of a model that stacked frames after normalizing them.

    It passes for the extractor inside it: it has its attributes, and loads its weights.
    """

    _padding: Padding | None = None
    _float64_entries: tuple[Path, ...] = ()

    def __init__(
        self,
        observation_space: Any,
        extractor_class: type[BaseFeaturesExtractor],
        extractor_kwargs: dict[str, Any],
        norm_obs: bool,
        norm_obs_keys: list[str] | None,
        norm_reward: bool,
        stacks: list[dict[str, Any]] | None = None,
    ) -> None:
        extractor = extractor_class(observation_space, **extractor_kwargs)
        super().__init__(observation_space, extractor.features_dim)
        self.extractor = extractor
        self.obs_norm = ObsNorm(observation_space, keys=norm_obs_keys) if norm_obs else None
        self.reward_norm = RewardNorm() if norm_reward else None
        self.is_fed = False  # whether an algorithm updates the statistics
        normalized = dict(self.obs_norm._leaves()) if self.obs_norm is not None else {}
        leaves = to_spec(observation_space).leaves()
        self._float64_entries = tuple(
            path for path, leaf in leaves if path in normalized and leaf.dtype == "float64"
        )
        if stacks:
            layout = tuple(Reading(**stack) for stack in stacks)
            self._padding = Padding(to_spec(observation_space), layout)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "extractor" not in vars(self).get("_modules", ()):
                raise
        return getattr(self.extractor, name)

    def __setattr__(self, name: str, value: Any) -> None:
        modules = vars(self).get("_modules", {})
        is_own = name in vars(self) or name in (*modules, "obs_norm", "reward_norm", "is_fed")
        if not (is_own or name.startswith("_")) and hasattr(modules.get("extractor"), name):
            setattr(self.extractor, name, value)
        else:
            super().__setattr__(name, value)

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, *rest: object
    ) -> None:
        given = [key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)]
        if given and not any(key.startswith(("obs_norm.", "reward_norm.")) for key in given):
            # torch hands in a copy of the user's dict.
            inner, own = self.extractor.state_dict().keys(), self.state_dict()
            moved = {
                f"{prefix}extractor.{k}": state_dict.pop(prefix + k) for k in given if k in inner
            }
            if moved:
                state_dict |= moved
                state_dict |= {
                    prefix + k: v for k, v in own.items() if not k.startswith("extractor.")
                }
            if moved and self.obs_norm is not None:
                warnings.warn(
                    "These weights come without statistics, and here they get normalized "
                    "observations. If they were trained on raw ones, pass norm_obs=False.",
                    stacklevel=1,
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def forward(self, observations: Observation) -> Tensor:
        if self.obs_norm is None:
            return self.extractor(observations)
        normalized = self.obs_norm(observations)
        if self._float64_entries:
            normalized = self._in_float32(observations, normalized)
        if self._padding is not None:
            normalized = self._padding.restore(observations, normalized)
        if isinstance(observations, dict):  # an extractor may rely on the order of the keys
            normalized = {key: normalized[key] for key in observations}
        return self.extractor(normalized)

    def _in_float32(self, raw: Observation, normalized: Any) -> Any:
        """Rounds the results, and refuses inputs that were rounded by too much already."""
        assert self.obs_norm is not None
        for path in self._float64_entries:
            norm, entry = self.obs_norm[path] if path else self.obs_norm, pick(raw, path)
            was_rounded = entry.dtype != torch.float64 and is_readable(entry)
            if was_rounded and magnifies_rounding(norm, torch.float32, _MOST_ROUNDING):
                raise ValueError(
                    f"The {entry_text(path)} has been rounded to float32, which is too coarse for "
                    "it. Give float64 to a model from normalized(Algorithm), with SB3 2.7 or newer."
                )
        if isinstance(normalized, Tensor):
            return normalized.float()
        return {key: entry.float() for key, entry in normalized.items()}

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
