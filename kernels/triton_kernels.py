"""The GPU kernels. They use no atomics, so results repeat bit for bit.

`triton_blocks` explains the terms. A batch that one program can take needs one launch. Any other is
measured in parts, into scratch memory, and a second launch merges those. Scratch holds a flag for
whether to learn, then (1 + parts, 5, FEATURES): the old state, and each part's count, mean,
variance, skipped values and largest return. So no launch reads what another program of it writes.
"""

import triton
import triton.language as tl

from . import interface, slots
from .triton_blocks import (
    Block,
    absorb,
    emit,
    is_learning,
    load_four,
    merge_rows,
    moments,
    pool,
    reward_floor,
    std_floor,
    store_four,
    widen,
)

GAMMA = tl.constexpr(slots.GAMMA)
MAX_ABS = tl.constexpr(slots.MAX_ABS)
UNTIL = tl.constexpr(slots.UNTIL)
LEARN = tl.constexpr(interface.LEARN)
CLEAR_AFTER_DONE = tl.constexpr(interface.CLEAR_AFTER_DONE)
CLEAR_BEFORE_TERMINAL = tl.constexpr(interface.CLEAR_BEFORE_TERMINAL)
ADVANCE_WHEN_IDLE = tl.constexpr(interface.ADVANCE_WHEN_IDLE)

SCRATCH_HEADER = tl.constexpr(2)  # which keeps the rest aligned
SCRATCH_ROWS = tl.constexpr(5)
COUNTS_AT_ONCE = tl.constexpr(512)
NARROW = tl.constexpr(16)  # only fewer features than this are folded


@triton.jit
def _own_samples(samples: Block, tiles: Block, INNER: tl.constexpr, ROWS: tl.constexpr) -> tuple:
    """The range of this program's part, which is `tiles` tiles long."""
    if INNER % 16 == 0:  # loads become vectors only where the compiler knows this
        samples = samples // 16 * 16
    start = tl.program_id(1).to(tl.int64) * tiles * ROWS
    return start, tl.minimum(start + tiles.to(tl.int64) * ROWS, samples)


@triton.jit
def _scratch_rows(scratch_ptr: Block, FEATURES: tl.constexpr) -> tuple:
    first = scratch_ptr + SCRATCH_HEADER
    return first, first + FEATURES, first + 2 * FEATURES, first + 3 * FEATURES, first + 4 * FEATURES


@triton.jit(do_not_specialize=["samples"])
def observe_short(
    x_ptr: Block, mask_ptr: Block, out_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, samples: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, SAMPLES_PER_FLAG: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One program measures the batch, stores the state and normalizes."""
    cols = tl.arange(0, COLS)
    inside = cols < FEATURES
    start = tl.zeros((), tl.int64)
    n, batch_mean, batch_var, bad = moments(
        x_ptr, mask_ptr, settings_ptr, start, samples, cols,
        FEATURES, INNER, SAMPLES_PER_FLAG, ROWS, COLS,
    )  # fmt: skip
    largest_count = tl.max(tl.load(count_ptr + cols, inside, 0.0), 0)
    learning = is_learning(largest_count, settings_ptr, paused_ptr)
    count, mean, var, skipped = load_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside)
    count, mean, var, skipped = absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    # Every warp loads the old state; without this a slow one would load the new one.
    tl.debug_barrier()
    store_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside, count, mean, var, skipped)
    if out_ptr is not None:
        emit(
            x_ptr, out_ptr, None, settings_ptr, start, samples, cols,
            mean, var, std_floor(settings_ptr), FEATURES, INNER, ROWS,
        )  # fmt: skip


@triton.jit
def _largest_count(count_ptr: Block, settings_ptr: Block, FEATURES: tl.constexpr) -> Block:
    """0 unless `until` makes it matter."""
    stop = tl.where(tl.load(settings_ptr + UNTIL) > 0, FEATURES, 0)
    largest = tl.zeros((COUNTS_AT_ONCE,), tl.float64)
    first = tl.zeros((), tl.int32)
    while first < stop:
        features = first + tl.arange(0, COUNTS_AT_ONCE)
        largest = tl.maximum(largest, tl.load(count_ptr + features, features < FEATURES, 0.0))
        first += COUNTS_AT_ONCE
    return tl.max(largest, 0)


@triton.jit(do_not_specialize=["samples", "tiles"])
def measure_parts(
    x_ptr: Block, mask_ptr: Block, scratch_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, samples: Block, tiles: Block,
    FEATURES: tl.constexpr, FOLD: tl.constexpr, INNER: tl.constexpr,
    SAMPLES_PER_FLAG: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the scratch for `finish_parts`."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    start, stop = _own_samples(samples, tiles, INNER, ROWS)
    n, part_mean, part_var, bad = moments(
        x_ptr, mask_ptr, settings_ptr, start, stop, cols,
        FEATURES * FOLD, INNER, SAMPLES_PER_FLAG, ROWS, COLS,
    )  # fmt: skip
    if FOLD > 1:
        features = tl.arange(0, NARROW)
        part = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        belongs = (
            tl.where(cols < FEATURES * FOLD, cols % FEATURES, -1)[:, None] == features[None, :]
        )
        bad = tl.sum(tl.where(belongs, bad[:, None], 0.0), 0)
        n, part_mean, part_var = merge_rows(
            tl.where(belongs, n[:, None], 0.0), part_mean[:, None], part_var[:, None]
        )
    else:
        features = cols
        part = tl.program_id(1)
    inside = features < FEATURES
    counts, means, variances, skips, _ = _scratch_rows(scratch_ptr, FEATURES)
    at = (part + 1) * SCRATCH_ROWS * FEATURES + features
    store_four(counts, means, variances, skips, at, inside, n, part_mean, part_var, bad)
    if part == 0:
        count, mean, var, skipped = load_four(
            count_ptr, mean_ptr, var_ptr, skipped_ptr, features, inside
        )
        store_four(counts, means, variances, skips, features, inside, count, mean, var, skipped)
        if tl.program_id(0) == 0:
            largest_count = _largest_count(count_ptr, settings_ptr, FEATURES)
            learning = is_learning(largest_count, settings_ptr, paused_ptr)
            tl.store(scratch_ptr, tl.where(learning, 1.0, 0.0))


@triton.jit(do_not_specialize=["samples", "tiles", "parts"])
def finish_parts(
    x_ptr: Block, out_ptr: Block, scratch_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, peak_ptr: Block, samples: Block, tiles: Block, parts: Block,
    FEATURES: tl.constexpr, INNER: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Every program merges all parts of its features, and the first stores the result."""
    PARTS_AT_ONCE: tl.constexpr = ROWS // 2
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    inside = cols < FEATURES
    counts, means, variances, skips, peaks = _scratch_rows(scratch_ptr, FEATURES)
    n = tl.zeros((COLS,), tl.float64)
    batch_mean = tl.zeros((COLS,), tl.float64)
    batch_var = tl.zeros((COLS,), tl.float64)
    bad = tl.zeros((COLS,), tl.float64)
    largest = tl.zeros((), tl.float64)
    first = tl.zeros((), tl.int32)
    while first < parts:
        part = first + tl.arange(0, PARTS_AT_ONCE)
        starts = (part + 1) * SCRATCH_ROWS * FEATURES
        part_n, part_mean, part_var, part_bad = load_four(
            counts, means, variances, skips,
            starts[:, None] + cols[None, :], (part < parts)[:, None] & inside[None, :],
        )  # fmt: skip
        group_n, group_mean, group_var = merge_rows(part_n, part_mean, part_var)
        n, batch_mean, batch_var = pool(n, batch_mean, batch_var, group_n, group_mean, group_var)
        bad += tl.sum(part_bad, 0)
        if peak_ptr is not None:
            largest = tl.maximum(largest, tl.max(tl.load(peaks + starts, part < parts, 0.0), 0))
        first += PARTS_AT_ONCE

    learning = tl.load(scratch_ptr) > 0.5
    count, mean, var, skipped = load_four(counts, means, variances, skips, cols, inside)
    count, mean, var, skipped = absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    if tl.program_id(1) == 0:
        store_four(
            count_ptr, mean_ptr, var_ptr, skipped_ptr, cols, inside, count, mean, var, skipped
        )
    floor = std_floor(settings_ptr)
    if peak_ptr is not None:
        peak = tl.maximum(tl.load(peaks), tl.where(learning, largest, 0.0))
        tl.store(peak_ptr, peak, tl.program_id(1) == 0)
        mean = tl.zeros((COLS,), tl.float64)
        floor = reward_floor(peak, settings_ptr)
    if out_ptr is not None:
        start, stop = _own_samples(samples, tiles, INNER, ROWS)
        emit(
            x_ptr, out_ptr, None, settings_ptr, start, stop, cols,
            mean, var, floor, FEATURES, INNER, ROWS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["samples", "tiles"])
def normalize(
    x_ptr: Block, out_ptr: Block, slopes_ptr: Block,
    mean_ptr: Block, var_ptr: Block, settings_ptr: Block, peak_ptr: Block,
    samples: Block, tiles: Block,
    FEATURES: tl.constexpr, FOLD: tl.constexpr, INNER: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """With `peak_ptr` the input is rewards, which are scaled but not centred."""
    cols = tl.program_id(0) * COLS + tl.arange(0, COLS)
    var = tl.load(var_ptr + cols % FEATURES)
    if peak_ptr is None:
        mean = tl.load(mean_ptr + cols % FEATURES)
        floor = std_floor(settings_ptr)
    else:
        mean = tl.zeros((COLS,), tl.float64)
        floor = reward_floor(tl.load(peak_ptr), settings_ptr)
    start, stop = _own_samples(samples, tiles, INNER, ROWS)
    emit(
        x_ptr, out_ptr, slopes_ptr, settings_ptr, start, stop, cols,
        mean, var, floor, FEATURES * FOLD, INNER, ROWS,
    )  # fmt: skip


@triton.jit
def _advance(
    returns_ptr: Block, reward_ptr: Block,
    terminated_ptr: Block, truncated_ptr: Block, mask_ptr: Block,
    settings_ptr: Block, learning: Block, start: Block, stop: Block,
    RULE: tl.constexpr, ROWS: tl.constexpr,
) -> tuple:  # fmt: skip
    """Steps these returns. Gives their count, mean, variance, skipped values and largest size."""
    advancing_stop = tl.where(learning | (ADVANCE_WHEN_IDLE & RULE != 0), stop, 0)
    gamma = tl.abs(tl.load(settings_ptr + GAMMA))
    # As a block, since Triton's interpreter cannot combine a scalar flag with one.
    before_done = tl.load(settings_ptr + GAMMA) + tl.zeros((ROWS,), tl.float64) < 0
    max_abs = tl.load(settings_ptr + MAX_ABS)
    n = tl.zeros((), tl.float64)
    mean = tl.zeros((), tl.float64)
    var = tl.zeros((), tl.float64)
    bad = tl.zeros((ROWS,), tl.int32)
    largest = tl.zeros((ROWS,), tl.float64)
    while start < stop:
        rows = start + tl.arange(0, ROWS)
        active = rows < stop
        reward = widen(tl.load(reward_ptr + rows, active, 0)).to(tl.float64)
        current = tl.load(returns_ptr + rows, active, 0.0) * gamma
        done = tl.load(terminated_ptr + rows, active, 0) != 0
        if CLEAR_BEFORE_TERMINAL & RULE:
            current = tl.where(done, 0.0, current)
        if truncated_ptr is not None:
            done = done | (tl.load(truncated_ptr + rows, active, 0) != 0)
        current = tl.where(done & before_done, 0.0, current)
        if mask_ptr is not None:
            active = active & (tl.load(mask_ptr + rows, active, 0) != 0)
        good = active & (tl.abs(reward) <= max_abs)
        current += tl.where(good, reward, 0.0)

        tile_n = tl.sum(good.to(tl.int32), 0).to(tl.float64)
        tile_mean = tl.sum(tl.where(good, current, 0.0), 0) / tl.maximum(tile_n, 1.0)
        gap = tl.where(good, current - tile_mean, 0.0)
        tile_var = tl.sum(gap * gap, 0) / tl.maximum(tile_n, 1.0)
        n, mean, var = pool(n, mean, var, tile_n, tile_mean, tile_var)
        bad += active.to(tl.int32) - good.to(tl.int32)
        largest = tl.maximum(largest, tl.where(good, tl.abs(current), 0.0))

        if CLEAR_AFTER_DONE & RULE:
            current = tl.where(done & ~before_done, 0.0, current)
        # Several warps may load one return, and all load the state, before any of it is stored.
        tl.debug_barrier()
        tl.store(returns_ptr + rows, current, active & (rows < advancing_stop))
        start += ROWS
    return n, mean, var, tl.sum(bad, 0).to(tl.float64), tl.max(largest, 0)


@triton.jit(do_not_specialize=["envs"])
def reward_step(
    returns_ptr: Block, reward_ptr: Block,
    terminated_ptr: Block, truncated_ptr: Block, mask_ptr: Block, out_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, peak_ptr: Block, envs: Block,
    RULE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """One program steps the returns, stores the state and scales."""
    count = tl.load(count_ptr)
    mean = tl.load(mean_ptr)
    var = tl.load(var_ptr)
    skipped = tl.load(skipped_ptr)
    peak = tl.load(peak_ptr)
    learning = is_learning(count, settings_ptr, paused_ptr) & (LEARN & RULE != 0)
    start = tl.zeros((), tl.int64)
    n, batch_mean, batch_var, bad, largest = _advance(
        returns_ptr, reward_ptr, terminated_ptr, truncated_ptr, mask_ptr,
        settings_ptr, learning, start, envs, RULE, ROWS,
    )  # fmt: skip
    count, mean, var, skipped = absorb(
        count, mean, var, skipped, n, batch_mean, batch_var, bad, learning, settings_ptr
    )
    peak = tl.maximum(peak, tl.where(learning, largest, 0.0))
    store_four(count_ptr, mean_ptr, var_ptr, skipped_ptr, 0, None, count, mean, var, skipped)
    tl.store(peak_ptr, peak)
    if out_ptr is not None:
        zero = tl.zeros((1,), tl.float64)
        emit(
            reward_ptr, out_ptr, None, settings_ptr, start, envs, tl.arange(0, 1),
            zero, zero + var, reward_floor(peak, settings_ptr), 1, 1, ROWS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["envs", "tiles"])
def advance_parts(
    returns_ptr: Block, reward_ptr: Block,
    terminated_ptr: Block, truncated_ptr: Block, mask_ptr: Block, scratch_ptr: Block,
    mean_ptr: Block, var_ptr: Block, count_ptr: Block, skipped_ptr: Block,
    settings_ptr: Block, paused_ptr: Block, peak_ptr: Block, envs: Block, tiles: Block,
    RULE: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Steps the returns, and fills the scratch for `finish_parts`."""
    count = tl.load(count_ptr)
    learning = is_learning(count, settings_ptr, paused_ptr) & (LEARN & RULE != 0)
    start, stop = _own_samples(envs, tiles, 1, ROWS)
    n, part_mean, part_var, bad, largest = _advance(
        returns_ptr, reward_ptr, terminated_ptr, truncated_ptr, mask_ptr,
        settings_ptr, learning, start, stop, RULE, ROWS,
    )  # fmt: skip
    counts, means, variances, skips, peaks = _scratch_rows(scratch_ptr, 1)
    at = (tl.program_id(1) + 1) * SCRATCH_ROWS
    store_four(counts, means, variances, skips, at, None, n, part_mean, part_var, bad)
    tl.store(peaks + at, largest)
    if tl.program_id(1) == 0:
        mean, var, skipped = tl.load(mean_ptr), tl.load(var_ptr), tl.load(skipped_ptr)
        store_four(counts, means, variances, skips, 0, None, count, mean, var, skipped)
        tl.store(peaks, tl.load(peak_ptr))
        tl.store(scratch_ptr, tl.where(learning, 1.0, 0.0))
