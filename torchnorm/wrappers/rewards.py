"""Reward scaling by gymnasium's return rules, for single and vector wrappers alike."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchnorm.envs.simulators import FINAL_OBS_KEYS, Autoreset, reset_mask, simulator_of
from torchnorm.normalizers.inputs import CPU, Numbers, as_tensor
from torchnorm.normalizers.returns import GYMNASIUM_RULE, OWN_RULE, Returns
from torchnorm.normalizers.reward import RewardNorm
from torchnorm.wrappers.base import Normalizing, check_epsilon

_ndarray = np.ndarray


class RewardNormalizing(Normalizing):
    _has_filler_steps = _is_mode_assumed = False  # for the wrappers in older pickles

    def _set_up(
        self, gamma: float, epsilon: float, clip: float | None, norm: object, collect_only: bool
    ) -> None:
        if not 0 <= gamma <= 1:
            raise gym.error.InvalidBound(
                f"`gamma` should be in the interval [0, 1]. Received {gamma}"
            )
        check_epsilon(epsilon)
        settings = {"gamma": gamma, "eps": epsilon, "clip": clip}
        norm = self._take_module(RewardNorm, norm, "rewards", collect_only, settings)
        if norm is None:
            norm = RewardNorm(gamma, eps=float(epsilon), clip=clip)
        self._reward_norm: RewardNorm = norm
        self._install(norm, {"gamma": gamma, "epsilon": epsilon, "clip": clip})

    def _start_returns(self) -> None:
        """The returns are the wrapper's own, so that wrappers can share one module."""
        simulator = simulator_of(self.env)
        envs, autoreset = (simulator.num_envs, simulator.autoreset()) if simulator else (1, None)
        same_step = autoreset is Autoreset.SAME_STEP
        self._is_mode_assumed = simulator is not None and simulator.known_autoreset() is None
        self._has_filler_steps = autoreset is Autoreset.NEXT_STEP
        self._returns = Returns(np.zeros(envs), GYMNASIUM_RULE | (OWN_RULE if same_step else 0))
        self._stepping: Any = None  # rows whose next step is a real one; None for all

    def __setstate__(self, state: Mapping[str, object]) -> None:
        vars(self).update(state)
        if "_rule" in state:  # release 1
            self._returns = Returns(state["_returns"], vars(self).pop("_rule"))

    def _episode_state(self) -> Tensor:
        """Gives the returns, and with next-step autoreset also who is about to reset."""
        returns = as_tensor(self._returns.values, CPU).clone()
        if not self._has_filler_steps:
            return returns
        stepping = torch.ones(len(returns)) if self._stepping is None else self._stepping
        return torch.cat([returns, 1 - as_tensor(stepping, CPU).double().flatten()])

    def _load_episode_state(self, state: Tensor) -> None:
        returns, only_resets = state.double().cpu().tensor_split([len(self._returns.values)])
        self._returns.assign(returns.numpy())
        if self._has_filler_steps:
            self._stepping = only_resets.numpy() == 0

    @property
    def reward_norm(self) -> RewardNorm:
        """The module that holds the statistics."""
        self._statistics.pull()
        return self._reward_norm

    @property
    def return_rms(self) -> Any:
        """The statistics as in gymnasium, with `mean`, `var` and `count`. Assign to change them."""
        return self._statistics.get()

    @return_rms.setter
    def return_rms(self, value: object) -> None:
        self._statistics.set(value)

    @property
    def gamma(self) -> float:
        """The discount of the return. It can be set."""
        return self._reward_norm.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._reward_norm.gamma = value

    @property
    def epsilon(self) -> float:
        """What is added to the variance. It can be set."""
        return self._reward_norm.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._reward_norm.eps = value

    def _reset_batch(
        self, seed: object, options: Mapping[str, object] | None, env_ids: Numbers | None
    ) -> Any:
        mask = reset_mask(len(self._returns.values), options, env_ids)
        result = self._reset_env(seed, options, env_ids)
        self._returns.clear(mask)
        if mask is None:
            self._stepping = None
        elif isinstance(self._stepping, Tensor):
            self._stepping = self._stepping | as_tensor(mask, self._stepping.device)
        elif self._stepping is not None:
            self._stepping = self._stepping | np.asarray(mask)
        return result

    def _step_batch(self, actions: object) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        if self._is_mode_assumed and any(info.get(key) is not None for key in FINAL_OBS_KEYS):
            # Only a simulator that has reset already needs to give last observations.
            self._is_mode_assumed = self._has_filler_steps = False
            self._returns.rule, self._stepping = GYMNASIUM_RULE | OWN_RULE, None
        reward = self._scale(reward, terminated, truncated)
        if self._has_filler_steps:
            self._stepping = _still_running(terminated, truncated)
        return obs, reward, terminated, truncated, info

    def _scale(self, reward: Any, terminated: Numbers, truncated: Any) -> Any:
        """Arrays come back in float64, as gymnasium's do; tensors stay tensors."""
        norm, statistics = self._reward_norm, self._statistics
        is_array = type(reward) is _ndarray or not isinstance(reward, Tensor)
        settings: Any = norm._buffers["settings"]  # `norm.settings` is too slow for every step
        if not (is_array and settings.is_cpu and type(self._returns.values) is _ndarray):
            self._follow_device(reward)
        if statistics.foreign:
            statistics.pull()
        learn = self._update_running_mean
        scaled = norm._advance(
            self._returns, reward, terminated, truncated, self._stepping, learn, is_array
        )
        if statistics.foreign and self._update_running_mean:
            statistics.push()
        if self._collect_only:
            return reward
        if type(scaled) is _ndarray:
            return scaled
        return scaled.cpu().numpy() if is_array else scaled.to(reward.device)

    def _follow_device(self, reward: Any) -> None:
        norm = self._reward_norm
        elsewhere = isinstance(reward, Tensor) and reward.device != norm.settings.device
        if elsewhere and not self._is_borrowed:
            norm.to(reward.device)
        self._returns.move_to(norm.settings.device)


def _still_running(terminated: Numbers, truncated: Any) -> Any:
    if type(terminated) is np.ndarray or not isinstance(terminated, Tensor):
        return ~np.logical_or(terminated, truncated)
    return ~torch.logical_or(terminated, truncated)
