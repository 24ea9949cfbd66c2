"""The GPU kernels. They use no atomics, so results repeat bit for bit.

Input is (outer, FEATURES, INNER); a *sample* is one (outer, inner) position. A program owns COLS
features and walks over samples ROWS at a time. Loops are `while`, because Triton 3.6's interpreter
cannot run `range` under NumPy 2.4. Settings come from a float64 tensor, because float arguments
would arrive as float32. No scalar condition is broadcast over a tile, because the interpreter
gives it the wrong type. Pointers that are None switch their work off at compile time.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from . import interface, slots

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
GAMMA = tl.constexpr(slots.GAMMA)
RETURN_BOUND = tl.constexpr(slots.RETURN_BOUND)
SMALLEST_DIVISOR = tl.constexpr(slots.SMALLEST_DIVISOR)
LEARN = tl.constexpr(interface.LEARN)
CLEAR_AFTER_DONE = tl.constexpr(interface.CLEAR_AFTER_DONE)
CLEAR_BEFORE_TERMINAL = tl.constexpr(interface.CLEAR_BEFORE_TERMINAL)
ADVANCE_WHEN_IDLE = tl.constexpr(interface.ADVANCE_WHEN_IDLE)

PARTS_AT_ONCE = tl.constexpr(16)

Block: TypeAlias = tl.tensor  # a pointer, a scalar or a tile


@triton.jit
def _widen(x: Block) -> Block:
    """float64 where float32 would lose digits before the mean is subtracted, else float32."""
    # Named, because Triton 3.0 compares only constexprs. int32 counts as 33 bits.
    BITS: tl.constexpr = x.dtype.primitive_bitwidth + x.dtype.is_int()
    return x.to(tl.float64 if BITS > 32 else tl.float32)


@triton.jit
def _offsets(samples: Block, cols: Block, FEATURES: tl.constexpr, INNER: tl.constexpr) -> Block:
    """`samples` is int64: int32 offsets would wrap silently."""
    starts = (samples // INNER) * (FEATURES * INNER) + samples % INNER
    return starts[:, None] + cols.to(tl.int64)[None, :] * INNER


@triton.jit
def _moments(
    x_ptr: Block, mask_ptr: Block, settings_ptr: Block, start: Block, stop: Block, cols: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Per feature: count, mean, variance and skipped values of samples `start` to `stop`."""
    max_abs = tl.load(settings_ptr + MAX_ABS)
    # Each lane shifts by its own first good value, so no pattern of masks or NaN costs precision.
    shift = _widen(tl.zeros((ROWS, COLS), x_ptr.dtype.element_ty))
    total = tl.zeros((ROWS, COLS), tl.float64)
    squares = tl.zeros((ROWS, COLS), tl.float64)
    n = tl.zeros((ROWS, COLS), tl.int32)
    offered = tl.zeros((ROWS,), tl.int32)
    while start < stop:
        samples = start + tl.arange(0, ROWS)
        active = samples < stop
        inside = active[:, None] & (cols < FEATURES)[None, :]
        x = _widen(tl.load(x_ptr + _offsets(samples, cols, FEATURES, INNER), inside, 0))
        if mask_ptr is not None:
            active = active & (tl.load(mask_ptr + samples // INNER, active, 0) != 0)
        good = active[:, None] & (tl.abs(x.to(tl.float64)) <= max_abs)
        shift = tl.where(good & (n == 0), x, shift)
        distance = tl.where(good, x.to(tl.float64) - shift.to(tl.float64), 0.0)
        total += distance
        squares += distance * distance
        n += good.to(tl.int32)
        offered += active.to(tl.int32)
        start += ROWS

    count = tl.sum(n.to(tl.float64), 0)
    common = tl.max(tl.where(n > 0, shift, float("-inf")), 0)
    common = tl.where(count > 0, common, 0.0).to(tl.float64)
    gap = tl.where(n > 0, shift.to(tl.float64) - common[None, :], 0.0)
    moved = total + n.to(tl.float64) * gap
    offset = tl.sum(moved, 0) / tl.maximum(count, 1.0)
    var = tl.sum(squares + gap * (total + moved), 0) / tl.maximum(count, 1.0) - offset * offset
    return count, common + offset, tl.maximum(var, 0.0), tl.sum(offered.to(tl.float64), 0) - count


@triton.jit
def _pool(
    count: Block, mean: Block, var: Block, weight: Block, new_mean: Block, new_var: Block
) -> tuple:
    """Chan's merge. A side without weight has no effect."""
    total = count + weight
    safe_total = tl.where(total > 0, total, 1.0)
    old_share = count / safe_total
    new_share = weight / safe_total
    delta = new_mean - mean
    pooled_var = var * old_share + new_var * new_share + delta * delta * old_share * new_share
    pooled_mean = mean + delta * new_share
    return total, tl.where(weight > 0, pooled_mean, mean), tl.where(weight > 0, pooled_var, var)


@triton.jit
def _is_learning(count: Block, settings_ptr: Block, paused_ptr: Block) -> Block:
    until = tl.load(settings_ptr + UNTIL)
    active = (tl.load(settings_ptr + FROZEN) <= 0.5) & (tl.load(paused_ptr) <= 0.5)
    return count < tl.where(active, tl.where(until > 0, until, float("inf")), -1.0)


@triton.jit
def _absorb(
    count: Block, mean: Block, var: Block, skipped: Block,
    n: Block, batch_mean: Block, batch_var: Block, bad: Block,
    learning: Block, settings_ptr: Block,
) -> tuple:  # fmt: skip
    n = tl.where(learning, n, 0.0)
    weight = tl.minimum(n, tl.where(tl.load(settings_ptr + PER_BATCH) > 0.5, 1.0, float("inf")))
    count = tl.where(n > 0, count * (1.0 - tl.load(settings_ptr + MOMENTUM)), count)
    count, mean, var = _pool(count, mean, var, weight, batch_mean, batch_var)
    return count, mean, var, skipped + tl.where(learning, bad, 0.0)


@triton.jit
def _load_four(
    a_ptr: Block, b_ptr: Block, c_ptr: Block, d_ptr: Block, at: Block, inside: Block
) -> tuple:
    return (
        tl.load(a_ptr + at, inside, 0.0),
        tl.load(b_ptr + at, inside, 0.0),
        tl.load(c_ptr + at, inside, 0.0),
        tl.load(d_ptr + at, inside, 0.0),
    )


@triton.jit
def _store_four(
    a_ptr: Block, b_ptr: Block, c_ptr: Block, d_ptr: Block, at: Block, inside: Block,
    a: Block, b: Block, c: Block, d: Block,
) -> None:  # fmt: skip
    tl.store(a_ptr + at, a, inside)
    tl.store(b_ptr + at, b, inside)
    tl.store(c_ptr + at, c, inside)
    tl.store(d_ptr + at, d, inside)


@triton.jit
def _divisor(var: Block, settings_ptr: Block) -> Block:
    spread = tl.sqrt(var + tl.load(settings_ptr + EPS)) + tl.load(settings_ptr + STD_OFFSET)
    floor = tl.maximum(tl.load(settings_ptr + STD_FLOOR), tl.full((), SMALLEST_DIVISOR, tl.float64))
    return tl.maximum(spread, floor)


@triton.jit
def _reward_divisor(var: Block, peak: Block, settings_ptr: Block) -> Block:
    bound = tl.load(settings_ptr + RETURN_BOUND)
    floor = tl.where(bound > 0, peak / tl.where(bound > 0, bound, 1.0), 0.0)
    return tl.maximum(_divisor(var, settings_ptr), floor)


@triton.jit
def _apply(
    x_ptr: Block, out_ptr: Block, settings_ptr: Block, start: Block, stop: Block, cols: Block,
    mean: Block, divisor: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    work = _widen(tl.zeros((1,), x_ptr.dtype.element_ty)).dtype
    high = mean.to(work)
    low = (mean - high.to(tl.float64)).to(work)
    scale = (1.0 / divisor).to(work)
    clip_on = tl.load(settings_ptr + CLIP_ON) > 0.5
    clip = tl.where(clip_on, tl.load(settings_ptr + CLIP), float("inf")).to(work)
    for_nan = tl.where(tl.load(settings_ptr + ZERO_NAN) > 0.5, 0.0, float("nan")).to(work)
    while start < stop:
        samples = start + tl.arange(0, ROWS)
        inside = (samples < stop)[:, None] & (cols < FEATURES)[None, :]
        offsets = _offsets(samples, cols, FEATURES, INNER)
        x = _widen(tl.load(x_ptr + offsets, inside, 0))
        y = ((x - high[None, :]) - low[None, :]) * scale[None, :]
        # Not tl.clamp: what it makes of NaN differs between Triton's versions.
        y = tl.where(y > clip, clip, tl.where(y < -clip, -clip, y))
        tl.store(out_ptr + offsets, tl.where(y != y, for_nan, y), inside)
        start += ROWS


@triton.jit
def _own_samples(samples: Block, tiles: Block, ROWS: tl.constexpr) -> tuple:
    """The range of this program's part, which is `tiles` tiles long."""
    start = tl.program_id(1).to(tl.int64) * tiles * ROWS
    return start, tl.minimum(start + tiles.to(tl.int64) * ROWS, samples)


@triton.jit(do_not_specialize=["samples"])
def observe_short(
    x_ptr: Block, out_ptr: Block, mask_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, samples: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One launch: each program reduces its features, stores their state and normalizes them."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    inside = cols < FEATURES
    start = tl.zeros((), tl.int64)
    n, batch_mean, batch_var, bad = _moments(
        x_ptr, mask_ptr, settings_ptr, start, samples, cols, FEATURES, INNER, ROWS, COLS
    )
    count, mean, var, skipped = _load_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside)
    learning = _is_learning(count, settings_ptr, paused_ptr)
    count, mean, var, skipped = _absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    # Every warp loads the old state; without this a slow one would load the new one.
    tl.debug_barrier()
    _store_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside, count, mean, var, skipped)
    if out_ptr is not None:
        divisor = _divisor(var, settings_ptr)
        _apply(
            x_ptr, out_ptr, settings_ptr, start, samples, cols, mean, divisor, FEATURES, INNER, ROWS
        )


@triton.jit
def _scratch_rows(scratch_ptr: Block, FEATURES: tl.constexpr) -> tuple:
    """Scratch is (1 + parts, 4, FEATURES): the old state, then each part's moments."""
    return (
        scratch_ptr,
        scratch_ptr + FEATURES,
        scratch_ptr + 2 * FEATURES,
        scratch_ptr + 3 * FEATURES,
    )


@triton.jit(do_not_specialize=["samples", "tiles"])
def measure_parts(
    x_ptr: Block, mask_ptr: Block, scratch_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, samples: Block, tiles: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """First of two launches. It copies the state, so the second never reads what it overwrites."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    inside = cols < FEATURES
    start, stop = _own_samples(samples, tiles, ROWS)
    n, part_mean, part_var, bad = _moments(
        x_ptr, mask_ptr, settings_ptr, start, stop, cols, FEATURES, INNER, ROWS, COLS
    )
    counts, means, variances, skips = _scratch_rows(scratch_ptr, FEATURES)
    at = (tl.program_id(1) + 1) * 4 * FEATURES + cols
    _store_four(counts, means, variances, skips, at, inside, n, part_mean, part_var, bad)
    if tl.program_id(1) == 0:
        count, mean, var, skipped = _load_four(
            count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside
        )
        _store_four(counts, means, variances, skips, cols, inside, count, mean, var, skipped)


@triton.jit(do_not_specialize=["samples", "tiles", "parts"])
def finish_parts(
    x_ptr: Block, out_ptr: Block, scratch_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, samples: Block, tiles: Block, parts: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Second of two launches: every program merges all parts, and the first stores the result."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    inside = cols < FEATURES
    counts, means, variances, skips = _scratch_rows(scratch_ptr, FEATURES)
    n = tl.zeros((COLS,), tl.float64)
    batch_mean = tl.zeros((COLS,), tl.float64)
    batch_var = tl.zeros((COLS,), tl.float64)
    bad = tl.zeros((COLS,), tl.float64)
    first = tl.zeros((), tl.int32)
    while first < parts:
        part = first + tl.arange(0, PARTS_AT_ONCE)
        at = (part[:, None] + 1) * 4 * FEATURES + cols[None, :]
        part_n, part_mean, part_var, part_bad = _load_four(
            counts, means, variances, skips, at, (part < parts)[:, None] & inside[None, :]
        )
        group_n = tl.sum(part_n, 0)
        group_mean = tl.sum(part_n * part_mean, 0) / tl.maximum(group_n, 1.0)
        gap = part_mean - group_mean[None, :]
        group_var = tl.sum(part_n * (part_var + gap * gap), 0) / tl.maximum(group_n, 1.0)
        n, batch_mean, batch_var = _pool(n, batch_mean, batch_var, group_n, group_mean, group_var)
        bad += tl.sum(part_bad, 0)
        first += PARTS_AT_ONCE

    count, mean, var, skipped = _load_four(counts, means, variances, skips, cols, inside)
    learning = _is_learning(count, settings_ptr, paused_ptr)
    count, mean, var, skipped = _absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    mine = inside & (tl.program_id(1) == 0)
    _store_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, mine, count, mean, var, skipped)
    if out_ptr is not None:
        start, stop = _own_samples(samples, tiles, ROWS)
        divisor = _divisor(var, settings_ptr)
        _apply(
            x_ptr, out_ptr, settings_ptr, start, stop, cols, mean, divisor, FEATURES, INNER, ROWS
        )


@triton.jit(do_not_specialize=["samples", "tiles"])
def normalize(
    x_ptr: Block, out_ptr: Block, mean_ptr: Block, var_ptr: Block, settings_ptr: Block,
    peak_ptr: Block, samples: Block, tiles: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """With `peak_ptr` the input is rewards, which are scaled but not centred."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    var = tl.load(var_ptr + cols, cols < FEATURES, 1.0)
    if peak_ptr is None:
        mean = tl.load(mean_ptr + cols, cols < FEATURES, 0.0)
        divisor = _divisor(var, settings_ptr)
    else:
        mean = tl.zeros((COLS,), tl.float64)
        divisor = _reward_divisor(var, tl.load(peak_ptr), settings_ptr)
    start, stop = _own_samples(samples, tiles, ROWS)
    _apply(x_ptr, out_ptr, settings_ptr, start, stop, cols, mean, divisor, FEATURES, INNER, ROWS)


@triton.jit(do_not_specialize=["envs"])
def reward_step(
    reward_ptr: Block, out_ptr: Block, returns_ptr: Block,
    terminated_ptr: Block, truncated_ptr: Block, mask_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, peak_ptr: Block, envs: Block,
    RULE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One launch of one program."""
    count = tl.load(count_ptr)
    mean = tl.load(mean_ptr)
    var = tl.load(var_ptr)
    skipped = tl.load(skipped_ptr)
    peak = tl.load(peak_ptr)
    learning = _is_learning(count, settings_ptr, paused_ptr) & (LEARN & RULE != 0)
    advancing_envs = tl.where(learning | (ADVANCE_WHEN_IDLE & RULE != 0), envs, 0)
    gamma = tl.load(settings_ptr + GAMMA)
    max_abs = tl.load(settings_ptr + MAX_ABS)
    n = tl.zeros((), tl.float64)
    batch_mean = tl.zeros((), tl.float64)
    batch_var = tl.zeros((), tl.float64)
    bad = tl.zeros((), tl.float64)
    start = tl.zeros((), tl.int64)
    while start < envs:
        rows = start + tl.arange(0, ROWS)
        active = rows < envs
        reward = _widen(tl.load(reward_ptr + rows, active, 0)).to(tl.float64)
        current = tl.load(returns_ptr + rows, active, 0.0) * gamma
        done = tl.load(terminated_ptr + rows, active, 0) != 0
        if CLEAR_BEFORE_TERMINAL & RULE:
            current = tl.where(done, 0.0, current)
        if truncated_ptr is not None:
            done = done | (tl.load(truncated_ptr + rows, active, 0) != 0)
        if mask_ptr is not None:
            active = active & (tl.load(mask_ptr + rows, active, 0) != 0)
        good = active & (tl.abs(reward) <= max_abs)
        current += tl.where(good, reward, 0.0)

        tile_n = tl.sum(good.to(tl.int32), 0).to(tl.float64)
        tile_mean = tl.sum(tl.where(good, current, 0.0), 0) / tl.maximum(tile_n, 1.0)
        gap = tl.where(good, current - tile_mean, 0.0)
        tile_var = tl.sum(gap * gap, 0) / tl.maximum(tile_n, 1.0)
        n, batch_mean, batch_var = _pool(n, batch_mean, batch_var, tile_n, tile_mean, tile_var)
        bad += tl.sum(active.to(tl.int32), 0).to(tl.float64) - tile_n
        largest = tl.max(tl.where(good, tl.abs(current), 0.0), 0)
        peak = tl.where(learning, tl.maximum(peak, largest), peak)

        if CLEAR_AFTER_DONE & RULE:
            current = tl.where(done, 0.0, current)
        # Several warps may load one return, and all load the state, before any of it is stored.
        tl.debug_barrier()
        tl.store(returns_ptr + rows, current, active & (rows < advancing_envs))
        start += ROWS

    count, mean, var, skipped = _absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    _store_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, 0, None, count, mean, var, skipped)
    tl.store(peak_ptr, peak)
    if out_ptr is not None:
        zero = tl.zeros((1,), tl.float64)
        divisor = zero + _reward_divisor(var, peak, settings_ptr)
        _apply(
            reward_ptr, out_ptr, settings_ptr, tl.zeros((), tl.int64), envs, tl.arange(0, 1),
            zero, divisor, 1, 1, ROWS,
        )  # fmt: skip
