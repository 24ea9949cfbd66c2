"""Stable-Baselines3 models that carry their observation and reward statistics in their own zip."""

import dataclasses
import functools
from typing import Any

from torchnorm.adapters._peers import importing
from torchnorm.importers import from_sb3
from torchnorm.importers.statistics import finite_or_none
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.options import flag

with importing("stable_baselines3"):
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    from torchnorm.adapters._sb3_envs import (
        ScaledRewards,
        ScaledSamples,
        evaluation_envs,
        require_fit,
        require_raw,
    )
    from torchnorm.adapters._sb3_policy import (
        add_normalizers,
        normalizing_extractors,
        share_normalizers,
        without_normalizers,
    )

__all__ = ["normalized"]


def normalized(algorithm: type[BaseAlgorithm]) -> type[Any]:
    """Make a subclass of an SB3 algorithm that does `VecNormalize`'s work inside the model.

    Use it as `normalized(PPO)("MlpPolicy", env)`, with an environment that is not normalized. The
    model's zip then holds the statistics, and SB3's own class can load it too. Buffers hold raw
    observations, and `predict` takes them.

    The subclass also takes these arguments of `VecNormalize`: `training`, `norm_obs`,
    `norm_reward`, `clip_obs`, `clip_reward`, `epsilon` and `norm_obs_keys`. Returns are discounted
    by the algorithm's `gamma`.

    A model has `obs_norm` and `reward_norm`, each None if it is switched off. `load(path, env,
    vecnormalize=...)` takes over a model that was trained with a `VecNormalize`, given live or as
    its file.

    Args:
        algorithm: The class of an on-policy or off-policy algorithm of SB3 or sb3-contrib.
    """
    if not isinstance(algorithm, type) or not issubclass(
        algorithm, (OnPolicyAlgorithm, OffPolicyAlgorithm)
    ):
        raise TypeError(
            f"normalized() takes the class of an on- or off-policy SB3 algorithm, got {algorithm}. "
            'Write normalized(PPO)("MlpPolicy", env).'
        )
    return algorithm if issubclass(algorithm, _Normalized) else _subclass_of(algorithm)


@functools.cache
def _subclass_of(algorithm: type[BaseAlgorithm]) -> type[Any]:
    mixin = _OnPolicy if issubclass(algorithm, OnPolicyAlgorithm) else _OffPolicy
    members = {"__module__": __name__, "__doc__": normalized.__doc__}
    return type(f"Normalized{algorithm.__name__}", (mixin, algorithm), members)


@dataclasses.dataclass(frozen=True)
class _Options:
    """How a new model's normalizers start. From then on their own state has the settings."""

    training: bool = True
    norm_obs: bool = True
    norm_reward: bool = True
    clip_obs: float | None = 10.0
    clip_reward: float | None = 10.0
    epsilon: float = 1e-8
    norm_obs_keys: list[str] | None = None


_OPTION_NAMES = [field.name for field in dataclasses.fields(_Options)]


class _Normalized(BaseAlgorithm):
    """Building, loading and saving, which both families of algorithms do alike."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _OPTION_NAMES if name in kwargs}
        for name in given.keys() & {"training", "norm_obs", "norm_reward"}:
            given[name] = flag(name, given[name])
        self._options: _Options | None = _Options(**given)  # None while a model is loaded
        super().__init__(*args, **kwargs)

    @property
    def obs_norm(self) -> ObsNorm | None:
        """The observation normalizer of all networks, or None with `norm_obs=False`."""
        return self._extractor.obs_norm

    @property
    def reward_norm(self) -> RewardNorm | None:
        """The reward normalizer, or None with `norm_reward=False`."""
        return self._extractor.reward_norm

    @classmethod
    def load(cls, path: Any, *args: Any, vecnormalize: Any = None, **kwargs: Any) -> Any:
        """Load as SB3 does.

        For a model that was trained with a `VecNormalize`, pass that or its file as `vecnormalize`.
        Saving the result gives one zip with both.
        """
        if options := [name for name in _OPTION_NAMES if name in kwargs]:
            raise TypeError(
                f"A loaded model keeps its settings, so load() takes no {options[0]}=. Change them "
                "afterwards, as in model.obs_norm.clip = 5 or model.reward_norm.freeze()."
            )
        model = super().load(path, *args, _options=None, **kwargs)
        has_statistics = bool(normalizing_extractors(model.policy))
        if has_statistics and vecnormalize is not None:
            raise ValueError(f"{path} has statistics of its own. Leave out vecnormalize=.")
        if vecnormalize is not None:
            model._import_vecnormalize(vecnormalize)
        elif not has_statistics:
            raise ValueError(
                f"{path} holds no statistics. If it was trained with VecNormalize, pass "
                'vecnormalize="vecnormalize.pkl"; otherwise load it with the stock class.'
            )
        return model

    def set_env(self, env: Any, force_reset: bool = True) -> None:
        self._require_raw(env)
        super().set_env(env, force_reset)

    def _setup_model(self) -> None:
        if self._options is not None:  # they may have been taken from a normalized model
            self.policy_kwargs = without_normalizers(self.policy_kwargs)
        super()._setup_model()  # type: ignore[safe-super]
        if self._options is not None:
            self._start_normalizing(self._options)
        elif normalizing_extractors(self.policy):
            self._share_statistics()

    def _start_normalizing(self, options: _Options) -> None:
        add_normalizers(self, options.norm_obs, options.norm_obs_keys, options.norm_reward)
        self._share_statistics()
        shared = {"eps": options.epsilon, "frozen": not options.training}
        if self.obs_norm is not None:
            self.obs_norm.write_settings(clip=finite_or_none(options.clip_obs), **shared)
        if self.reward_norm is not None:
            self.reward_norm.write_settings(clip=finite_or_none(options.clip_reward), **shared)
            self.reward_norm.gamma = self.gamma  # type: ignore[attr-defined]

    def _import_vecnormalize(self, vecnormalize: Any) -> None:
        source = from_sb3(vecnormalize)
        keys: Any = None
        if source.obs_norm is not None:
            require_fit(source.obs_norm, self.observation_space)
            keys = source.obs_norm.entry_keys() or None
        add_normalizers(self, source.obs_norm is not None, keys, source.norm_reward)
        self._share_statistics()
        for norm, given in (self.obs_norm, source.obs_norm), (self.reward_norm, source.reward_norm):
            if norm is not None and given is not None:
                norm.load_state_dict(given.state_dict())
        self._last_obs = None  # the saved one is normalized

    def _share_statistics(self) -> None:
        share_normalizers(self)
        self._extractor = normalizing_extractors(self.policy)[0]
        if self.env is not None:
            self._require_raw(self.env)

    def _require_raw(self, env: Any) -> None:
        if self.obs_norm is not None or unwrap_vec_normalize(env) is not None:
            require_raw(env, "observations")
        if self.reward_norm is not None:
            require_raw(env, "rewards")

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        reset_num_timesteps: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self.obs_norm is not None:
            for env in evaluation_envs(callback):
                require_raw(env, "observations", role="evaluation environment")
        resets_env = reset_num_timesteps or self._last_obs is None
        setup = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, *args, **kwargs
        )
        if resets_env:
            self._after_env_reset()
        return setup

    def _after_env_reset(self) -> None:
        if self.reward_norm is not None:
            self.reward_norm.reset_returns()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_options", "_extractor", "_scaled_env"]


class _OnPolicy(_Normalized, OnPolicyAlgorithm):
    _scaled_env: ScaledRewards | None = None

    def collect_rollouts(self, env: Any, *args: Any, **kwargs: Any) -> bool:
        if self.reward_norm is None:
            return super().collect_rollouts(env, *args, **kwargs)
        if self._scaled_env is None or self._scaled_env.venv is not env:
            self._scaled_env = ScaledRewards(env, self.reward_norm)
        return super().collect_rollouts(self._scaled_env, *args, **kwargs)

    def train(self) -> None:
        """Updates the statistics afterwards, so that the loss sees the policy that acted.

        Statistics without data only clip, so those are updated first.
        """
        if self.obs_norm is None:
            return super().train()
        if learns_first := is_blank(self.obs_norm):
            self.obs_norm.update(self.rollout_buffer.observations)
        super().train()
        if not learns_first:
            self.obs_norm.update(self.rollout_buffer.observations)


class _OffPolicy(_Normalized, OffPolicyAlgorithm):
    def _after_env_reset(self) -> None:
        super()._after_env_reset()
        if self.obs_norm is not None:
            self.obs_norm.update(self._last_obs)

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: Any,
        new_obs: Any,
        reward: Any,
        dones: Any,
        infos: Any,
    ) -> None:
        if self.obs_norm is not None:
            self.obs_norm.update(new_obs)
        if self.reward_norm is not None:
            self.reward_norm.update(reward, dones)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Sets `_vec_normalize_env` only meanwhile: the replay buffer scales rewards through it."""
        scaler: Any = None if self.reward_norm is None else ScaledSamples(self.reward_norm)
        self._vec_normalize_env = scaler
        try:
            super().train(*args, **kwargs)
        finally:
            self._vec_normalize_env = None
