"""The CUDA back end: launches the Triton kernels. Nothing here reads a value on the host.

Tiles are fixed, not autotuned: autotuning reruns a kernel, which would count a batch twice.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from . import triton_kernels as kernels
from .interface import State
from .versions import bump_versions

TAKES_ARRAYS = False
Shortcut = None
TILE_ELEMENTS = 1024  # larger tiles spill registers
MAX_COLS = 32
ONE_LAUNCH_TILES = 16  # past this, too few programs would share the work
MAX_PARTS = 128  # every program of the second launch merges all parts
PROGRAMS = 1024  # enough to fill a large GPU


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any) -> None:
    """Run on `device` and its current stream."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*args)
    else:
        kernel[grid](*args)


@functools.cache
def _tiling(features: int, inner: int) -> tuple[int, tuple[int, int, int, int]]:
    """The number of column blocks, and the kernels' constants."""
    # With an inner dimension, neighbours in memory belong to one feature.
    cols = 1 if inner >= MAX_COLS else min(MAX_COLS, 1 << (features - 1).bit_length())
    return -(-features // cols), (features, inner, TILE_ELEMENTS // cols, cols)


def _split(samples: int, rows: int, most_parts: int) -> tuple[int, int]:
    """(parts, tiles per part) that cover the samples."""
    all_tiles = -(-samples // rows)
    tiles = -(-all_tiles // max(most_parts, 1))
    return -(-all_tiles // tiles), tiles


def _dense(x: Tensor) -> Tensor:
    x = x.resolve_neg().contiguous()
    return x.view(torch.uint8) if x.dtype == torch.bool else x


def _flags(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else _dense(flags)


def _allocate(x: Tensor, out_dtype: torch.dtype | None) -> Tensor | None:
    return None if out_dtype is None else torch.empty(x.shape, dtype=out_dtype, device=x.device)


def _normalize(state: State, x: Tensor, out: Tensor | None, peak: Tensor | None) -> None:
    mean, var, _, _, settings = state.tensors[:5]
    blocks, constants = _tiling(state.features, state.inner)
    samples = x.numel() // state.features
    parts, tiles = _split(samples, constants[2], 4 * PROGRAMS // blocks)
    arguments = (x, out, mean, var, settings, peak, samples, tiles)
    launch(kernels.normalize, (blocks, parts), x.device, *arguments, *constants)


def observe(
    state: State, x: Tensor, mask: Tensor | None, learn: bool, out_dtype: torch.dtype | None
) -> Tensor | None:
    x, mask = _dense(x), _flags(mask)
    out = _allocate(x, out_dtype)
    samples = x.numel() // state.features
    if samples == 0:
        return out
    if not learn:
        _normalize(state, x, out, None)
        return out

    tensors, device = state.tensors, x.device
    blocks, constants = _tiling(state.features, state.inner)
    rows = constants[2]
    if samples <= ONE_LAUNCH_TILES * rows:
        arguments = (x, out, mask, *tensors, samples)
        launch(kernels.observe_short, (blocks,), device, *arguments, *constants)
    else:
        # Four tiles a part or more keep the scratch small beside the batch.
        most_parts = min(MAX_PARTS, PROGRAMS // blocks, samples // (4 * rows))
        parts, tiles = _split(samples, rows, most_parts)
        scratch = torch.empty((1 + parts) * 4 * state.features, dtype=torch.float64, device=device)
        arguments = (x, mask, scratch, *tensors[:5], samples, tiles)
        launch(kernels.measure_parts, (blocks, parts), device, *arguments, *constants)
        grid = (blocks, 1 if out is None else parts)
        arguments = (x, out, scratch, *tensors, samples, tiles, parts)
        launch(kernels.finish_parts, grid, device, *arguments, *constants)
    bump_versions(tensors[:4])
    return out


def scale_rewards(state: State, reward: Tensor, out_dtype: torch.dtype) -> Tensor | None:
    out = _allocate(reward, out_dtype)
    if reward.numel():
        _normalize(state, _dense(reward), out, state.tensors[6])
    return out


def reward_step(
    state: State,
    returns: Tensor,
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor | None,
    mask: Tensor | None,
    rule: int,
    out_dtype: torch.dtype | None,
) -> Tensor | None:
    out = _allocate(reward, out_dtype)
    flags = _dense(terminated), _flags(truncated), _flags(mask)
    arguments = (_dense(reward), out, returns, *flags, *state.tensors, reward.numel())
    launch(kernels.reward_step, (1,), reward.device, *arguments, rule, TILE_ELEMENTS)
    bump_versions((*state.tensors[:4], state.tensors[6], returns))
    return out
