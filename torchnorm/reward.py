"""Reward scaling."""

import operator
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from torchnorm.inputs import as_tensor, is_compiling, read_flags, read_values, to_tensor
from torchnorm.kernels import torch_backend
from torchnorm.kernels.dispatch import Binder, is_readable
from torchnorm.kernels.interface import LEARN, State, Values
from torchnorm.returns import OWN_RULE, Returns
from torchnorm.stats import Moments

_OWN_RULE = LEARN | OWN_RULE


class RewardNorm(Moments):
    """Divides rewards by the standard deviation of the discounted return.

    Per environment: `G = gamma * G + reward`, `G` joins the statistics, and `G` is cleared when
    the episode ends. `norm(reward)` never learns; `update` and `observe` take one step.

    Args:
        gamma: The discount.
        num_envs: Fixes the size and address of `returns`, which compiling, CUDA graphs and twins
            need. None sizes it at first use.
        eps: Added to the variance.
        clip: The output's limit on both sides. None for no limit.
        return_bound: SimbaV2's rule, with 5: the divisor is at least `max|G| / return_bound`.
        until: Stop learning once this many returns are in.
        momentum: The share of its weight that the past loses at each update. None forgets nothing.
        max_abs: Rewards beyond this, like NaN and infinities, add 0 to `G` and are not learned.
        zero_nan: Give 0 for NaN, which otherwise stays NaN.
    """

    _LEARNED: ClassVar[dict[str, float]] = {**Moments._LEARNED, "running_peak": 0.0}

    running_peak: Tensor
    returns: Tensor

    def __init__(
        self,
        gamma: float = 0.99,
        *,
        num_envs: int | None = None,
        eps: float = 1e-8,
        clip: float | None = 10.0,
        return_bound: float | None = None,
        until: float | None = None,
        momentum: float | None = None,
        max_abs: float = 1e20,
        zero_nan: bool = False,
    ) -> None:
        super().__init__()
        if num_envs is not None and (not hasattr(num_envs, "__index__") or num_envs < 1):
            raise ValueError(f"num_envs must be an integer of 1 or more, got {num_envs!r}")
        self._num_envs = None if num_envs is None else operator.index(num_envs)
        self._may_resize = num_envs is None
        self._binder = Binder(1, 1)
        self._create_state(
            (),
            gamma=gamma,
            eps=eps,
            clip=clip,
            return_bound=return_bound,
            until=until,
            momentum=momentum,
            max_abs=max_abs,
            zero_nan=zero_nan,
        )
        self._size_returns(self._num_envs or 0)

    def forward(self, reward: Any) -> Tensor:
        """Scale rewards of any shape without learning. Differentiable in `reward`."""
        if not is_compiling() and self.alerts.wrappers:
            self.alerts.if_applied_by_wrapper()
        return self.scale_quietly(reward)

    def scale_quietly(self, reward: Any) -> Tensor:
        """Internal. `forward` for the wrapper that applies this normalizer."""
        state = self._bind(reward)
        return to_tensor(state.backend.scale_rewards(state, *read_values(reward, state)))

    def update(self, reward: Any, terminated: Any, truncated: Any = None, mask: Any = None) -> None:
        """Take one step, with one reward per environment. Rows whose `mask` is false don't."""
        self._step(reward, terminated, truncated, mask, _OWN_RULE, False)

    def observe(
        self, reward: Any, terminated: Any, truncated: Any = None, mask: Any = None
    ) -> Tensor:
        """`update` unless in eval mode, then scale `reward` with the new statistics."""
        rule = _OWN_RULE if self.training else 0
        if not rule:
            self.alerts.if_blank(self.running_count)
        if not is_compiling() and self.alerts.wrappers:
            self.alerts.if_applied_by_wrapper()
        return to_tensor(self._step(reward, terminated, truncated, mask, rule, True))

    def advance(
        self,
        returns: Returns,
        reward: Any,
        terminated: Any,
        truncated: Any,
        mask: Any,
        learn: bool = True,
        wide: bool = False,
    ) -> Any:
        """Internal. `observe` on the caller's returns. `wide` asks for float64 output."""
        rule = returns.rule | LEARN if learn else returns.rule
        return self._step(reward, terminated, truncated, mask, rule, True, returns.values, wide)

    def inverse(self, scaled: Any) -> Tensor:
        """The raw rewards. What was clipped stays at the limit."""
        values, out_dtype = read_values(scaled, self._bind(scaled))
        divisor = torch_backend.reward_divisor(self.running_var, self.settings, self.running_peak)
        return (as_tensor(values, divisor.device).double() * divisor).to(out_dtype)

    def reset_returns(self, mask: Any = None) -> None:
        """Clear `G`, for all environments or where `mask` is true."""
        if mask is None:
            self.returns.zero_()
            self._may_resize = self._num_envs is None
        elif self.returns.numel():
            flags = read_flags(mask, self.returns.shape, self._bind(None), "mask")
            Returns(self.returns).clear(flags)

    def reset(self) -> None:
        super().reset()
        self.reset_returns()

    @property
    def gamma(self) -> float:
        return cast(float, self.read_setting("gamma"))

    @gamma.setter
    def gamma(self, value: float) -> None:
        self.write_settings(gamma=value)

    def _tensors(self) -> tuple[Tensor, ...]:
        b: dict[str, Any] = self._buffers
        return (
            b["running_mean"],
            b["running_var"],
            b["running_count"],
            b["skipped_count"],
            b["settings"],
            b["pause_depth"],
            b["running_peak"],
        )

    def _bind(self, reward: Any) -> State:
        return self._binder.bind(self._tensors(), reward)

    def _step(
        self,
        reward: Any,
        terminated: Any,
        truncated: Any,
        mask: Any,
        rule: int,
        emit: bool,
        returns: Values | None = None,
        wide: bool = False,
    ) -> Any:
        """A wrapper brings `returns` of its own, and asks for float64 output with `wide`."""
        shortcut = None if is_compiling() else self._binder.shortcut
        if shortcut and (returns is not None or not self._may_resize):
            buffers = self._buffers
            own = buffers["returns"] if returns is None else returns
            result = shortcut.reward_step(
                buffers, own, reward, terminated, truncated, mask, rule, wide
            )
            if result is not None:
                if shortcut.skipped:
                    self.alerts.about_skips(self.skipped_count)
                return result
        state = self._bind(reward)
        reward, out_dtype = read_values(reward, state)
        out_dtype = torch.float64 if wide else out_dtype
        shape = reward.shape
        if len(shape) > 1 and shape[1:] != (1,):
            raise ValueError(
                f"RewardNorm takes one step at a time, with one reward per environment; got shape "
                f"{tuple(shape)}. Loop over time, or call norm(reward) to scale without learning."
            )
        terminated = read_flags(terminated, shape, state, "terminated")
        if truncated is not None:
            truncated = read_flags(truncated, shape, state, "truncated")
        if mask is not None:
            mask = read_flags(mask, shape, state, "mask")
        envs = shape[0] if shape else 1
        if returns is None and rule and envs:
            returns = self._returns_for(envs, state)
        if returns is None:
            return state.backend.scale_rewards(state, reward, out_dtype) if emit else None
        if returns.shape != (envs,):
            raise ValueError(f"Expected {len(returns)} reward(s), one per environment, got {envs}.")
        if isinstance(returns, np.ndarray) and not state.backend.TAKES_ARRAYS:
            returns = torch.from_numpy(returns)
        result = state.backend.reward_step(
            state, returns, reward, terminated, truncated, mask, rule, out_dtype if emit else None
        )
        if state.maybe_skipped:
            self.alerts.about_skips(self.skipped_count)
        return result

    def _returns_for(self, envs: int, state: State) -> Tensor | None:
        """None where the size differs but nothing would be learned, as in a frozen evaluation."""
        returns = self._buffers["returns"]
        assert returns is not None
        if returns.shape != (envs,):
            if returns.numel() and self._is_idle():
                return None
            if not self._may_resize:
                fix = "call reset_returns() first" if self._num_envs is None else "change num_envs="
                raise ValueError(
                    f"RewardNorm keeps returns for {returns.numel()} environment(s), got {envs} "
                    f"reward(s). If their number has changed, {fix}."
                )
            returns = self._size_returns(envs)
        if self._may_resize:
            self._may_resize = False
        if (
            returns.dtype != torch.float64
            or returns.device != state.device
            or returns.stride() != (1,)
        ):
            raise TypeError("RewardNorm.returns was replaced. Write into it with copy_().")
        return returns

    def _is_idle(self) -> bool:
        learning = torch_backend.is_learning(self.running_count, self.settings, self.pause_depth)
        return is_readable(learning) and not learning

    def _size_returns(self, envs: int) -> Tensor:
        with torch.inference_mode(False):
            self.register_buffer("returns", self.settings.new_zeros(envs))
        return self.returns

    def _make_room(self, state_dict: dict[str, Any], prefix: str) -> None:
        saved = state_dict[prefix + "returns"]
        if saved.shape != self.returns.shape:
            if self._num_envs is None:
                self._size_returns(len(saved))
            else:  # torch hands in a copy of the user's dict
                state_dict[prefix + "returns"] = saved.new_zeros(self._num_envs)
        self._may_resize = self._num_envs is None

    def extra_repr(self) -> str:
        return f"num_envs={self._num_envs}"
