"""The CUDA back end: plans the Triton kernels' launches. Nothing here reads a value on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import triton_kernels as kernels
from . import triton_tiling
from .interface import EMIT, KEEP_ARRAYS, LEARN, WIDE, ObservePlan, RewardPlan, State, Task, Values
from .torch_internals import bump_versions
from .triton_launch import Launch
from .triton_tiling import Tiling

TAKES_ARRAYS = False
REWARD_ROWS = 512  # more spill registers
ONE_PROGRAM_ENVS = 2048  # past this, a consumer card takes longer for float64 than for a launch

Launches = Callable[..., None]


def adopt(x: Tensor) -> Tensor:
    x = x.resolve_neg().contiguous()
    return x.view(torch.uint8) if x.dtype == torch.bool else x


def plan_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> ObservePlan:
    samples, dtype, emits = x.numel() // state.features, task.out_dtype, task.work & EMIT
    learned, buffers = state.picker(), state.buffers
    learn = normalize = None
    if samples and task.work & LEARN:
        learn = _learning(state, samples, None if mask is None else task.mask_span, bool(emits))
    elif samples:
        normalize = _normalizing(state, samples)

    def observe(
        x: Tensor, mask: Values | None, out: Tensor | None, slopes: Tensor | None = None
    ) -> Any:
        if out is not None:
            bump_versions((out,))
        elif emits:
            out = torch.empty_like(x, dtype=dtype)
        if learn:
            learn(x, mask, out)
            bump_versions(learned(buffers))
        elif normalize:
            normalize(x, out, slopes)
        return out

    return observe


def _normalizing(state: State, samples: int) -> Launch:
    """`launch(x, out, slopes)`."""
    tiling = triton_tiling.in_parts(samples, state.features, state.inner, None)
    return Launch(
        kernels.normalize, tiling.grid, state.device,
        state.mean, state.var, state.settings, state.peak, tiling.samples, tiling.tiles,
        state.features, tiling.fold, state.inner, tiling.rows, tiling.cols,
    )  # fmt: skip


def _learning(state: State, samples: int, mask_span: int | None, emits: bool) -> Launches:
    """`launches(x, mask, out)`: one for a small batch, two for a middling one, else three."""
    samples_per_flag = (mask_span or 1) * state.inner
    if tiling := triton_tiling.in_one_program(samples, state.features):
        return Launch(
            kernels.observe_short, tiling.grid, state.device, *_pointers(state), samples,
            state.features, state.inner, samples_per_flag, tiling.rows, tiling.cols,
        )  # fmt: skip
    tiling = triton_tiling.in_parts(samples, state.features, state.inner, mask_span)
    measure = Launch(
        kernels.measure_parts, tiling.grid, state.device,
        *_pointers(state), tiling.samples, tiling.tiles, state.features, tiling.fold,
        state.inner, max(samples_per_flag // tiling.fold, 1), tiling.rows, tiling.cols,
    )  # fmt: skip
    new_scratch, finish = _finishing(state, samples, tiling, emits)

    def launches(x: Tensor, mask: Tensor | None, out: Tensor | None) -> None:
        scratch = new_scratch()
        measure(x, mask, scratch)
        finish(x, out, scratch)

    return launches


def _finishing(
    state: State, samples: int, tiling: Tiling, emits: bool
) -> tuple[Callable[[], Tensor], Launches]:
    """Scratch for the parts' moments, and `launches(x, out, scratch)`, which merge and emit."""
    # A folded program's columns mix the features, so each block is a part of its own.
    parts = tiling.parts * (tiling.blocks if tiling.fold > 1 else 1)
    size = kernels.SCRATCH_HEADER.value + (1 + parts) * kernels.SCRATCH_ROWS.value * state.features
    settings = state.settings

    def finish(grid: tuple[int, int], rows: int, cols: int) -> Launch:
        return Launch(
            kernels.finish_parts, grid, state.device,
            state.mean, state.var, state.count, state.skipped, settings, state.peak,
            samples, tiling.tiles, parts, state.features, state.inner, rows, cols,
        )  # fmt: skip

    def new_scratch() -> Tensor:
        return settings.new_empty(size)

    if emits and triton_tiling.may_repeat_merge(tiling, state.features):
        return new_scratch, finish(tiling.grid, tiling.rows, tiling.cols)
    # Narrow programs take many parts at once.
    cols = 32 if parts <= 16 else 4 if state.features >= 16 else 1
    merge = finish((-(-state.features // cols), 1), triton_tiling.TILE_ELEMENTS // cols, cols)
    normalize = _normalizing(state, samples)

    def launches(x: Tensor, out: Tensor | None, scratch: Tensor) -> None:
        merge(None, None, scratch)
        if out is not None:
            normalize(x, out, None)

    return new_scratch, launches


def plan_reward_step(state: State, task: Task, reward: Tensor) -> RewardPlan:
    envs, dtype, emits = reward.numel(), task.out_dtype, task.work & EMIT
    learned, buffers = state.picker(), state.buffers
    launches = _stepping(state, envs, task.work & ~(EMIT | KEEP_ARRAYS | WIDE), bool(emits))

    def step(
        returns: Tensor,
        reward: Tensor,
        terminated: object,
        truncated: Values | None,
        mask: Values | None,
    ) -> Any:
        out = torch.empty_like(reward, dtype=dtype) if emits else None
        launches(returns, reward, terminated, truncated, mask, out)
        bump_versions((*learned(buffers), returns))
        return out

    return step


def _stepping(state: State, envs: int, rule: int, emits: bool) -> Launches:
    """`launches(returns, reward, terminated, truncated, mask, out)`."""
    pointers = *_pointers(state), state.peak
    if envs <= ONE_PROGRAM_ENVS:
        return Launch(kernels.reward_step, (1, 1), state.device, *pointers, envs, rule, REWARD_ROWS)
    tiling = triton_tiling.split(envs, 1, REWARD_ROWS, 1, 1)
    advance = Launch(
        kernels.advance_parts, tiling.grid, state.device,
        *pointers, envs, tiling.tiles, rule, REWARD_ROWS,
    )  # fmt: skip
    new_scratch, finish = _finishing(state, envs, tiling, emits)

    def launches(
        returns: Tensor,
        reward: Tensor,
        terminated: Tensor,
        truncated: Any,
        mask: Any,
        out: Tensor | None,
    ) -> None:
        scratch = new_scratch()
        advance(returns, reward, terminated, truncated, mask, scratch)
        finish(reward, out, scratch)

    return launches


def _pointers(state: State) -> tuple[Tensor, ...]:
    return state.mean, state.var, state.count, state.skipped, state.settings, state.paused
