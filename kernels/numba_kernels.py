"""The CPU kernels. They share one file because numba's cache notices changes to that file alone.

Narrow rows are folded into wide ones of up to `LANES` values, so that the two inner loops,
`_accumulate` and `_apply`, vectorize at any width. Moments are tables of four rows: count, mean,
sum of squared deviations, skipped. Arguments named `*_at` are addresses of float64 state.
"""

from typing import Any

import numpy as np

from . import slots
from .interface import ADVANCE_WHEN_IDLE, CLEAR_AFTER_DONE, CLEAR_BEFORE_TERMINAL, LEARN
from .numba_primitives import (
    advance,
    as_work_type,
    data,
    doubles_at,
    entry,
    entry_without_gil,
    internal,
    keep_alive,
    multiply_add,
    plain,
)

Pointer = Any
Array = np.ndarray

LANES = 512
BLOCK_ELEMENTS = 1 << 18
MIN_BLOCK_SAMPLES = 256
MAX_BLOCKS = 64


@entry
def block_rows(outer: int, features: int, inner: int) -> int:
    """Rows per block. It follows from the shape alone, so any thread count gives the same bits."""
    least = max(BLOCK_ELEMENTS // (features * inner), MIN_BLOCK_SAMPLES // inner)
    return max(least, outer // MAX_BLOCKS + 1)


@internal
def _lanes(width: int, samples: int) -> int:
    """A power-of-two number of rows, which leaves vector loops no remainder at most widths."""
    rows = 1
    while 2 * rows * width <= LANES and 32 * rows <= samples:
        rows *= 2
    return rows * width


@internal
def _accumulate(
    x: Pointer, length: int, lanes: int, shift: Pointer, total: Pointer, squares: Pointer
) -> None:
    start = 0
    while start + 4 * lanes <= length:
        first = advance(x, start)
        second = advance(first, lanes)
        third = advance(second, lanes)
        fourth = advance(third, lanes)
        for j in range(lanes):
            k = shift[j]
            a, b, c, d = first[j] - k, second[j] - k, third[j] - k, fourth[j] - k
            total[j] += (a + b) + (c + d)
            partial = multiply_add(a, a, multiply_add(b, b, squares[j]))
            squares[j] = multiply_add(c, c, multiply_add(d, d, partial))
        start += 4 * lanes
    while start < length:
        first = advance(x, start)
        for j in range(min(lanes, length - start)):
            a = first[j] - shift[j]
            total[j] += a
            squares[j] += a * a
        start += lanes


@internal
def _careful_moments(
    x: Pointer, mask: Array, start: int, stop: int, features: int, inner: int, max_abs: float
) -> tuple[float, float, float]:
    """(count, mean, squared deviations) of the feature that `x` points at, testing each value."""
    n = shift = total = squares = 0.0
    for row in range(start, stop):
        if mask.size == 0 or mask[row]:
            for i in range(inner):
                value = np.float64(x[row * features * inner + i])
                if abs(value) <= max_abs:
                    if n == 0:
                        shift = value
                    n += 1
                    total += value - shift
                    squares += (value - shift) * (value - shift)
    offset = total / max(n, 1.0)
    return n, shift + offset, max(squares - total * offset, 0.0)


@internal
def _block_moments(
    x: Pointer,
    mask: Array,
    start: int,
    stop: int,
    features: int,
    inner: int,
    max_abs: float,
    table: Pointer,
) -> None:
    """Sum without testing values, then redo the features whose sums betray a bad one."""
    for j in range(4 * features):
        table[j] = 0.0
    while mask.size and start < stop and not mask[start]:
        start += 1
    if start == stop:
        return
    width = features if inner == 1 else 1
    lanes = _lanes(width, (stop - start) * inner)
    scratch = np.empty(3 * lanes)
    shift = data(scratch)
    total, squares = advance(shift, lanes), advance(shift, 2 * lanes)
    for feature in range(0, features, width):
        origin = advance(x, feature * inner)
        first_row = advance(origin, start * features * inner)
        for lane in range(0, lanes, width):
            for j in range(width):
                shift[lane + j] = first_row[j]
        for j in range(2 * lanes):
            total[j] = 0.0
        n, row = 0.0, start
        while row < stop:
            end = row + 1
            if mask.size == 0 or mask[row]:
                if inner == 1:  # neighbouring rows form one run in memory
                    end = stop if mask.size == 0 else end
                    while end < stop and mask[end]:
                        end += 1
                run = advance(origin, row * features * inner)
                _accumulate(run, (end - row) * width * inner, lanes, shift, total, squares)
                n += (end - row) * inner
            row = end
        half = lanes // 2
        while half >= width:
            for j in range(half):
                total[j] += total[half + j]
                squares[j] += squares[half + j]
            half //= 2

        counts = advance(table, feature)
        means, deviations = advance(counts, features), advance(counts, 2 * features)
        per_sample, doubtful = 1.0 / n, 0
        for j in range(width):
            offset = total[j] * per_sample
            counts[j] = n
            means[j] = shift[j] + offset
            deviations[j] = max(squares[j] - total[j] * offset, 0.0)
            doubtful += not _surely_within(shift[j], squares[j], max_abs)
        for j in range(width if doubtful else 0):
            if not _surely_within(shift[j], squares[j], max_abs):
                counts[j], means[j], deviations[j] = _careful_moments(
                    advance(origin, j), mask, start, stop, features, inner, max_abs
                )
                counts[3 * features + j] = n - counts[j]
    keep_alive(scratch)


@internal
def _surely_within(shift: float, squares: float, max_abs: float) -> bool:
    """No value is further from the shift than the root of all squared distances."""
    margin = max_abs - abs(shift)
    return (margin > 0) & (squares < 0.99 * margin * margin)


@internal
def _pool(
    count: float, mean: float, var: float, weight: float, new_mean: float, new_var: float
) -> tuple[float, float, float]:
    """Chan's merge, for a positive `weight`."""
    total = count + weight
    old_share, new_share, delta = count / total, weight / total, new_mean - mean
    pooled_var = var * old_share + new_var * new_share + delta * delta * old_share * new_share
    return total, mean + delta * new_share, pooled_var


@internal
def _is_active(settings: Pointer, paused_at: int) -> bool:
    return settings[slots.FROZEN] <= 0.5 and doubles_at(paused_at)[0] <= 0.5


@internal
def _until(settings: Pointer) -> float:
    return settings[slots.UNTIL] if settings[slots.UNTIL] > 0 else np.inf


@internal
def _absorb(
    table: Pointer,
    blocks: int,
    features: int,
    mean_at: int,
    var_at: int,
    count_at: int,
    skipped_at: int,
    settings: Pointer,
) -> bool:
    """Merge the blocks' moments into the state, and tell whether a value was skipped."""
    n, means = table, advance(table, features)
    spreads, bad = advance(table, 2 * features), advance(table, 3 * features)
    for j in range(features):
        spreads[j] /= max(n[j], 1.0)
    for block in range(1, blocks):
        other = advance(table, 4 * features * block)
        for j in range(features):
            bad[j] += other[3 * features + j]
            if other[j] > 0:
                block_var = other[2 * features + j] / other[j]
                n[j], means[j], spreads[j] = _pool(
                    n[j], means[j], spreads[j], other[j], other[features + j], block_var
                )

    mean, var = doubles_at(mean_at), doubles_at(var_at)
    count, skipped = doubles_at(count_at), doubles_at(skipped_at)
    until, decay = _until(settings), 1.0 - settings[slots.MOMENTUM]
    heaviest = 1.0 if settings[slots.PER_BATCH] > 0.5 else np.inf
    spoiled = 0
    for j in range(features):
        dropped = bad[j] if count[j] < until else 0.0
        skipped[j] += dropped
        spoiled += dropped > 0
    for j in range(features):
        old = count[j], mean[j], var[j]
        new = _pool(old[0] * decay, old[1], old[2], min(n[j], heaviest), means[j], spreads[j])
        count[j], mean[j], var[j] = new if (n[j] > 0) & (old[0] < until) else old
    return spoiled > 0


@internal
def _divisor(var: float, eps: float, offset: float, floor: float) -> float:
    return max(np.sqrt(var + eps) + offset, floor, slots.SMALLEST_DIVISOR)


@internal
def _apply(
    x: Pointer, out: Pointer, length: int, lanes: int, table: Pointer, zero_nan: bool
) -> None:
    """`table` holds three rows of `lanes` (high and low mean, scale), then the clip and a zero."""
    low, scale = advance(table, lanes), advance(table, 2 * lanes)
    clip, zero = table[3 * lanes], table[3 * lanes + 1]
    for start in range(0, length, lanes):
        source, target = advance(x, start), advance(out, start)
        for j in range(min(lanes, length - start)):
            y = ((source[j] - table[j]) - low[j]) * scale[j]
            y = clip if y > clip else y
            target[j] = -clip if y < -clip else y
    if zero_nan:
        for j in range(length):
            out[j] = out[j] if out[j] == out[j] else zero


@internal
def _normalize(
    x: Pointer,
    out: Pointer,
    outer: int,
    features: int,
    inner: int,
    mean: Pointer,
    var: Pointer,
    floor: float,
    settings: Pointer,
) -> None:
    width = features if inner == 1 else 1
    lanes = _lanes(width, outer * inner)
    scratch = np.empty(3 * lanes + 2)
    high = as_work_type(data(scratch), x)
    low, scale = advance(high, lanes), advance(high, 2 * lanes)
    high[3 * lanes] = settings[slots.CLIP] if settings[slots.CLIP_ON] > 0.5 else np.inf
    high[3 * lanes + 1] = 0.0
    eps, offset = settings[slots.EPS], settings[slots.STD_OFFSET]
    zero_nan = settings[slots.ZERO_NAN] > 0.5
    runs, length = (1, outer * features) if inner == 1 else (outer, inner)
    for feature in range(0, features, width):
        for j in range(width):
            high[j] = mean[feature + j]
            low[j] = mean[feature + j] - high[j]
            scale[j] = 1.0 / _divisor(var[feature + j], eps, offset, floor)
        filled = width
        while filled < lanes:
            for j in range(filled):
                high[filled + j], low[filled + j], scale[filled + j] = high[j], low[j], scale[j]
            filled *= 2
        for run in range(runs):
            start = (run * features + feature) * inner
            _apply(advance(x, start), advance(out, start), length, lanes, high, zero_nan)
    keep_alive(scratch)


@entry_without_gil
def measure_blocks(
    x: Array,
    mask: Array,
    table: Array,
    first: int,
    last: int,
    features: int,
    inner: int,
    settings_at: int,
) -> None:
    outer = x.size // (features * inner)
    rows, max_abs = block_rows(outer, features, inner), doubles_at(settings_at)[slots.MAX_ABS]
    for block in range(first, last):
        start, stop = block * rows, min(block * rows + rows, outer)
        moments = advance(data(table), 4 * features * block)
        _block_moments(data(x), mask, start, stop, features, inner, max_abs, moments)


@entry
def absorb_blocks(
    table: Array,
    features: int,
    mean_at: int,
    var_at: int,
    count_at: int,
    skipped_at: int,
    settings_at: int,
    paused_at: int,
) -> bool:
    settings, blocks = doubles_at(settings_at), table.size // (4 * features)
    return _is_active(settings, paused_at) and _absorb(
        data(table), blocks, features, mean_at, var_at, count_at, skipped_at, settings
    )


@entry_without_gil
def normalize(
    x: Array, out: Array, features: int, inner: int, mean_at: int, var_at: int, settings_at: int
) -> None:
    settings, outer = doubles_at(settings_at), x.size // (features * inner)
    mean, var, floor = doubles_at(mean_at), doubles_at(var_at), settings[slots.STD_FLOOR]
    _normalize(data(x), data(out), outer, features, inner, mean, var, floor, settings)


@entry
def observe(
    x: Array,
    out: Array,
    mask: Array,
    learn: bool,
    features: int,
    inner: int,
    mean_at: int,
    var_at: int,
    count_at: int,
    skipped_at: int,
    settings_at: int,
    paused_at: int,
) -> bool:
    """The whole job in one call. An empty `out` or `mask` stands for none."""
    settings, outer, spoiled = doubles_at(settings_at), x.size // (features * inner), False
    if learn and outer and _is_active(settings, paused_at):
        rows, max_abs = block_rows(outer, features, inner), settings[slots.MAX_ABS]
        blocks = -(-outer // rows)
        table = np.empty(4 * features * blocks)
        for block in range(blocks):
            start, stop = block * rows, min(block * rows + rows, outer)
            moments = advance(data(table), 4 * features * block)
            _block_moments(data(x), mask, start, stop, features, inner, max_abs, moments)
        spoiled = _absorb(
            data(table), blocks, features, mean_at, var_at, count_at, skipped_at, settings
        )
        keep_alive(table)
    if out.size:
        mean, var, floor = doubles_at(mean_at), doubles_at(var_at), settings[slots.STD_FLOOR]
        _normalize(data(x), data(out), outer, features, inner, mean, var, floor, settings)
    return spoiled


@entry
def scale_rewards(reward: Array, out: Array, var_at: int, settings_at: int, peak_at: int) -> None:
    settings = doubles_at(settings_at)
    floor, bound = settings[slots.STD_FLOOR], settings[slots.RETURN_BOUND]
    if bound > 0:
        floor = max(floor, doubles_at(peak_at)[0] / bound)
    no_mean = np.empty(1)
    no_mean[0] = 0.0
    one, var = plain(1), doubles_at(var_at)
    _normalize(data(reward), data(out), out.size, one, one, data(no_mean), var, floor, settings)
    keep_alive(no_mean)


@entry
def reward_step(
    reward: Array,
    out: Array,
    returns: Array,
    terminated: Array,
    truncated: Array,
    mask: Array,
    rule: int,
    mean_at: int,
    var_at: int,
    count_at: int,
    skipped_at: int,
    settings_at: int,
    paused_at: int,
    peak_at: int,
) -> bool:
    """An empty `out` or `mask` stands for none."""
    settings, envs = doubles_at(settings_at), reward.size
    learning = (
        rule & LEARN != 0
        and _is_active(settings, paused_at)
        and doubles_at(count_at)[0] < _until(settings)
    )
    spoiled = False
    if learning or rule & ADVANCE_WHEN_IDLE:
        gamma, max_abs = settings[slots.GAMMA], settings[slots.MAX_ABS]
        clear_before, clear_after = rule & CLEAR_BEFORE_TERMINAL != 0, rule & CLEAR_AFTER_DONE != 0
        scratch = np.empty(envs + 4)
        samples, moments = data(scratch), advance(data(scratch), envs)
        peak, records = doubles_at(peak_at), 0
        largest, masked = peak[0], mask.size > 0
        stepping = mask if masked else terminated
        for i in range(envs):
            value, before = np.float64(reward[i]), returns[i]
            good = abs(value) <= max_abs
            current = 0.0 if clear_before & terminated[i] else before * gamma
            current += value if good else 0.0
            samples[i] = current if good else np.nan
            records += abs(current) > largest
            current = 0.0 if clear_after & (terminated[i] | truncated[i]) else current
            returns[i] = before if masked & (not stepping[i]) else current
        if learning:
            one = plain(1)
            _block_moments(samples, mask, plain(0), envs, one, one, np.inf, moments)
            spoiled = _absorb(moments, one, one, mean_at, var_at, count_at, skipped_at, settings)
            for i in range(envs if records else 0):  # a float maximum would not vectorize
                if abs(samples[i]) > largest and (mask.size == 0 or mask[i]):
                    largest = abs(samples[i])
            peak[0] = largest
        keep_alive(scratch)
    if out.size:
        scale_rewards(reward, out, var_at, settings_at, peak_at)
    return spoiled
