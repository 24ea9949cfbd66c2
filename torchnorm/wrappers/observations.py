"""Observation normalization, for single and vector wrappers alike."""

import sys
from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.simulators import FINAL_OBS_KEYS, reset_mask, simulator_of
from torchnorm.envs.stack import attribute, is_from
from torchnorm.normalizers.inputs import Numbers, Observation, to_tensor
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.spaces import Spec, pick, to_spec
from torchnorm.wrappers.base import Normalizing, check_epsilon


class ObservationNormalizing(Normalizing):
    observation_space: Any
    single_observation_space: Any
    _HOOK: ClassVar[str]  # the method that gymnasium lets subclasses override

    def _set_up(self, epsilon: float, clip: float | None, norm: object, collect_only: bool) -> None:
        check_epsilon(epsilon)
        simulator = simulator_of(self.env)
        self._envs = simulator.num_envs if simulator else None
        self._rows: Any = None  # those that count right now: a mask, None for all, or False
        space = self._single_space()
        norm = self._take_module(
            ObsNorm, norm, "observations", collect_only, {"eps": epsilon, "clip": clip}
        )
        if norm is None:
            nested = to_spec(space).is_nested
            if not nested and space.shape is None:
                raise ValueError(
                    "NormalizeObservation wrapper requires the observation space to have a shape."
                )
            norm = ObsNorm(space if nested else space.shape, eps=float(epsilon), clip=clip)
        normalized_space = _normalized_space(space, norm, "The observation space")
        self._obs_norm: ObsNorm = norm
        self._install(norm, {"epsilon": epsilon, "clip": clip})
        if self._collect_only:
            return
        self.observation_space = normalized_space
        if self._envs is not None:
            batch_space = _library_of(space).vector.utils.batch_space
            self.single_observation_space = normalized_space
            self.observation_space = batch_space(normalized_space, self._envs)

    def _single_space(self) -> Any:
        if self._envs is None:
            return self.env.observation_space
        space = attribute(self.env, "single_observation_space")
        is_known = isinstance(space, _library_of(space).Space)
        return space if is_known else _gymnasium_space(to_spec(space))

    @property
    def obs_norm(self) -> ObsNorm:
        """The module that holds the statistics."""
        self._statistics.pull()
        return self._obs_norm

    @property
    def obs_rms(self) -> Any:
        """The statistics as in gymnasium, with `mean`, `var` and `count`. Assign to change them."""
        return self._statistics.get()

    @obs_rms.setter
    def obs_rms(self, value: object) -> None:
        self._statistics.set(value)

    @property
    def epsilon(self) -> float:
        """What is added to the variance. It can be set."""
        return self._obs_norm.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._obs_norm.eps = value

    def reset(
        self,
        *,
        seed: object = None,
        options: Mapping[str, object] | None = None,
        env_ids: Numbers | None = None,
    ) -> Any:
        """Reset the environment, learn from the first observation, and return it normalized.

        Args:
            seed: Passed on to the environment.
            options: Passed on to the environment.
            env_ids: The environments to reset, for a simulator whose `reset` takes this.
        """
        norm = self._obs_norm
        self._start_using()
        mask = None if self._envs is None else reset_mask(self._envs, options, env_ids)
        obs, info = self._reset_env(seed, options, env_ids)
        first = pick(obs, norm._leaves()[0][0])
        if isinstance(first, Tensor) and not self._is_borrowed:
            norm.to(first.device)
        return self._with_rows(obs, mask), info

    def step(self, action: object) -> Any:
        """Step the environment with `action`, learn from the observation, and normalize it."""
        obs, reward, terminated, truncated, info = self.env.step(action)
        obs = getattr(self, self._HOOK)(obs)
        if not info.keys().isdisjoint(FINAL_OBS_KEYS):
            info = {
                **info,
                **{key: self._final(info[key]) for key in FINAL_OBS_KEYS if key in info},
            }
        return obs, reward, terminated, truncated, info

    def _with_rows(self, obs: Observation, rows: object) -> Any:
        self._rows = rows
        try:
            return getattr(self, self._HOOK)(obs)
        finally:
            self._rows = None

    def _final(self, final: Any) -> Any:
        """Last observations of episodes are normalized, but not counted."""
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return None if final is None else self._with_rows(final, False)
        result = np.full(len(final), None)
        for i, entry in enumerate(final):
            result[i] = self._final(entry)
        return result

    def _process(self, obs: Observation) -> Any:
        norm, statistics = self._obs_norm, self._statistics
        mask, learn = self._rows, self._update_running_mean
        if mask is False:
            mask, learn = None, False
        if statistics.foreign:
            statistics.pull()
        if self._collect_only:
            result = obs
            if learn:
                norm.update(obs, mask)
        else:
            result = norm._process(obs, mask, learn, _like_input)
        if statistics.foreign and learn:
            statistics.push()
        return result


def _like_input(result: Any, raw: object) -> Any:
    if type(raw) is type(result) is np.ndarray:
        return result
    if isinstance(raw, Tensor):
        return to_tensor(result).to(raw.device, torch.float32)
    return result if isinstance(result, np.ndarray) else result.cpu().numpy()


def _library_of(space: object) -> Any:
    """Gives gymnasium, or else the old gym, whose vector environments refuse gymnasium's spaces."""
    return sys.modules["gym"] if is_from(space, "gym") else gym


def _gymnasium_space(spec: Spec) -> Any:
    """For simulators with space classes of their own, which have only Dicts and Boxes."""
    if spec.is_nested:
        return gym.spaces.Dict({str(key): _gymnasium_space(entry) for key, entry in spec.entries})
    low, high = (bound.astype(spec.dtype) for bound in spec.bounds())
    return gym.spaces.Box(low, high, dtype=low.dtype)


def _normalized_space(space: Any, norm: ObsNorm, place: str) -> Any:
    """`space` after normalization. Raises if `norm` doesn't fit it."""
    spaces = _library_of(space).spaces
    if not norm._entry_keys():
        if space.shape != norm._sample().shape:
            raise ValueError(f"{place} is {space}, but norm= is for shape {norm._sample().shape}.")
        return spaces.Box(-np.inf, np.inf, space.shape, np.float32)
    entries: dict[Any, Any]
    if isinstance(space, spaces.Tuple):
        entries = dict(enumerate(space.spaces))
    else:
        entries = dict(space.spaces) if isinstance(space, spaces.Dict) else {}
    for key in norm._entry_keys():
        if key not in entries:
            raise ValueError(f"{place} is {space}, but norm= needs the key {key!r}.")
        entries[key] = _normalized_space(entries[key], norm[key], f"{place}[{key!r}]")
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(entries.values())
    return spaces.Dict(list(entries.items()))
