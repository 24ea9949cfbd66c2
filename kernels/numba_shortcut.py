"""The commonest CPU calls with the fewest Python steps, since overhead rules small batches.

Each function returns None for anything unusual, valid or not; the general path then decides.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import from_dtype, types
from torch import Tensor

from . import numba_kernels as kernels
from .interface import State
from .versions import bump_versions

SMALL = 1 << 19  # elements; larger batches may be worth threads

_FLOAT32, _FLOAT64, _BOOL = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.bool_)
_NO_MASK = np.empty(0, _BOOL)
_FLAGS = types.boolean[::1]


@functools.cache
def _observe_for(dtype: np.dtype) -> Any:
    """The machine code itself, which skips numba's inspection of every argument's type."""
    arrays = from_dtype(dtype)[::1], types.float32[::1], _FLAGS
    return kernels.observe.compile((*arrays, types.boolean, *[types.intp] * 8))


@functools.cache
def _reward_step_for(dtype: np.dtype, wide: bool) -> Any:
    out = types.float64 if wide else types.float32
    arrays = from_dtype(dtype)[::1], out[::1], types.float64[::1], _FLAGS, _FLAGS, _FLAGS
    return kernels.reward_step.compile((*arrays, *[types.intp] * 8))


def observe(state: State, x: Any, shape: tuple[int, ...], learn: bool) -> np.ndarray | None:
    if type(x) is Tensor:
        if x.dtype is not torch.float32 or x.requires_grad:
            return None
        try:
            x = x.numpy()
        except (TypeError, RuntimeError):  # another device or layout
            return None
    elif type(x) is not np.ndarray:
        return None
    dtype, full_shape = x.dtype, x.shape
    if (
        (dtype is not _FLOAT32 and dtype is not _FLOAT64)
        or full_shape[len(full_shape) - len(shape) :] != shape
        or x.size > SMALL
    ):
        return None
    out = np.empty(full_shape, _FLOAT32)
    state.maybe_skipped = _observe_for(dtype)(
        x.ravel(), out.ravel(), _NO_MASK, learn, state.features, state.inner, *state.addresses
    )
    if learn:
        bump_versions(state.tensors[:4])
    return out


def reward_step(
    state: State,
    returns: Any,
    reward: Any,
    terminated: Any,
    truncated: Any,
    mask: Any,
    rule: int,
    wide: bool,
) -> np.ndarray | None:
    if truncated is None:
        truncated = terminated
    rows = terminated if mask is None else mask
    if not (type(reward) is type(terminated) is type(truncated) is type(rows) is np.ndarray):
        return None
    written = state.tensors[:4] + state.tensors[6:]
    if type(returns) is Tensor:
        written += (returns,)
        returns = returns.numpy()
    dtype, shape = reward.dtype, reward.shape
    if not (
        (dtype is _FLOAT64 or dtype is _FLOAT32)
        and terminated.dtype is truncated.dtype is rows.dtype is _BOOL
        and returns.dtype is _FLOAT64
        and shape == returns.shape == terminated.shape == truncated.shape == rows.shape
        and returns.strides == (8,)
        and reward.size
    ):
        return None
    out = np.empty(shape, _FLOAT64 if wide else _FLOAT32)
    state.maybe_skipped = _reward_step_for(dtype, wide)(
        reward.ravel(),
        out,
        returns,
        terminated.ravel(),
        truncated.ravel(),
        _NO_MASK if mask is None else mask.ravel(),
        rule,
        *state.addresses,
    )
    bump_versions(written)
    return out
