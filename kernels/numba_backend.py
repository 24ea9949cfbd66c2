"""The CPU back end: hands flat arrays and addresses to the numba kernels."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch

from . import numba_kernels as kernels
from . import numba_shortcut
from .interface import State, Values
from .torch_backend import work_dtype
from .versions import bump_versions

TAKES_ARRAYS = True
Shortcut = numba_shortcut.Shortcut
ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread costs more than it saves

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_KERNEL_DTYPES = {_FLOAT32, _FLOAT64, np.dtype(np.uint8)}
_KERNEL_TORCH_DTYPES = {torch.float32, torch.float64, torch.uint8}
_NO_MASK = np.empty(0, np.bool_)
_NO_OUT = np.empty(0, np.float32)


def _as_array(x: Values) -> np.ndarray:
    if isinstance(x, np.ndarray):
        if x.dtype in _KERNEL_DTYPES:
            return x
        return x.astype(_FLOAT64 if x.dtype.itemsize >= 4 else _FLOAT32)
    if x.dtype not in _KERNEL_TORCH_DTYPES:
        x = x.to(work_dtype(x))
    return x.numpy(force=True) if x.requires_grad or x.is_neg() else x.numpy()


def _flags(flags: Values | None) -> np.ndarray:
    if flags is None:
        return _NO_MASK
    return (flags if isinstance(flags, np.ndarray) else flags.numpy()).ravel()


def _allocate(x: np.ndarray, out_dtype: torch.dtype | None) -> np.ndarray:
    if out_dtype is None:
        return _NO_OUT
    return np.empty(x.shape, _FLOAT64 if out_dtype is torch.float64 else _FLOAT32)


def _like_input(out: np.ndarray, x: Values, out_dtype: torch.dtype | None) -> Values | None:
    if out_dtype is None:
        return None
    if isinstance(x, np.ndarray):
        return out
    result = torch.from_numpy(out)
    return result if out_dtype is torch.float32 else result.to(out_dtype)


def observe(
    state: State, x: Values, mask: Values | None, learn: bool, out_dtype: torch.dtype | None
) -> Values | None:
    array = _as_array(x)
    out = _allocate(array, out_dtype)
    run = _observe_in_threads if array.size >= 2 * ELEMENTS_PER_THREAD else kernels.observe
    state.maybe_skipped = run(
        array.ravel(),
        out.ravel(),
        _flags(mask),
        learn,
        state.features,
        state.inner,
        *state.addresses,
    )
    if learn:
        bump_versions(state.tensors[:4])
    return _like_input(out, x, out_dtype)


def scale_rewards(state: State, reward: Values, out_dtype: torch.dtype) -> Values | None:
    array = _as_array(reward)
    out = _allocate(array, out_dtype)
    _, var_at, _, _, settings_at, _, peak_at = state.addresses
    kernels.scale_rewards(array.ravel(), out.ravel(), var_at, settings_at, peak_at)
    return _like_input(out, reward, out_dtype)


def reward_step(
    state: State,
    returns: Values,
    reward: Values,
    terminated: Values,
    truncated: Values | None,
    mask: Values | None,
    rule: int,
    out_dtype: torch.dtype | None,
) -> Values | None:
    array = _as_array(reward)
    out = _allocate(array, out_dtype)
    written = state.tensors[:4] + state.tensors[6:]
    if not isinstance(returns, np.ndarray):
        written += (returns,)
        returns = returns.numpy()
    ended = _flags(terminated)
    state.maybe_skipped = kernels.reward_step(
        array.ravel(),
        out.ravel(),
        returns,
        ended,
        ended if truncated is None else _flags(truncated),
        _flags(mask),
        rule,
        *state.addresses,
    )
    bump_versions(written)
    return _like_input(out, reward, out_dtype)


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits the parent's pool without its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchnorm")


def _share_out(work: Callable[[int, int], Any], items: int, threads: int) -> None:
    threads = min(threads, items)
    edges = [items * i // threads for i in range(threads + 1)]
    pool = _workers(os.getpid())
    others = [pool.submit(work, edges[i], edges[i + 1]) for i in range(1, threads)]
    try:
        work(edges[0], edges[1])
    finally:
        wait(others)
    for other in others:
        other.result()


def _observe_in_threads(
    x: np.ndarray,
    out: np.ndarray,
    mask: np.ndarray,
    learn: bool,
    features: int,
    inner: int,
    *addresses: int,
) -> bool:
    threads = min(torch.get_num_threads(), x.size // ELEMENTS_PER_THREAD)
    if threads == 1:
        return bool(kernels.observe(x, out, mask, learn, features, inner, *addresses))
    mean_at, var_at, _, _, settings_at, _ = addresses
    row = features * inner
    outer = x.size // row

    def measure(first: int, last: int) -> None:
        kernels.measure_blocks(x, mask, table, first, last, features, inner, settings_at)

    def normalize(first: int, last: int) -> None:
        part = slice(first * row, last * row)
        kernels.normalize(x[part], out[part], features, inner, mean_at, var_at, settings_at)

    spoiled = False
    if learn:
        blocks = -(-outer // kernels.block_rows(outer, features, inner))
        table = np.empty(4 * features * blocks)
        _share_out(measure, blocks, threads)
        spoiled = kernels.absorb_blocks(table, features, *addresses)
    if out.size:
        _share_out(normalize, outer, threads)
    return spoiled
