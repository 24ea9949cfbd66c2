"""The CPU kernels' output: centred, scaled and clipped rows."""

import numpy as np

from . import slots
from .numba_moments import lane_count
from .numba_primitives import Pointer, advance, as_work_type, data, internal, keep_alive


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
def normalize_rows(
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
    lanes = lane_count(width, outer * inner)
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
