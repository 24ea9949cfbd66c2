"""The CPU kernels' output: centred, scaled and clipped rows.

A table holds three rows of `lanes` (high and low mean, scale), then the clip and a zero.
"""

import numpy as np

from . import slots
from .numba_arguments import Job
from .numba_primitives import (
    Pointer,
    advance,
    as_type_of,
    as_work_type,
    data,
    doubles_at,
    internal,
    is_given,
    is_same,
    keep_alive,
)

MOST_LANES = 1024  # the table must stay in the nearest cache


@internal
def clipped(y: float, clip: float) -> float:
    """NaN stays."""
    y = clip if y > clip else y
    return -clip if y < -clip else y


@internal
def clip_of(settings: Pointer) -> float:
    return settings[slots.CLIP] if settings[slots.CLIP_ON] > 0.5 else np.inf


@internal
def scale_of(var: float, eps: float, offset: float, floor: float) -> float:
    return 1.0 / max(np.sqrt(var + eps) + offset, floor)


@internal
def _apply(
    x: Pointer, out: Pointer, slopes: Pointer, size: int, lanes: int, table: Pointer
) -> None:
    """A slope is the scale, or 0 where the clip took the value's place."""
    low, scale = advance(table, lanes), advance(table, 2 * lanes)
    clip, zero = table[3 * lanes], table[3 * lanes + 1]
    if is_given(slopes):
        for j in range(size):
            factor = scale[j]
            y = ((x[j] - table[j]) - low[j]) * factor
            out[j], slopes[j] = clipped(y, clip), zero if abs(y) > clip else factor
    else:
        for j in range(size):
            out[j] = clipped(((x[j] - table[j]) - low[j]) * scale[j], clip)


@internal
def _fill_table(job: Job, table: Pointer, lanes: int, first: int, width: int) -> None:
    """With `width` features from the `first`, repeated across the lanes."""
    settings = doubles_at(job.settings_at)
    mean, var = advance(doubles_at(job.mean_at), first), advance(doubles_at(job.var_at), first)
    eps, offset = settings[slots.EPS], settings[slots.STD_OFFSET]
    floor = max(settings[slots.STD_FLOOR], slots.SMALLEST_DIVISOR)
    if job.peak_at and settings[slots.RETURN_BOUND] > 0:
        floor = max(floor, doubles_at(job.peak_at)[0] / settings[slots.RETURN_BOUND])
    high, low, scale = table, advance(table, lanes), advance(table, 2 * lanes)
    for j in range(width):
        high[j] = mean[j]
        low[j] = mean[j] - high[j]
        scale[j] = scale_of(var[j], eps, offset, floor)
    if job.peak_at:  # rewards are not centred
        high[0] = low[0] = 0.0
    while width < lanes:
        for j in range(width):
            high[width + j], low[width + j], scale[width + j] = high[j], low[j], scale[j]
        width *= 2
    table[3 * lanes] = clip_of(settings)
    table[3 * lanes + 1] = 0.0


@internal
def _lane_count(width: int, samples: int) -> int:
    """Rows are folded until vectors fit them without a remainder, if that repays the table."""
    lanes = width
    while (lanes < 256 or lanes % 32) and 2 * lanes <= MOST_LANES and 8 * lanes <= samples * width:
        lanes *= 2
    return lanes


@internal
def normalize_rows(job: Job, x: Pointer, out: Pointer, slopes: Pointer, outer: int) -> None:
    features, inner = job.features, job.inner
    width = features if inner == 1 else 1
    runs, length = (1, outer * features) if inner == 1 else (outer, inner)
    lanes = _lane_count(width, length // width)
    scratch = np.empty(4 * lanes + 2)
    table = as_work_type(data(scratch), x)
    copied = as_type_of(advance(data(scratch), 3 * lanes + 2), x)
    for feature in range(0, features, width):
        _fill_table(job, table, lanes, feature, width)
        for run in range(runs):
            for start in range(0, length, lanes):
                size, at = min(lanes, length - start), (run * features + feature) * inner + start
                source, target = advance(x, at), advance(out, at)
                if is_same(source, target):  # the loop would not be vectorized in place
                    for j in range(size):
                        copied[j] = source[j]
                    source = copied
                own_slopes = advance(slopes, at) if is_given(slopes) else slopes
                _apply(source, target, own_slopes, size, lanes, table)
    keep_alive(scratch)
    if doubles_at(job.settings_at)[slots.ZERO_NAN] > 0.5:
        _zero_nan(out, slopes, outer * features * inner)


@internal
def _zero_nan(out: Pointer, slopes: Pointer, size: int) -> None:
    for j in range(size if is_given(slopes) else 0):
        slopes[j] = slopes[j] if out[j] == out[j] else 0.0
    for j in range(size):
        out[j] = out[j] if out[j] == out[j] else 0.0
