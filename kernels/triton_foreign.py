"""The drop-ins' two GPU kernels, which work on another library's buffers as they are."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from .foreign import BatchMoments, Foreign, MergeRule
from .triton_blocks import Block, pool
from .triton_launch import Launch

FEATURES_AT_ONCE = tl.constexpr(256)
ELEMENTS_PER_PROGRAM = tl.constexpr(1024)
_NEVER = 2**62


@triton.jit(do_not_specialize=["rows", "until"])
def merge_foreign(
    n_ptr: Block, batch_mean_ptr: Block, batch_var_ptr: Block,
    count_ptr: Block, mean_ptr: Block, var_ptr: Block,
    new_count_ptr: Block, new_mean_ptr: Block, new_var_ptr: Block, new_std_ptr: Block,
    rows: Block, until: Block, FEATURES: tl.constexpr, UNBIASED: tl.constexpr,
) -> None:  # fmt: skip
    """As `foreign.merge`. One program does it all, since every feature needs the old count."""
    count = tl.load(count_ptr).to(tl.float64)
    taken = tl.where(count < until.to(tl.float64), 1.0, 0.0)
    size = rows.to(tl.float64)
    first = tl.zeros((), tl.int32)
    while first < FEATURES:
        at = first + tl.arange(0, FEATURES_AT_ONCE)
        inside = at < FEATURES
        batch_var = tl.load(batch_var_ptr + at, inside, 0.0)
        if UNBIASED:
            batch_var *= size / tl.maximum(size - 1.0, 1.0)
        _, mean, var = pool(
            count,
            tl.load(mean_ptr + at, inside, 0.0).to(tl.float64),
            tl.load(var_ptr + at, inside, 0.0).to(tl.float64),
            tl.load(n_ptr + at, inside, 0.0) * taken,
            tl.load(batch_mean_ptr + at, inside, 0.0),
            batch_var,
        )
        # Every warp loads the old count; without this a slow one would load the new one.
        tl.debug_barrier()
        tl.store(new_mean_ptr + at, mean, inside)
        tl.store(new_var_ptr + at, var, inside)
        if new_std_ptr is not None:
            tl.store(new_std_ptr + at, tl.sqrt(var), inside)
        tl.store(n_ptr + at, 0.0, inside)
        tl.store(batch_mean_ptr + at, 0.0, inside)
        tl.store(batch_var_ptr + at, 1.0, inside)
        first += FEATURES_AT_ONCE
    tl.store(new_count_ptr, count + size * taken)


@triton.jit(do_not_specialize=["rows"])
def normalize_foreign(
    x_ptr: Block, out_ptr: Block, mean_ptr: Block, spread_ptr: Block,
    rows: Block, eps: Block, clip: Block, FEATURES: tl.constexpr, IS_VARIANCE: tl.constexpr,
) -> None:  # fmt: skip
    """`(x - mean) / (std + eps)`, clipped, in float32 as the libraries compute it."""
    start = tl.program_id(0).to(tl.int64) * ELEMENTS_PER_PROGRAM
    lanes = tl.arange(0, ELEMENTS_PER_PROGRAM)
    inside = start + lanes < rows.to(tl.int64) * FEATURES
    features = ((start % FEATURES).to(tl.int32) + lanes) % FEATURES
    std = tl.load(spread_ptr + features).to(tl.float32)
    if IS_VARIANCE:
        std = tl.sqrt_rn(std)
    mean = tl.load(mean_ptr + features).to(tl.float32)
    y = tl.div_rn(tl.load(x_ptr + start + lanes, inside, 0.0) - mean, std + eps)
    y = tl.where(y > clip, clip, tl.where(y < -clip, -clip, y))
    tl.store(out_ptr + start + lanes, y, inside)


def plan_merge(
    rows: int, example: Foreign, rule: MergeRule
) -> Callable[[BatchMoments, Foreign, Foreign], None]:
    """`plan(batch, old, new)`, for contiguous buffers like `example`."""
    until = _NEVER if rule.until is None else math.ceil(min(rule.until, _NEVER))
    features, device = example.mean.numel(), example.mean.device
    launch = Launch(merge_foreign, (1, 1), device, rows, until, features, rule.is_unbiased)
    return lambda batch, old, new: launch(*batch, old.count, old.mean, old.var, *new)


def plan_normalize(
    x: Tensor, features: int, is_variance: bool, eps: float, clip: float | None
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`plan(x, mean, spread)`, for contiguous buffers, and float32 input of this size."""
    grid = -(-x.numel() // ELEMENTS_PER_PROGRAM.value), 1
    limit = math.inf if clip is None else float(clip)
    launch = Launch(
        normalize_foreign, grid, x.device,
        x.numel() // features, float(eps), limit, features, is_variance,
    )  # fmt: skip

    def normalize(x: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
        x = x.resolve_neg().contiguous()
        out = torch.empty_like(x)
        launch(x, out, mean, spread)
        return out

    return normalize
