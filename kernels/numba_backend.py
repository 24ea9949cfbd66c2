"""The CPU back end: one launcher for the numba kernels, whatever the verb and the input."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import numba_kernels as kernels
from .interface import (
    EMIT,
    KEEP_ARRAYS,
    LEARN,
    CannotCompile,
    ObservePlan,
    RewardPlan,
    State,
    Task,
    Values,
)
from .numba_arguments import Job, machine_code, pack
from .torch_backend import work_dtype
from .torch_internals import bump_versions, cpu_allocator

TAKES_ARRAYS = True
ELEMENTS_PER_THREAD = 1 << 19  # with fewer, waking a thread costs more than it saves
LARGE_BYTES = 1 << 21

_CACHE_LINE = 64
_FLAGS = "uint8"  # how the kernels read booleans
_ELEMENTS: dict[Any, str] = {
    key: name
    for name in ("float32", "float64", "uint8")
    for key in (np.dtype(name), getattr(torch, name))
}


def adopt(x: Values) -> Values:
    if isinstance(x, np.ndarray):
        if x.dtype not in _ELEMENTS:
            return x.astype(np.float64 if x.dtype.itemsize >= 4 else np.float32, order="C")
        return x if x.flags.c_contiguous or _row_stride(x) else x.copy()
    if x.dtype not in _ELEMENTS:
        x = x.to(work_dtype(x))
    x = x.resolve_neg()
    return x if x.is_contiguous() or _row_stride(x) else x.contiguous()


def _row_stride(x: Values) -> int:
    """For some columns of a wider matrix, which the kernels gather themselves. Otherwise 0."""
    if x.ndim != 2 or _is_for_threads(x):
        return 0
    strides: Any = x.stride() if isinstance(x, Tensor) else [s / x.itemsize for s in x.strides]
    between, within = strides
    return int(between) if within == 1 and between > x.shape[1] and between % 1 == 0 else 0


def _is_for_threads(x: Values) -> bool:
    return math.prod(x.shape) >= 2 * ELEMENTS_PER_THREAD


def plan_observe(state: State, task: Task, x: Values, mask: Values | None) -> ObservePlan:
    job, allocate = _job(state, task, x), _allocator(task, x)
    packed = pack(job)
    element, result = _ELEMENTS[x.dtype], _ELEMENTS[task.out_dtype]
    kernel = machine_code(kernels.observe, Job, element, _FLAGS, result, result)
    if _is_for_threads(x):
        kernel = functools.partial(_observe_in_threads, kernel, job, element, result)
    learns, learned, buffers = task.work & LEARN, state.picker(), state.buffers
    mask_span = 1 if mask is None else task.mask_span

    def observe(x: Values, mask: Values | None, out: Any, slopes: Tensor | None = None) -> Any:
        if out is None:
            out = allocate()
        else:
            bump_versions((out,))
        if mask_span > 1:
            mask = np.asarray(mask).repeat(mask_span)
        trouble = kernel(packed, x, mask, out, slopes)
        if learns:
            bump_versions(learned(buffers))
        if trouble:
            _report(state, trouble)
        return out

    return observe


def plan_reward_step(state: State, task: Task, reward: Values) -> RewardPlan:
    packed, allocate = pack(_job(state, task, reward)), _allocator(task, reward)
    element, result = _ELEMENTS[reward.dtype], _ELEMENTS[task.out_dtype]
    kernel = machine_code(
        kernels.reward_step, Job, "float64", element, _FLAGS, _FLAGS, _FLAGS, result
    )
    learned, buffers = state.picker(), state.buffers

    def step(
        returns: Any,
        reward: Values,
        terminated: Values,
        truncated: Values | None,
        mask: Values | None,
    ) -> Any:
        out = allocate()
        trouble = kernel(packed, returns, reward, terminated, truncated, mask, out)
        written = learned(buffers)
        bump_versions(written if type(returns) is np.ndarray else (*written, returns))
        if trouble:
            _report(state, trouble)
        return out

    return step


def _job(state: State, task: Task, x: Values) -> Job:
    row_stride = _row_stride(x)
    return Job(
        work=task.work,
        outer=math.prod(x.shape) // (state.features * state.inner),
        features=state.features,
        inner=state.inner,
        row_length=x.shape[-1] if row_stride else 0,
        row_stride=row_stride,
        mean_at=state.mean.data_ptr(),
        var_at=state.var.data_ptr(),
        count_at=state.count.data_ptr(),
        skipped_at=state.skipped.data_ptr(),
        settings_at=state.settings.data_ptr(),
        paused_at=state.paused.data_ptr(),
        peak_at=0 if state.peak is None else state.peak.data_ptr(),
    )


def _allocator(task: Task, x: Values) -> Callable[[], Values | None]:
    if not task.work & EMIT:
        return lambda: None
    shape, dtype = tuple(x.shape), np.dtype(_ELEMENTS[task.out_dtype])
    if task.work & KEEP_ARRAYS and isinstance(x, np.ndarray):
        return functools.partial(np.empty, shape, dtype)
    if math.prod(shape) * dtype.itemsize >= LARGE_BYTES:
        return functools.partial(_new_large_tensor, shape, dtype)
    return cpu_allocator(shape, task.out_dtype)


def _new_large_tensor(shape: tuple[int, ...], dtype: np.dtype) -> Tensor:
    """NumPy asks for huge pages, which fault far less than torch's, but aligns to no cache line."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size].view(dtype).reshape(shape))


def _report(state: State, trouble: int) -> None:
    if trouble & kernels.IMPOSSIBLE:
        state.watcher.warn_about_impossible_state()
    if trouble & kernels.SKIPPED:
        state.watcher.warn_about_skips(state.skipped)


@functools.cache
def _workers(pid: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child inherits the parent's pool without its threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="torchnorm")


def share_out(work: Callable[[int, int], Any], items: int, threads: int) -> None:
    """Calls `work(first, last)` for ranges of the items, side by side."""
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
    alone: Callable[..., int], job: Job, element: str, result: str,
    packed: np.ndarray, x: Values, mask: Values | None, out: Values | None, slopes: Tensor | None,
) -> int:  # fmt: skip
    threads = min(torch.get_num_threads(), math.prod(x.shape) // ELEMENTS_PER_THREAD)
    try:
        steps = _steps_for_threads(element, result) if threads > 1 else None
    except CannotCompile:
        steps = None
    if steps is None:
        return alone(packed, x, mask, out, slopes)
    count, measure, absorb, normalize = steps
    blocks = count(packed, x)
    table = np.empty(4 * job.features * blocks)
    if blocks:
        share_out(functools.partial(measure, packed, x, mask, table), blocks, threads)
    trouble: int = absorb(packed, table, blocks)
    if out is not None:
        share_out(functools.partial(normalize, packed, x, out, slopes), job.outer, threads)
    return trouble


def _steps_for_threads(element: str, result: str) -> list[Callable[..., Any]]:
    return [
        machine_code(kernels.count_blocks, Job, element),
        machine_code(kernels.measure_blocks, Job, element, _FLAGS, "float64", int, int),
        machine_code(kernels.absorb_blocks, Job, "float64", int),
        machine_code(kernels.normalize, Job, element, result, result, int, int),
    ]
