"""Reward scaling."""

import copy
import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from torchnorm import options
from torchnorm.kernels import slots, torch_backend
from torchnorm.kernels.dispatch import Binder, describe
from torchnorm.kernels.interface import EMIT, KEEP_ARRAYS, LEARN, WIDE, Buffers
from torchnorm.kernels.torch_internals import is_readable
from torchnorm.normalizers.calls import RewardStep, plan_reward_step, planned, read_step
from torchnorm.normalizers.inputs import (
    Device,
    Numbers,
    ScriptableInput,
    is_compiling,
    read_flags,
    read_values,
    wrong_shape,
)
from torchnorm.normalizers.returns import Returns, Subset, discounted_returns, read_ends
from torchnorm.normalizers.stats import Moments, is_learning

_Arguments = tuple[Any, Any, Any, Any]  # a `RewardStep` as a bare tuple, which is quicker to make


class RewardNorm(Moments):
    """Divides rewards by the standard deviation of the discounted return.

    Each environment has a running return, `G = gamma * G + reward`. At every step `G` is added to
    the statistics, and it is cleared when the episode ends. The mean is not subtracted.
    `norm(reward)` only scales, `update` only learns from a step, and `observe` does both.

    Args:
        gamma: The discount of the return.
        clear: When an episode's end clears `G`: "after" its last reward is added, or "before", as
            in SimbaV2 and FastTD3, where that reward starts the next return.
        num_envs: The number of environments; `(envs, agents)` for rewards of that shape. None takes
            it from the first step. Give it for compiled code, CUDA graphs and copies that share
            this module's buffers, which all need `returns` to stay in place.
        eps: Added to the variance.
        clip: The output is clipped to between `-clip` and `clip`. None does not clip.
        return_bound: Keeps scaled returns within this bound, by dividing by at least `max|G| /
            return_bound`. SimbaV2 uses 5.
        until: Stop learning once this many returns have been seen. None never stops.
        momentum: How fast old samples are forgotten: the share of their weight that they lose at
            each update. None weighs all samples alike.
        max_abs: A reward of a larger magnitude, like a NaN or an infinity, adds 0 to `G` and is not
            learned from.
        zero_nan: Output 0 where the input is NaN. By default NaN stays NaN.
        device: Where the statistics live. None is torch's default device.

    Attributes:
        returns (Tensor): `G` of each environment.
        running_var (Tensor): The biased variance of all values of `G` so far. `running_mean` and
            `running_count` go with it.
    """

    _LEARNED: ClassVar[dict[str, float]] = {**Moments._LEARNED, "running_peak": 0.0}

    running_peak: Tensor
    returns: Tensor

    def __init__(
        self,
        gamma: float = options.GAMMA,
        *,
        clear: Literal["after", "before"] = "after",
        num_envs: int | tuple[int, int] | None = None,
        eps: float = 1e-8,
        clip: float | None = 10.0,
        return_bound: float | None = None,
        until: float | None = None,
        momentum: float | None = None,
        max_abs: float = 1e20,
        zero_nan: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__()
        self._num_envs = _read_num_envs(num_envs)
        self._may_resize = num_envs is None
        self._binder = Binder(1, 1)
        self._create_state(
            (),
            device,
            gamma=gamma,
            clear=clear,
            eps=eps,
            clip=clip,
            return_bound=return_bound,
            until=until,
            momentum=momentum,
            max_abs=max_abs,
            zero_nan=zero_nan,
        )
        self._size_returns(self._fixed_size())
        is_given = {"gamma": not isinstance(gamma, options.Default), "clear": clear != "after"}
        self._alerts.chosen = {name for name in is_given if is_given[name]}

    def forward(self, reward: ScriptableInput) -> Tensor:
        """Scale `reward`, of any shape, without learning from it. Gradients reach `reward`."""
        if torch.jit.is_scripting():
            statistics = self.running_mean, self.running_var, self.settings, self.running_peak
            return torch_backend.scripted(reward, *statistics, torch.jit.annotate(list[int], []), 1)
        else:
            if not is_compiling() and self._alerts.wrappers:
                self._alerts.warn_if_applied_by_wrapper()
            return self._scale_quietly(reward)

    if TYPE_CHECKING:
        __call__ = forward

    def _scale_quietly(self, reward: Numbers) -> Tensor:
        """`forward` for the wrapper that applies this normalizer."""
        scaled: Tensor = self._plan(EMIT, reward, None, None)(reward, None, None)
        return scaled

    def update(
        self,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers | None = None,
        mask: Numbers | None = None,
        *,
        env_ids: Numbers | None = None,
    ) -> None:
        """Advance the returns by one step of the environments, and add them to the statistics.

        Args:
            reward: One reward per environment.
            terminated: Whether each environment's episode has terminated in this step.
            truncated: Whether it was cut off, as by a time limit. That ends an episode too.
            mask: One flag per environment. Those whose flag is false skip this step.
            env_ids: The indices of the environments that the other arguments are for, if not all of
                them stepped. The others' returns stay as they are.
        """
        self._own_step(LEARN, (reward, terminated, truncated, mask), env_ids)

    def observe(
        self,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers | None = None,
        mask: Numbers | None = None,
        *,
        env_ids: Numbers | None = None,
    ) -> Tensor:
        """Do `update` unless in eval mode, then scale `reward` with the new statistics.

        Args:
            reward: One reward per environment.
            terminated: Whether each environment's episode has terminated in this step.
            truncated: Whether it was cut off, as by a time limit. That ends an episode too.
            mask: One flag per environment. Those whose flag is false skip this step.
            env_ids: The indices of the environments that the other arguments are for, if not all of
                them stepped. The others' returns stay as they are.
        """
        if not is_compiling() and self._alerts.wrappers:
            self._alerts.warn_if_applied_by_wrapper()
        if self.training:
            return self._own_step(LEARN | EMIT, (reward, terminated, truncated, mask), env_ids)
        self._alerts.warn_if_blank(self.running_count)
        return self._step(EMIT, None, (reward, terminated, truncated, mask))

    def update_from_trajectory(
        self, reward: Numbers, terminated: Numbers, truncated: Numbers | None = None
    ) -> None:
        """Learn from recorded steps, as one batch. The returns start at 0; `returns` is left alone.

        Args:
            reward: Shaped (steps,) for episodes one after another, or (steps, environments).
            terminated: Whether the episode has terminated in each step.
            truncated: Whether it was cut off. That ends an episode too.
        """
        rewards, agents = read_values(reward, self.settings.device), self._agents()
        if not rewards.ndim or (agents and (rewards.ndim < 2 or rewards.shape[-1] != agents)):
            wanted = f"(steps, ..., {agents})" if agents else "(steps, ...)"
            raise wrong_shape(
                f"A trajectory's rewards have the shape {wanted}, got {{}}.", rewards.shape
            )
        ended = read_ends(terminated, rewards, "terminated")
        if truncated is not None:
            ended = ended | read_ends(truncated, rewards, "truncated")
        rewards = rewards.detach().double()
        is_good = rewards.abs() <= self._read_setting("max_abs")
        cleared = ended if self.clear == "before" else ended.roll(1, 0)
        returns = discounted_returns(rewards.where(is_good, 0), cleared, self.gamma)
        rows = returns.where(is_good, torch.nan).reshape((-1, agents) if agents else -1)
        if rows.numel():  # as the first rewards of as many environments, which are their returns
            blank = Returns(rows.new_zeros(rows.numel()))
            self._step(LEARN, blank, (rows, False, None, None))

    def _advance(
        self,
        returns: Returns,
        reward: Numbers,
        terminated: Numbers,
        truncated: Numbers,
        mask: Numbers,
        learn: bool = True,
        wide: bool = False,
    ) -> Any:
        """`observe` on the caller's returns. `wide` asks for float64 output.

        The result is an array where the back end made one.
        """
        work = EMIT | KEEP_ARRAYS | (LEARN if learn else 0) | (WIDE if wide else 0)
        return self._step(work, returns, (reward, terminated, truncated, mask))

    def inverse(self, scaled: Numbers) -> Tensor:
        """Turn `scaled` rewards back into raw ones. Clipping cannot be undone."""
        return self._denormalize(scaled)

    def reset_returns(self, mask: Numbers | None = None) -> None:
        """Clear the returns after a reset by hand: all of them, or those where `mask` is true."""
        if mask is None:
            self._may_resize = self._num_envs is None
        elif self.returns.numel():
            has_agents = self._agents() is not None
            shape: Any = self._num_envs if has_agents else self.returns.shape
            mask = read_flags(mask, shape, self.returns.device, "mask", per_env=has_agents)
        else:
            return
        Returns(self.returns).clear(mask)

    def reset(self) -> None:
        """Forget all data, and clear the returns. The settings stay, and so does `freeze()`."""
        super().reset()
        self.reset_returns()

    def reset_parameters(self) -> None:
        """Forget all data, clear the returns, and go back to the settings of the constructor."""
        super().reset_parameters()
        if self._num_envs is None:
            self._size_returns(0)

    @property
    def gamma(self) -> float:
        """The discount of the return. It can be set."""
        return cast(float, self._read_setting("gamma"))

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._write_settings(gamma=value)
        self._alerts.chosen.add("gamma")

    @property
    def clear(self) -> str:
        """Whether an episode's end clears the return "after" its last reward, or "before"."""
        return cast(str, self._read_setting("clear"))

    def _write_settings(self, **settings: object) -> None:
        before = self.settings[slots.GAMMA].clone()
        super()._write_settings(**settings)
        with self._sync_history.own_write():
            self.settings[slots.GAMMA].copysign_(before)  # the sign stands for `clear`

    def _step(
        self, work: int, returns: Returns | None, step: _Arguments, is_own: bool = False
    ) -> Tensor:
        """Without `returns` it only scales. With `is_own` they are this module's, and may be
        resized.
        """
        values, full_work = (
            (None, work) if returns is None else (returns.values, work | returns.rule)
        )
        buffers: Buffers = self._buffers
        alerts = self._alerts
        if not is_compiling():
            alerts.readings.check(buffers["running_var"], work & LEARN)
        binding = self._binder.bind(buffers, alerts)
        reward, terminated, truncated, mask = step
        key = kept = None
        if binding.is_pinned:
            key = (
                full_work,
                describe(values),
                describe(reward),
                describe(terminated),
                describe(truncated),
                describe(mask),
            )
            kept = binding.plans.get(key)
        if is_own and (kept is None or self._may_resize):
            return self._step(work, self._returns_for(RewardStep(*step)), step)
        if kept:
            plan = kept.plan
        else:
            arguments = self._agents(), full_work, values, RewardStep(*step)
            plan = planned(plan_reward_step, binding, *arguments)
            if key:
                binding.keep(key, plan)
        scaled: Tensor = plan(values, reward, terminated, truncated, mask)
        return scaled

    def _own_step(self, work: int, step: _Arguments, env_ids: Numbers | None) -> Tensor:
        if env_ids is not None:
            return self._step_some(work, RewardStep(*step), env_ids)
        return self._step(work, Returns(self._buffers["returns"]), step, is_own=True)

    def _step_some(self, work: int, step: RewardStep, env_ids: Numbers | None) -> Tensor:
        if not self.returns.numel():
            raise ValueError("env_ids= needs the number of environments. Give num_envs=.")
        subset = Subset(Returns(self.returns), env_ids, self._agents() or 1)
        step = RewardStep(
            subset.nan_for_bad_ids(step.reward), step.terminated, step.truncated, step.mask
        )
        scaled = self._step(work, subset.returns, step)
        subset.write_back()
        return scaled

    def _returns_for(self, step: RewardStep) -> Returns | None:
        """The returns, sized for `step`. None for an empty step, or another size while frozen."""
        size = self.returns.numel()
        keep_arrays = is_readable(self.returns)
        step = read_step(step, self._agents(), self.returns.device, keep_arrays)
        if (rewards := math.prod(step.reward.shape)) == 0:
            return None
        if rewards != size:
            if size and self._has_stopped_learning():
                return None
            if not self._may_resize:
                fix = "call reset_returns() first" if self._num_envs is None else "change num_envs="
                raise wrong_shape(
                    "RewardNorm keeps returns for {} environment(s), got {} reward(s). "
                    f"If their number has changed, {fix}. For recorded steps, such as a whole "
                    "episode, use update_from_trajectory().",
                    size,
                    rewards,
                )
            self._size_returns(rewards)
            self._alerts.warn_if_an_episode(step.terminated, step.truncated)
        if self._may_resize:
            self._may_resize = False
        return Returns(self.returns)

    def _agents(self) -> int | None:
        return self._num_envs[1] if isinstance(self._num_envs, tuple) else None

    def _fixed_size(self) -> int:
        sizes = self._num_envs
        return math.prod(sizes) if isinstance(sizes, tuple) else sizes or 0

    def _has_stopped_learning(self) -> bool:
        return is_readable(learning := is_learning(self)) and not learning

    def _size_returns(self, size: int) -> None:
        with torch.inference_mode(False):
            self.register_buffer("returns", self.settings.new_zeros(size))
            while size and not is_compiling() and self._links.unsized_copies:
                twin = self._links.unsized_copies.pop()
                if not twin.get_buffer("returns").numel():
                    twin.register_buffer("returns", twin.get_buffer("settings").new_zeros(size))

    def __deepcopy__(self, memo: dict[int, object]) -> "RewardNorm":
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if not self.returns.numel():
            self._links.unsized_copies.add(twin)
        return twin

    def _prepare_for_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        self._alerts.warn_if_replacing(self.settings, state_dict[prefix + "settings"])
        saved = state_dict[prefix + "returns"]
        if saved.shape != self.returns.shape:
            if self._num_envs is None:
                self._size_returns(len(saved))
            else:  # torch hands in a copy of the user's dict
                state_dict[prefix + "returns"] = saved.new_zeros(self._fixed_size())
        self._may_resize = self._num_envs is None

    def extra_repr(self) -> str:
        return f"num_envs={self._num_envs}"


def _read_num_envs(given: object) -> int | tuple[int, int] | None:
    if isinstance(given, tuple | list) and len(given) == 2:
        return options.count("num_envs", given[0]), options.count("num_envs", given[1])
    return None if given is None else options.count("num_envs", given)
