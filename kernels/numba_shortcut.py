"""The commonest CPU calls in one Python frame each, since overhead rules small batches.

The methods return None for anything unusual, valid or not; the general path then decides. Their
checks are spelled out because a loop or a helper would cost as much as the kernel.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import from_dtype, types
from torch import Tensor
from torch.autograd import forward_ad

from . import numba_kernels as kernels
from .interface import State
from .versions import bump_versions

SMALL = 1 << 19  # elements; larger batches may be worth threads

_FLOAT32, _FLOAT64, _BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool_)
_NO_MASK = np.empty(0, _BOOL)
_FLAGS = types.boolean[::1]
_TORCH_FLOAT32 = torch.float32
_ndarray, _empty, _empty_like = np.ndarray, np.empty, torch.empty_like
_in_func_transform = torch._C._are_functorch_transforms_active
_jit_trace = torch._C._get_tracing_state
_dispatch_modes = torch._C._len_torch_dispatch_stack


@functools.cache
def _observe_code(double: bool) -> Any:
    """The machine code itself, which skips numba's inspection of every argument's type."""
    x = from_dtype(_FLOAT64 if double else _FLOAT32)[::1]
    return kernels.observe.compile(
        (x, types.float32[::1], _FLAGS, types.boolean, *[types.intp] * 8)
    )


@functools.cache
def _observe_at_code() -> Any:
    return kernels.observe_at.compile((*[types.intp] * 3, types.boolean, *[types.intp] * 8))


@functools.cache
def _reward_code(double: bool, wide: bool) -> Any:
    reward, out = (from_dtype(_FLOAT64 if flag else _FLOAT32)[::1] for flag in (double, wide))
    return kernels.reward_step.compile(
        (reward, out, types.float64[::1], *[_FLAGS] * 3, *[types.intp] * 8)
    )


class Shortcut:
    """Valid while the module's buffers are the very tensors, at the addresses, of `state`."""

    def __init__(self, state: State) -> None:
        self.skipped = False  # whether the last call kept a value out
        self._state = state
        self._last: tuple[Any, int, Any] = None, 0, None  # a tensor shape that fits, size, kernel
        self._written = state.tensors[:4] + state.tensors[6:]
        self._returns: Any = None
        self._returns_array: Any = None
        self._returns_at = 0

    def observe(self, buffers: Any, x: Any, shape: tuple[int, ...], learn: bool) -> Any:
        state = self._state
        mean, var, count, skipped, settings, paused = state.tensors
        mean_at, var_at, count_at, skipped_at, settings_at, paused_at = state.addresses
        if (
            buffers["running_mean"] is not mean
            or buffers["running_var"] is not var
            or buffers["running_count"] is not count
            or buffers["skipped_count"] is not skipped
            or buffers["settings"] is not settings
            or buffers["pause_depth"] is not paused
            or _dispatch_modes()
            or _jit_trace()
            or mean.data_ptr() != mean_at
            or var.data_ptr() != var_at
            or count.data_ptr() != count_at
            or skipped.data_ptr() != skipped_at
            or settings.data_ptr() != settings_at
            or paused.data_ptr() != paused_at
        ):
            return None
        out: Any
        if type(x) is Tensor:
            if (
                x.dtype is not _TORCH_FLOAT32
                or x.requires_grad
                or not x.is_cpu
                or forward_ad._current_level >= 0
                or _in_func_transform()
            ):
                return None
            try:
                x_at, full_shape = x.data_ptr(), x.shape
            except RuntimeError:  # another layout
                return None
            if not x_at or not x.is_contiguous() or x.is_neg():
                return None
            last_shape, size, code = self._last
            if full_shape != last_shape:
                size, code = x.numel(), _observe_at_code()
                if size > SMALL or full_shape[len(full_shape) - len(shape) :] != shape:
                    return None
                self._last = full_shape, size, code
            out = _empty_like(x)
            self.skipped = code(
                x_at, out.data_ptr(), size, learn, state.features, state.inner,
                mean_at, var_at, count_at, skipped_at, settings_at, paused_at,
            )  # fmt: skip
        elif type(x) is _ndarray:
            dtype, full_shape = x.dtype, x.shape
            if (
                (dtype is not _FLOAT32 and dtype is not _FLOAT64)
                or full_shape[len(full_shape) - len(shape) :] != shape
                or x.size > SMALL
            ):
                return None
            out = _empty(full_shape, _FLOAT32)
            self.skipped = _observe_code(dtype is _FLOAT64)(
                x.ravel(), out.ravel(), _NO_MASK, learn, state.features, state.inner,
                mean_at, var_at, count_at, skipped_at, settings_at, paused_at,
            )  # fmt: skip
        else:
            return None
        if learn:
            bump_versions(self._written)
        return out

    def reward_step(
        self, buffers: Any, returns: Any, reward: Any, terminated: Any, truncated: Any, mask: Any,
        rule: int, wide: bool,
    ) -> Any:  # fmt: skip
        state = self._state
        mean, var, count, skipped, settings, paused, peak = state.tensors
        mean_at, var_at, count_at, skipped_at, settings_at, paused_at, peak_at = state.addresses
        if (
            buffers["running_mean"] is not mean
            or buffers["running_var"] is not var
            or buffers["running_count"] is not count
            or buffers["skipped_count"] is not skipped
            or buffers["settings"] is not settings
            or buffers["pause_depth"] is not paused
            or buffers["running_peak"] is not peak
            or _dispatch_modes()
            or _jit_trace()
            or mean.data_ptr() != mean_at
            or var.data_ptr() != var_at
            or count.data_ptr() != count_at
            or skipped.data_ptr() != skipped_at
            or settings.data_ptr() != settings_at
            or paused.data_ptr() != paused_at
            or peak.data_ptr() != peak_at
            or type(reward) is not _ndarray
        ):
            return None
        if type(returns) is not _ndarray:  # an array is a wrapper's own, and known to fit
            if returns is not self._returns or returns.data_ptr() != self._returns_at:
                return self._remember(returns)
            returns = self._returns_array
        dtype, shape = reward.dtype, returns.shape
        if (dtype is not _FLOAT64 and dtype is not _FLOAT32) or reward.shape != shape:
            return None
        if (
            type(terminated) is not _ndarray
            or terminated.dtype is not _BOOL
            or terminated.shape != shape
        ):
            return None
        terminated = terminated.ravel()
        if truncated is None:
            truncated = terminated
        elif type(truncated) is _ndarray and truncated.dtype is _BOOL and truncated.shape == shape:
            truncated = truncated.ravel()
        else:
            return None
        if mask is None:
            mask = _NO_MASK
        elif type(mask) is _ndarray and mask.dtype is _BOOL and mask.shape == shape:
            mask = mask.ravel()
        else:
            return None
        out = _empty(shape, _FLOAT64 if wide else _FLOAT32)
        self.skipped = _reward_code(dtype is _FLOAT64, wide)(
            reward.ravel(), out, returns, terminated, truncated, mask, rule,
            mean_at, var_at, count_at, skipped_at, settings_at, paused_at, peak_at,
        )  # fmt: skip
        bump_versions(self._written)
        return out

    def _remember(self, returns: Tensor) -> None:
        """Keep a view of these returns for the next step, if the kernel can use them."""
        fits = returns.is_cpu and returns.dtype == torch.float64 and returns.stride() == (1,)
        if type(returns) is Tensor and fits and returns.numel():
            self._returns, self._returns_at = returns, returns.data_ptr()
            self._returns_array = returns.numpy()
            self._written = (*self._written[:5], returns)
