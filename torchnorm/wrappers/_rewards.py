"""Reward scaling by gymnasium's return rules, for single and vector wrappers alike."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from torchnorm.inputs import as_tensor
from torchnorm.kernels import interface
from torchnorm.reward import RewardNorm
from torchnorm.wrappers._shared import Normalizing, check_epsilon, reset_mask

_ndarray = np.ndarray
_GYMNASIUM_RULE = interface.CLEAR_BEFORE_TERMINAL | interface.ADVANCE_WHEN_IDLE


class RewardNormalizing(Normalizing):
    def _set_up(
        self, gamma: float, epsilon: float, clip: float | None, norm: Any, collect_only: bool
    ) -> None:
        if not 0 <= gamma <= 1:
            raise gym.error.InvalidBound(
                f"`gamma` should be in the interval [0, 1]. Received {gamma}"
            )
        check_epsilon(epsilon)
        settings = {"gamma": gamma, "eps": epsilon, "clip": clip}
        norm = self._take_module(RewardNorm, norm, "rewards", collect_only, settings)
        if norm is None:
            norm = RewardNorm(float(gamma), eps=float(epsilon), clip=clip)
        self._reward_norm: RewardNorm = norm
        self._install(norm, {"gamma": gamma, "epsilon": epsilon, "clip": clip})

    def _start_returns(self, envs: int, same_step: bool) -> None:
        """The returns are the wrapper's own, so that wrappers can share one module."""
        self._rule = _GYMNASIUM_RULE | (interface.CLEAR_AFTER_DONE if same_step else 0)
        self._returns: Any = np.zeros(envs)
        self._stepping: Any = None  # rows whose next step is a real one; None for all

    @property
    def reward_norm(self) -> RewardNorm:
        """The module that holds the statistics."""
        self._statistics.pull()
        return self._reward_norm

    @property
    def return_rms(self) -> Any:
        return self._statistics.get()

    @return_rms.setter
    def return_rms(self, value: Any) -> None:
        self._statistics.set(value)

    @property
    def gamma(self) -> float:
        return self._reward_norm.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._reward_norm.gamma = value

    @property
    def epsilon(self) -> float:
        return self._reward_norm.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._reward_norm.eps = value

    def _get_returns(self) -> Any:
        return self._returns

    def _set_returns(self, value: Any) -> None:
        if isinstance(self._returns, Tensor):
            value = as_tensor(value, self._returns.device)
        self._returns[:] = value

    def _reset_batch(self, seed: Any, options: dict[str, Any] | None) -> Any:
        mask = reset_mask(options, len(self._returns))
        result = self.env.reset(seed=seed, options=options)
        if mask is None:
            self._returns[:], self._stepping = 0, None
        else:
            if isinstance(self._returns, Tensor):
                self._returns.masked_fill_(as_tensor(mask, self._returns.device), 0)
            else:
                self._returns[np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask)] = 0
            if isinstance(self._stepping, Tensor):
                self._stepping = self._stepping | as_tensor(mask, self._stepping.device)
            elif self._stepping is not None:
                self._stepping = self._stepping | np.asarray(mask)
        return result

    def _scale(self, reward: Any, terminated: Any, truncated: Any) -> Any:
        """Arrays come back in float64, as gymnasium's do; tensors stay tensors."""
        norm, statistics = self._reward_norm, self._statistics
        is_array = type(reward) is _ndarray or not isinstance(reward, Tensor)
        settings: Any = norm._buffers["settings"]
        if not (is_array and settings.is_cpu and type(self._returns) is _ndarray):
            self._follow_device(reward)
        if statistics.foreign:
            statistics.pull()
        rule = self._rule | interface.LEARN if self._update_running_mean else self._rule
        scaled = norm._step(
            reward, terminated, truncated, self._stepping, rule, True, self._returns, is_array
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
        if isinstance(self._returns, Tensor) and self._returns.device == norm.settings.device:
            return
        with torch.inference_mode(False):  # or a reset outside it could not clear them
            if isinstance(self._returns, np.ndarray) and not self._returns.any():
                self._returns = norm.settings.new_zeros(len(self._returns))  # no copy from the host
            self._returns = as_tensor(self._returns, norm.settings.device)


def still_running(terminated: Any, truncated: Any) -> Any:
    if type(terminated) is np.ndarray or not isinstance(terminated, Tensor):
        return ~np.logical_or(terminated, truncated)
    return ~torch.logical_or(terminated, truncated)
