"""What the GPU kernels are made of: moments, their merges, and the output.

Input is (outer, WIDTH, INNER); a *sample* is one (outer, inner) position. A program owns COLS
columns and walks over samples ROWS at a time. Loops are `while`, because Triton 3.6's interpreter
cannot run `range` under NumPy 2.4. Settings come from a float64 tensor, because float arguments
would arrive as float32. No scalar condition is broadcast over a tile, because the interpreter
gives it the wrong type. Pointers that are None switch their work off at compile time.

Consumer GPUs do float64 at 1/64 of float32's rate, so it is kept to the sums and the state.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from . import slots

EPS = tl.constexpr(slots.EPS)
STD_OFFSET = tl.constexpr(slots.STD_OFFSET)
STD_FLOOR = tl.constexpr(slots.STD_FLOOR)
CLIP_ON = tl.constexpr(slots.CLIP_ON)
CLIP = tl.constexpr(slots.CLIP)
ZERO_NAN = tl.constexpr(slots.ZERO_NAN)
MAX_ABS = tl.constexpr(slots.MAX_ABS)
FROZEN = tl.constexpr(slots.FROZEN)
UNTIL = tl.constexpr(slots.UNTIL)
MOMENTUM = tl.constexpr(slots.MOMENTUM)
PER_BATCH = tl.constexpr(slots.PER_BATCH)
RETURN_BOUND = tl.constexpr(slots.RETURN_BOUND)
SMALLEST_DIVISOR = tl.constexpr(slots.SMALLEST_DIVISOR)

Block: TypeAlias = tl.tensor  # a pointer, a scalar or a tile


@triton.jit
def widen(x: Block) -> Block:
    """float64 where float32 would lose digits before the mean is subtracted, else float32."""
    # Named, because Triton 3.0 compares only constexprs. int32 counts as 33 bits.
    BITS: tl.constexpr = x.dtype.primitive_bitwidth + x.dtype.is_int()
    return x.to(tl.float64 if BITS > 32 else tl.float32)


@triton.jit
def _offsets(samples: Block, cols: Block, WIDTH: tl.constexpr, INNER: tl.constexpr) -> Block:
    """`samples` is int64: int32 offsets would wrap silently."""
    starts = (samples // INNER) * (WIDTH * INNER) + samples % INNER
    return starts[:, None] + cols.to(tl.int64)[None, :] * INNER


@triton.jit
def _round_down(value: Block, dtype: tl.constexpr) -> Block:
    """A positive float64 as `dtype`, so that `x <= result` says the same as `x <= value`."""
    if dtype == tl.float32:
        near = value.to(tl.float32)
        below = (near.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
        result = tl.where(near.to(tl.float64) > value, below, near)
    else:
        result = value
    return result


@triton.jit
def moments(
    x_ptr: Block, mask_ptr: Block, settings_ptr: Block, start: Block, stop: Block, cols: Block,
    WIDTH: tl.constexpr, INNER: tl.constexpr, SAMPLES_PER_FLAG: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Per column: count, mean, variance and skipped values of samples `start` to `stop`."""
    work = widen(tl.zeros((1,), x_ptr.dtype.element_ty)).dtype
    max_abs = _round_down(tl.load(settings_ptr + MAX_ABS), work)
    # Each lane shifts by its own first good value, so no pattern of masks or NaN costs precision.
    shift = tl.zeros((ROWS, COLS), tl.float64)
    total = tl.zeros((ROWS, COLS), tl.float64)
    squares = tl.zeros((ROWS, COLS), tl.float64)
    n = tl.zeros((ROWS, COLS), tl.int32)
    offered = tl.zeros((ROWS,), tl.int32)
    while start < stop:
        samples = start + tl.arange(0, ROWS)
        active = samples < stop
        inside = active[:, None] & (cols < WIDTH)[None, :]
        x = widen(tl.load(x_ptr + _offsets(samples, cols, WIDTH, INNER), inside, 0))
        if mask_ptr is not None:
            active = active & (tl.load(mask_ptr + samples // SAMPLES_PER_FLAG, active, 0) != 0)
        good = active[:, None] & (tl.abs(x) <= max_abs)
        shift = tl.where(good & (n == 0), x.to(tl.float64), shift)
        distance = tl.where(good, x.to(tl.float64) - shift, 0.0)
        total += distance
        squares += distance * distance
        n += good.to(tl.int32)
        offered += active.to(tl.int32)
        start += ROWS

    count = tl.sum(n, 0).to(tl.float64)
    common = tl.max(tl.where(n > 0, shift.to(work), float("-inf")), 0)
    common = tl.where(count > 0, common, 0.0).to(tl.float64)
    gap = tl.where(n > 0, shift - common[None, :], 0.0)
    moved = total + n.to(tl.float64) * gap
    offset = tl.sum(moved, 0) / tl.maximum(count, 1.0)
    var = tl.sum(squares + gap * (total + moved), 0) / tl.maximum(count, 1.0) - offset * offset
    return count, common + offset, tl.maximum(var, 0.0), tl.sum(offered, 0).to(tl.float64) - count


@triton.jit
def merge_rows(n: Block, mean: Block, var: Block) -> tuple:
    """The (count, mean, var) of each column of such moments."""
    total = tl.sum(n, 0)
    # Distances from one of the means keep a constant feature's variance at exactly 0.
    origin = tl.where(total > 0, tl.max(tl.where(n > 0, mean, float("-inf")), 0), 0.0)
    distance = mean - origin[None, :]
    offset = tl.sum(n * distance, 0) / tl.maximum(total, 1.0)
    gap = distance - offset[None, :]
    return total, origin + offset, tl.sum(n * (var + gap * gap), 0) / tl.maximum(total, 1.0)


@triton.jit
def pool(
    count: Block, mean: Block, var: Block, weight: Block, new_mean: Block, new_var: Block
) -> tuple:
    """Chan's merge. A side without weight has no effect."""
    total = count + weight
    safe_total = tl.where(total > 0, total, 1.0)
    old_share = count / safe_total
    new_share = weight / safe_total
    delta = new_mean - mean
    pooled_var = var * old_share + new_var * new_share + delta * delta * old_share * new_share
    # A mean that is wholly forgotten must not round the new one, as a huge one would.
    pooled_mean = tl.where(count > 0, mean + delta * new_share, new_mean)
    return total, tl.where(weight > 0, pooled_mean, mean), tl.where(weight > 0, pooled_var, var)


@triton.jit
def is_learning(largest_count: Block, settings_ptr: Block, paused_ptr: Block) -> Block:
    until = tl.load(settings_ptr + UNTIL)
    active = (tl.load(settings_ptr + FROZEN) <= 0.5) & (tl.load(paused_ptr) <= 0.5)
    return active & ((until <= 0) | (largest_count < until))


@triton.jit
def absorb(
    count: Block, mean: Block, var: Block, skipped: Block,
    n: Block, batch_mean: Block, batch_var: Block, bad: Block,
    learning: Block, settings_ptr: Block,
) -> tuple:  # fmt: skip
    taken = tl.where(learning, 1.0, 0.0)
    n *= taken
    weight = tl.minimum(n, tl.where(tl.load(settings_ptr + PER_BATCH) > 0.5, 1.0, float("inf")))
    count = tl.where(n > 0, count * (1.0 - tl.load(settings_ptr + MOMENTUM)), count)
    count, mean, var = pool(count, mean, var, weight, batch_mean, batch_var)
    return count, mean, var, skipped + bad * taken


@triton.jit
def load_four(
    a_ptr: Block, b_ptr: Block, c_ptr: Block, d_ptr: Block, at: Block, inside: Block
) -> tuple:
    return (
        tl.load(a_ptr + at, inside, 0.0),
        tl.load(b_ptr + at, inside, 0.0),
        tl.load(c_ptr + at, inside, 0.0),
        tl.load(d_ptr + at, inside, 0.0),
    )


@triton.jit
def store_four(
    a_ptr: Block, b_ptr: Block, c_ptr: Block, d_ptr: Block, at: Block, inside: Block,
    a: Block, b: Block, c: Block, d: Block,
) -> None:  # fmt: skip
    tl.store(a_ptr + at, a, inside)
    tl.store(b_ptr + at, b, inside)
    tl.store(c_ptr + at, c, inside)
    tl.store(d_ptr + at, d, inside)


@triton.jit
def _scale(var: Block, floor: Block, settings_ptr: Block, work: tl.constexpr) -> Block:
    """1 / divisor. Every thread computes it, so for float32 output it is done in float32."""
    square = var + tl.load(settings_ptr + EPS)
    offset = tl.load(settings_ptr + STD_OFFSET).to(work)
    least = tl.maximum(floor, tl.full((), SMALLEST_DIVISOR, tl.float64)).to(work)
    if work == tl.float32:
        # A variance may be outside float32's range, but its root is not.
        large, small = square > 2.0**64, square < 2.0**-64
        unit = tl.where(large, 2.0**64, tl.where(small, 2.0**-64, 1.0))
        per_unit = tl.where(large, 2.0**-64, tl.where(small, 2.0**64, 1.0)).to(tl.float64)
        root = tl.sqrt_rn((square * per_unit * per_unit).to(tl.float32)) * unit
        scale = tl.div_rn(tl.full((1,), 1.0, tl.float32), tl.maximum(root + offset, least))
    else:
        scale = 1.0 / tl.maximum(tl.sqrt(square) + offset, least)
    return scale


@triton.jit
def std_floor(settings_ptr: Block) -> Block:
    return tl.load(settings_ptr + STD_FLOOR)


@triton.jit
def reward_floor(peak: Block, settings_ptr: Block) -> Block:
    bound = tl.load(settings_ptr + RETURN_BOUND)
    floor = tl.where(bound > 0, peak / tl.where(bound > 0, bound, 1.0), 0.0)
    return tl.maximum(std_floor(settings_ptr), floor)


@triton.jit
def emit(
    x_ptr: Block, out_ptr: Block, slopes_ptr: Block, settings_ptr: Block,
    start: Block, stop: Block, cols: Block, mean: Block, var: Block, floor: Block,
    WIDTH: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    work = widen(tl.zeros((1,), x_ptr.dtype.element_ty)).dtype
    high = mean.to(work)
    low = (mean - high.to(tl.float64)).to(work)
    scale = _scale(var, floor, settings_ptr, work)
    clip_on = tl.load(settings_ptr + CLIP_ON) > 0.5
    clip = tl.where(clip_on, tl.load(settings_ptr + CLIP), float("inf")).to(work)
    zero_nan = tl.load(settings_ptr + ZERO_NAN) > 0.5
    for_nan = tl.where(zero_nan, 0.0, float("nan")).to(work)
    while start < stop:
        samples = start + tl.arange(0, ROWS)
        inside = (samples < stop)[:, None] & (cols < WIDTH)[None, :]
        offsets = _offsets(samples, cols, WIDTH, INNER)
        x = widen(tl.load(x_ptr + offsets, inside, 0))
        y = ((x - high[None, :]) - low[None, :]) * scale[None, :]
        if slopes_ptr is not None:
            passes = tl.where(y != y, tl.where(zero_nan, 0.0, 1.0), 1.0) * scale[None, :]
            tl.store(slopes_ptr + offsets, tl.where(tl.abs(y) > clip, 0.0, passes), inside)
        # Not tl.clamp: what it makes of NaN differs between Triton's versions.
        y = tl.where(y > clip, clip, tl.where(y < -clip, -clip, y))
        tl.store(out_ptr + offsets, tl.where(y != y, for_nan, y), inside)
        start += ROWS
