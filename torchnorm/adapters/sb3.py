"""Stable-Baselines3 models that carry their observation and reward statistics in their own zip."""

import contextlib
import copyreg
import dataclasses
import functools
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from torchnorm import files
from torchnorm.adapters._peers import importing
from torchnorm.importers.sb3.inputs import copy_statistics
from torchnorm.importers.sb3.saved_model import (
    CHANNELS,
    NEEDS_STATISTICS,
    SavedModel,
    used_vec_normalize,
)
from torchnorm.importers.sb3.vec_normalize import read_vec_normalize, warn_if_mismatched
from torchnorm.importers.statistics import finite_or_none
from torchnorm.normalizers.base import is_blank
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.options import flag

with importing("stable_baselines3"):
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
    from stable_baselines3.common.save_util import open_path
    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    from torchnorm.adapters._sb3_envs import (
        ScaledRewards,
        ScaledSamples,
        evaluation_envs,
        require_fit,
        require_raw,
        stacked_layout,
    )
    from torchnorm.adapters._sb3_policy import (
        add_normalizers,
        normalizing_extractors,
        require_same_kwargs,
        share_normalizers,
        without_normalizers,
    )
    from torchnorm.adapters._sb3_precision import keep_float64
    from torchnorm.adapters._sb3_probe import (
        Recording,
        StepCollector,
        refresh_probe,
        seed_of_next_reset,
    )
    from torchnorm.adapters._sb3_stock import to_stock

__all__ = ["normalized", "to_stock"]


def normalized(algorithm: type[BaseAlgorithm]) -> type[Any]:
    """Make a subclass of an SB3 algorithm that does `VecNormalize`'s work inside the model.

    Use it as `normalized(PPO)("MlpPolicy", env)`, with an environment that is not normalized. The
    model's zip then holds the statistics, and the first steps of training for `torchnorm.verify`.
    SB3's own class can load it where torchnorm is installed. Buffers hold raw observations, and
    `predict` takes them.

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
    # No module has this class, so pickle is told how to make it, through a metaclass of its own.
    metaclass: Any = type("Normalizing", (type(algorithm),), {})
    subclass: type[Any] = metaclass(f"Normalized{algorithm.__name__}", (mixin, algorithm), members)
    copyreg.pickle(
        metaclass, lambda cls: (normalized, (algorithm,)) if cls is subclass else cls.__qualname__
    )
    return subclass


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
    stacks: list[dict[str, Any]] | None = None  # from a zip, and no argument


_OPTION_NAMES = [field.name for field in dataclasses.fields(_Options) if field.name != "stacks"]


def _options_in_zip(path: Any) -> _Options | None:
    """Which normalizers a zip has. Their settings come with their state."""
    file: Any = open_path(path, "r", suffix="zip")
    with file if file is not path else contextlib.nullcontext():
        arguments = SavedModel(file).adapter_arguments()
    if arguments is None:
        return None
    names = "norm_obs", "norm_reward", "norm_obs_keys"
    return _Options(**{name: arguments[name] for name in names}, stacks=arguments.get("stacks"))


def _replacing(path: Any, suffix: str) -> contextlib.AbstractContextManager[Any]:
    """Opens a path as SB3 would, with `suffix` if it has none, but to replace it atomically."""
    if not isinstance(path, str | os.PathLike):
        return contextlib.nullcontext(path)
    return files.replacing(path if Path(path).suffix else f"{Path(path)}{suffix}")


class _WarnsOnAnInstance(classmethod):
    """A class method, for `load`."""

    def __get__(self, instance: object, owner: Any = None) -> Any:
        load = super().__get__(instance, owner)
        if instance is None:
            return load

        @functools.wraps(load)
        def warning_load(*args: object, **kwargs: object) -> Any:
            warnings.warn(
                "load() returns a new model, and leaves this one as it is. Write model = "
                "normalized(Algorithm).load(path), or fill this one with set_parameters(path).",
                stacklevel=2,
            )
            return load(*args, **kwargs)

        return warning_load


class _Normalized(BaseAlgorithm):
    """Building, loading and saving, which both families of algorithms do alike."""

    _is_loading = False
    _recording: Recording | None = None
    _step_collector: StepCollector | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in _OPTION_NAMES if name in kwargs}
        for name in given.keys() & {"training", "norm_obs", "norm_reward"}:
            given[name] = flag(name, given[name])
        self._options: _Options | None = _Options(**given)  # None while a model is loaded
        self._given_options = set(given)
        super().__init__(*args, **kwargs)

    @property
    def obs_norm(self) -> ObsNorm | None:
        """The observation normalizer of all networks, or None with `norm_obs=False`."""
        return self._extractor.obs_norm

    @property
    def reward_norm(self) -> RewardNorm | None:
        """The reward normalizer, or None with `norm_reward=False`."""
        return self._extractor.reward_norm

    @_WarnsOnAnInstance  # type: ignore[arg-type]
    def load(cls, path: Any, *args: Any, vecnormalize: object = None, **kwargs: Any) -> Any:
        """Load as SB3 does.

        For a model that was trained with a `VecNormalize`, pass that or its file as `vecnormalize`.
        Saving the result gives one zip with both.
        """
        if options := [name for name in _OPTION_NAMES if name in kwargs]:
            raise TypeError(
                f"A loaded model keeps its settings, so load() takes no {options[0]}=. Change them "
                "afterwards, as in model.obs_norm.clip = 5 or model.reward_norm.freeze()."
            )
        bound = inspect.signature(super().load).bind(path, *args, **kwargs).arguments
        replaced, policy_kwargs = (
            bound.get("custom_objects") or {},
            kwargs.pop("policy_kwargs", None),
        )
        # Other policy_kwargs lack the normalizers, which are then added as to a new model.
        as_new = _options_in_zip(path) if "policy_kwargs" in replaced else None
        model: Any = super().load(path, *args, _options=as_new, _is_loading=True, **kwargs)
        model._options, model._is_loading = None, False
        if policy_kwargs is not None:
            require_same_kwargs(policy_kwargs, model.policy_kwargs)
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
        if model.reward_norm is not None and "gamma" in {**kwargs, **replaced}:
            model.reward_norm._write_settings(gamma=model.gamma)
        return model

    def save(self, path: Any, *args: Any, **kwargs: Any) -> None:
        """Save as SB3 does. A failed save leaves an earlier file intact."""
        refresh_probe(self, self._recording, self._step_collector)
        with _replacing(path, ".zip") as file:
            super().save(file, *args, **kwargs)

    def learn(self, *args: Any, **kwargs: Any) -> Any:
        super().learn(*args, **kwargs)  # type: ignore[safe-super]
        refresh_probe(self, self._recording, self._step_collector)
        return self

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        """The statistics come along. So do their settings, except those chosen for this model."""
        if self._is_loading or not normalizing_extractors(self.policy):
            return super().set_parameters(*args, **kwargs)
        norms = {"clip_obs": self.obs_norm, "clip_reward": self.reward_norm}
        chosen = {
            norm: self._chosen_settings(norm, clip)
            for clip, norm in norms.items()
            if norm is not None
        }
        super().set_parameters(*args, **kwargs)
        for norm, settings in chosen.items():
            differing = [
                n for n in settings.keys() & {"clip", "eps"} if settings[n] != norm._read_setting(n)
            ]
            if norm is self.obs_norm and differing:
                warnings.warn(
                    f"These parameters were trained with another {differing[0]} for observations "
                    "than this model's, which stays. The policy may act differently.",
                    stacklevel=2,
                )
            norm._write_settings(**settings)

    def _chosen_settings(self, norm: ObsNorm | RewardNorm, clip_option: str) -> dict[str, Any]:
        defaults = {**vars(_Options()), "training": False}  # which is read as `frozen`
        own = {clip_option: ("clip", norm.clip), "epsilon": ("eps", norm.eps)}
        own["training"] = "frozen", norm.is_frozen
        chosen = {
            setting: value
            for option, (setting, value) in own.items()
            if option in self._given_options or value != defaults[option]
        }
        return chosen | {"gamma": norm.gamma} if isinstance(norm, RewardNorm) else chosen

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
        add_normalizers(
            self, options.norm_obs, options.norm_obs_keys, options.norm_reward, options.stacks
        )
        self._share_statistics()
        shared = {"eps": options.epsilon, "frozen": not options.training}
        if self.obs_norm is not None:
            self.obs_norm._write_settings(clip=finite_or_none(options.clip_obs), **shared)
        if self.reward_norm is not None:
            self.reward_norm._write_settings(clip=finite_or_none(options.clip_reward), **shared)
            self.reward_norm._write_settings(gamma=self.gamma)  # type: ignore[attr-defined]

    def _import_vecnormalize(self, vecnormalize: object) -> None:
        source, wrapper = read_vec_normalize(vecnormalize)
        warn_if_mismatched(used_vec_normalize(vars(self)), self.num_timesteps, source)
        keys: Any = None
        layout = None
        if source.obs_norm is not None:
            if (layout := stacked_layout(source.obs_norm, wrapper, self)) is None:
                require_fit(source.obs_norm, self.observation_space)
            keys = source.obs_norm._entry_keys() or None
        stacks = None if layout is None else [vars(reading) for reading in layout]
        add_normalizers(self, source.obs_norm is not None, keys, source.norm_reward, stacks)
        self._share_statistics()
        if self.reward_norm is not None and source.reward_norm is not None:
            self.reward_norm.load_state_dict(source.reward_norm.state_dict())
        if self.obs_norm is not None and source.obs_norm is not None:
            if layout is None:
                self.obs_norm.load_state_dict(source.obs_norm.state_dict())
            else:
                copy_statistics(source.obs_norm, self.obs_norm, layout)
                self.obs_norm.freeze()  # or it would learn from the zeros that pad a stack
        self._last_original_obs = None  # which would say that it still needs a VecNormalize
        vars(self).pop(NEEDS_STATISTICS, None)
        self._last_obs = None  # the saved one is normalized

    def _share_statistics(self) -> None:
        share_normalizers(self)
        self._extractor = normalizing_extractors(self.policy)[0]
        if self._extractor._float64_entries:
            keep_float64(self.policy)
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
        assert self.env is not None, "You must set the environment before calling learn()"
        is_new = self._recording is None or self._recording.venv is not self.env
        seed = seed_of_next_reset(self.env) if is_new and resets_env else None
        setup = super()._setup_learn(
            total_timesteps, callback, reset_num_timesteps, *args, **kwargs
        )
        if resets_env:
            self._after_env_reset()
        self._step_collector = self._step_collector or StepCollector(self)
        if is_new:
            self._recording = Recording(self.env, self._last_obs, seed)
            setattr(self, CHANNELS, "last" if self._recording.has_turned_images else "first")
        elif resets_env and self._recording is not None:
            self._recording.recorder.interrupt()
        return setup

    def _recorded(self, env: object) -> Any:
        recording = self._recording
        is_active = (
            recording is not None and recording.venv is env and recording.recorder.phase != "done"
        )
        return recording if is_active else env

    def _after_env_reset(self) -> None:
        if self.reward_norm is not None:
            self.reward_norm.reset_returns()

    def _excluded_save_params(self) -> list[str]:
        own = (
            "_options _given_options _is_loading _extractor _scaled_env _recording _step_collector"
        )
        return [*super()._excluded_save_params(), *own.split()]


class _OnPolicy(_Normalized, OnPolicyAlgorithm):
    _scaled_env: ScaledRewards | None = None

    def collect_rollouts(self, env: object, *args: Any, **kwargs: Any) -> bool:
        env = self._recorded(env)
        if self.reward_norm is None:
            return super().collect_rollouts(env, *args, **kwargs)
        if self._scaled_env is None or self._scaled_env.venv is not env:
            self._scaled_env = ScaledRewards(env, self.reward_norm)
        return super().collect_rollouts(self._scaled_env, *args, **kwargs)

    def train(self) -> None:
        """Updates the statistics afterwards, so that the loss sees the policy that acted.

        Statistics without data only clip, so those are updated first.
        """
        if self._step_collector is not None and not self.rollout_buffer.generator_ready:
            self._step_collector.add_rollout(self.rollout_buffer, self._as_the_env_took)
        if self.obs_norm is None:
            return super().train()
        if learns_first := is_blank(self.obs_norm):
            self.obs_norm.update(self.rollout_buffer.observations)
        super().train()
        if not learns_first:
            self.obs_norm.update(self.rollout_buffer.observations)

    def _as_the_env_took(self, actions: np.ndarray) -> np.ndarray:
        if not isinstance(self.action_space, Box):
            return actions
        actions = actions.reshape(*actions.shape[:2], *self.action_space.shape)
        if self.policy.squash_output:
            return self.policy.unscale_action(actions)
        return actions.clip(self.action_space.low, self.action_space.high)


class _OffPolicy(_Normalized, OffPolicyAlgorithm):
    def collect_rollouts(self, env: object, *args: Any, **kwargs: Any) -> Any:
        return super().collect_rollouts(self._recorded(env), *args, **kwargs)

    def save_replay_buffer(self, path: Any) -> None:
        with _replacing(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_timesteps and self.replay_buffer is not None and not self.replay_buffer.size():
            warnings.warn(
                "This model has been trained, but its replay buffer is empty: a zip does not hold "
                "it. Learning from a few new transitions can undo the policy. Use "
                "save_replay_buffer and load_replay_buffer.",
                stacklevel=5,
            )
        return super()._setup_learn(*args, **kwargs)

    def _after_env_reset(self) -> None:
        super()._after_env_reset()
        if self.obs_norm is not None and self._last_obs is not None:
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
        if self._step_collector is not None:
            is_scaled = isinstance(self.action_space, Box)
            to_env = self.policy.unscale_action if is_scaled else np.asarray
            self._step_collector.add_step(self._last_obs, buffer_action, to_env, new_obs, dones)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def train(self, *args: Any, **kwargs: Any) -> None:
        """Sets `_vec_normalize_env` only meanwhile: the replay buffer scales rewards through it."""
        scaler: Any = None if self.reward_norm is None else ScaledSamples(self.reward_norm)
        self._vec_normalize_env = scaler
        try:
            super().train(*args, **kwargs)
        finally:
            self._vec_normalize_env = None
