"""The CPU kernels that Python calls. Arguments named `*_at` are addresses."""

import numpy as np
from numba import carray

from . import slots
from .interface import ADVANCE_WHEN_IDLE, CLEAR_AFTER_DONE, CLEAR_BEFORE_TERMINAL, LEARN
from .numba_moments import absorb, block_moments, count_limit, is_active
from .numba_primitives import (
    Array,
    advance,
    data,
    doubles_at,
    entry,
    entry_without_gil,
    flags_at,
    floats_at,
    keep_alive,
    plain,
)
from .numba_scaling import normalize_rows

BLOCK_ELEMENTS = 1 << 18
MIN_BLOCK_SAMPLES = 256
MAX_BLOCKS = 64


@entry
def block_rows(outer: int, features: int, inner: int) -> int:
    """Rows per block. It follows from the shape alone, so any thread count gives the same bits."""
    least = max(BLOCK_ELEMENTS // (features * inner), MIN_BLOCK_SAMPLES // inner)
    return max(least, outer // MAX_BLOCKS + 1)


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
        block_moments(data(x), mask, start, stop, features, inner, max_abs, moments)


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
    return is_active(settings, paused_at) and absorb(
        data(table), blocks, features, mean_at, var_at, count_at, skipped_at, settings
    )


@entry_without_gil
def normalize(
    x: Array, out: Array, features: int, inner: int, mean_at: int, var_at: int, settings_at: int
) -> None:
    settings, outer = doubles_at(settings_at), x.size // (features * inner)
    mean, var, floor = doubles_at(mean_at), doubles_at(var_at), settings[slots.STD_FLOOR]
    normalize_rows(data(x), data(out), outer, features, inner, mean, var, floor, settings)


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
    if learn and outer and is_active(settings, paused_at):
        rows, max_abs = block_rows(outer, features, inner), settings[slots.MAX_ABS]
        blocks = -(-outer // rows)
        table = np.empty(4 * features * blocks)
        for block in range(blocks):
            start, stop = block * rows, min(block * rows + rows, outer)
            moments = advance(data(table), 4 * features * block)
            block_moments(data(x), mask, start, stop, features, inner, max_abs, moments)
        spoiled = absorb(
            data(table), blocks, features, mean_at, var_at, count_at, skipped_at, settings
        )
        keep_alive(table)
    if out.size:
        mean, var, floor = doubles_at(mean_at), doubles_at(var_at), settings[slots.STD_FLOOR]
        normalize_rows(data(x), data(out), outer, features, inner, mean, var, floor, settings)
    return spoiled


@entry
def observe_at(
    x_at: int, out_at: int, size: int, learn: bool, features: int, inner: int,
    mean_at: int, var_at: int, count_at: int, skipped_at: int, settings_at: int, paused_at: int,
) -> bool:  # fmt: skip
    """For float32 tensors, whose conversion to arrays and back costs more than a small batch."""
    x, out = carray(floats_at(x_at), size), carray(floats_at(out_at), size)
    return bool(observe(
        x, out, carray(flags_at(x_at), 0), learn, features, inner,
        mean_at, var_at, count_at, skipped_at, settings_at, paused_at,
    ))  # fmt: skip


@entry
def scale_rewards(reward: Array, out: Array, var_at: int, settings_at: int, peak_at: int) -> None:
    settings = doubles_at(settings_at)
    floor, bound = settings[slots.STD_FLOOR], settings[slots.RETURN_BOUND]
    if bound > 0:
        floor = max(floor, doubles_at(peak_at)[0] / bound)
    no_mean = np.empty(1)
    no_mean[0] = 0.0
    one, var = plain(1), doubles_at(var_at)
    normalize_rows(data(reward), data(out), out.size, one, one, data(no_mean), var, floor, settings)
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
        and is_active(settings, paused_at)
        and doubles_at(count_at)[0] < count_limit(settings)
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
            block_moments(samples, mask, plain(0), envs, one, one, np.inf, moments)
            spoiled = absorb(moments, one, one, mean_at, var_at, count_at, skipped_at, settings)
            for i in range(envs if records else 0):  # a float maximum would not vectorize
                if abs(samples[i]) > largest and (mask.size == 0 or mask[i]):
                    largest = abs(samples[i])
            peak[0] = largest
        keep_alive(scratch)
    if out.size:
        scale_rewards(reward, out, var_at, settings_at, peak_at)
    return spoiled
