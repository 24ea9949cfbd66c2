"""The CPU kernels' learning: moments of a block of rows, and their merge into the state.

Narrow rows are folded into wide ones of up to `LANES` values, so that inner loops vectorize at any
width. Moments are tables of four rows: count, mean, sum of squared deviations, skipped.
"""

from typing import Any

import numpy as np

from . import slots
from .numba_arguments import Job
from .numba_primitives import (
    Pointer,
    advance,
    data,
    doubles_at,
    internal,
    is_given,
    keep_alive,
    multiply_add,
)

LANES = 512


@internal
def _lane_count(width: int, samples: int) -> int:
    """A power-of-two number of rows, which leaves vector loops no remainder at most widths."""
    rows = 1
    while 2 * rows * width <= LANES and 32 * rows <= samples:
        rows *= 2
    return rows * width


@internal
def _accumulate(
    x: Pointer, length: int, lanes: int, shift: Pointer, total: Pointer, squares: Pointer
) -> None:
    # Subtracting by multiply-add gives the same bits, and spares the adders, which are the limit.
    start, minus_one = 0, -lanes / lanes  # the compiler must not know its value
    while start + 4 * lanes <= length:
        first = advance(x, start)
        second = advance(first, lanes)
        third = advance(second, lanes)
        fourth = advance(third, lanes)
        for j in range(lanes):
            k = shift[j]
            a, b = multiply_add(k, minus_one, first[j]), multiply_add(k, minus_one, second[j])
            c, d = multiply_add(k, minus_one, third[j]), multiply_add(k, minus_one, fourth[j])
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
    x: Pointer, mask: Pointer, start: int, stop: int, features: int, inner: int, max_abs: float
) -> tuple[float, float, float]:
    """(count, mean, squared deviations) of the feature that `x` points at, testing each value."""
    n = shift = total = squares = 0.0
    for row in range(start, stop):
        if not is_given(mask) or mask[row]:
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
def block_moments(
    x: Pointer,
    mask: Pointer,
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
    while is_given(mask) and start < stop and not mask[start]:
        start += 1
    if start == stop:
        return
    width = features if inner == 1 else 1
    lanes = _lane_count(width, (stop - start) * inner)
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
            if not is_given(mask) or mask[row]:
                if inner == 1:  # neighbouring rows form one run in memory
                    end = end if is_given(mask) else stop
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
    # A mean that is wholly forgotten must not round the new one, as a huge one would.
    return total, mean + delta * new_share if count > 0 else new_mean, pooled_var


@internal
def is_learning(job: Job) -> bool:
    settings, count = doubles_at(job.settings_at), doubles_at(job.count_at)
    until, reached = settings[slots.UNTIL], False
    for j in range(job.features if until > 0 else 0):
        reached |= count[j] >= until
    return settings[slots.FROZEN] <= 0.5 and doubles_at(job.paused_at)[0] <= 0.5 and not reached


@internal
def is_impossible(job: Any) -> bool:
    """Whether no data could give this state. `Alerts.warn_if_impossible` has the same rule.

    `job` is a `Job`, or another record with its `features` and the addresses of its moments.
    """
    mean, var, count = doubles_at(job.mean_at), doubles_at(job.var_at), doubles_at(job.count_at)
    possible = 0
    for j in range(job.features):
        is_finite = abs(mean[j]) + var[j] + count[j] < np.inf
        possible += is_finite & (var[j] >= 0) & (count[j] >= 0) & (var[j] + count[j] > 0)
    return possible < job.features


@internal
def absorb(job: Job, table: Pointer, blocks: int) -> bool:
    """Merge the blocks' moments into the state, and tell whether a value was skipped."""
    features, settings = job.features, doubles_at(job.settings_at)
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

    mean, var = doubles_at(job.mean_at), doubles_at(job.var_at)
    count, skipped = doubles_at(job.count_at), doubles_at(job.skipped_at)
    decay = 1.0 - settings[slots.MOMENTUM]
    heaviest = 1.0 if settings[slots.PER_BATCH] > 0.5 else np.inf
    spoiled = 0
    for j in range(features):
        skipped[j] += bad[j]
        spoiled += bad[j] > 0
    for j in range(features):
        old = count[j], mean[j], var[j]
        new = _pool(old[0] * decay, old[1], old[2], min(n[j], heaviest), means[j], spreads[j])
        count[j], mean[j], var[j] = new if n[j] > 0 else old
    return spoiled > 0
