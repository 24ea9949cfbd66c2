"""The CPU kernels that Python calls. Each returns the bits of any trouble that it met."""

import numpy as np

from . import slots
from .interface import ADVANCE_WHEN_IDLE, CLEAR_AFTER_DONE, CLEAR_BEFORE_TERMINAL, LEARN
from .numba_arguments import Job, Memory
from .numba_moments import absorb, block_moments, is_impossible, is_learning
from .numba_primitives import (
    Array,
    Pointer,
    advance,
    as_type_of,
    data,
    doubles_at,
    entry,
    entry_without_gil,
    internal,
    is_given,
    keep_alive,
    nothing_like,
    runtime_int,
)
from .numba_scaling import normalize_rows

SKIPPED = 1
IMPOSSIBLE = 2

BLOCK_ELEMENTS = 1 << 18
MIN_BLOCK_SAMPLES = 256
MAX_BLOCKS = 64


@internal
def _check_has_memory(job: Job, x: Pointer) -> None:
    if job.outer and not is_given(x):
        raise ValueError("The input tensor has no memory. Was its storage freed?")


@internal
def _block_rows(job: Job) -> int:
    """Rows per block. It follows from the shape alone, so any thread count gives the same bits."""
    least = max(BLOCK_ELEMENTS // (job.features * job.inner), MIN_BLOCK_SAMPLES // job.inner)
    return max(least, job.outer // MAX_BLOCKS + 1)


@internal
def _measure(job: Job, x: Pointer, mask: Pointer, table: Pointer, first: int, last: int) -> None:
    rows, max_abs = _block_rows(job), doubles_at(job.settings_at)[slots.MAX_ABS]
    for block in range(first, last):
        start, stop = block * rows, min(block * rows + rows, job.outer)
        moments = advance(table, 4 * job.features * block)
        block_moments(x, mask, start, stop, job.features, job.inner, max_abs, moments)


@internal
def _gathered(job: Job, x: Pointer) -> Array:
    """The rows of a strided `x`, side by side, in memory that serves for any dtype."""
    size = job.outer * job.features * job.inner
    scratch = np.empty(size)
    for row in range(size // job.row_length):
        source = advance(x, row * job.row_stride)
        target = advance(as_type_of(data(scratch), x), row * job.row_length)
        for j in range(job.row_length):
            target[j] = source[j]
    return scratch


@internal
def _observe(job: Job, x: Pointer, mask: Pointer, out: Pointer, slopes: Pointer) -> int:
    trouble = IMPOSSIBLE * is_impossible(job)
    if job.work & LEARN and job.outer and is_learning(job):
        blocks = -(-job.outer // _block_rows(job))
        table = np.empty(4 * job.features * blocks)
        _measure(job, x, mask, data(table), runtime_int(0), blocks)
        trouble |= SKIPPED * absorb(job, data(table), blocks)
        keep_alive(table)
    if is_given(out):
        normalize_rows(job, x, out, slopes, job.outer)
    return trouble


@entry
def observe(packed: Memory, x: Memory, mask: Memory, out: Memory, slopes: Memory) -> int:
    """The whole job in one call."""
    job = data(packed)[0]
    _check_has_memory(job, data(x))
    if not job.row_stride:
        return _observe(job, data(x), data(mask), data(out), data(slopes))
    rows = _gathered(job, data(x))
    trouble = _observe(job, as_type_of(data(rows), data(x)), data(mask), data(out), data(slopes))
    keep_alive(rows)
    return trouble


# The same in steps, of which threads share the long ones.


@entry
def count_blocks(packed: Memory, x: Memory) -> int:
    job = data(packed)[0]
    _check_has_memory(job, data(x))
    return -(-job.outer // _block_rows(job)) if job.work & LEARN and is_learning(job) else 0


@entry_without_gil
def measure_blocks(
    packed: Memory, x: Memory, mask: Memory, table: Memory, first: int, last: int
) -> None:
    job = data(packed)[0]
    _measure(job, data(x), data(mask), data(table), first, last)


@entry
def absorb_blocks(packed: Memory, table: Memory, blocks: int) -> int:
    job = data(packed)[0]
    trouble = IMPOSSIBLE * is_impossible(job)
    if blocks and is_learning(job):
        trouble |= SKIPPED * absorb(job, data(table), blocks)
    return trouble


@entry_without_gil
def normalize(
    packed: Memory, x: Memory, out: Memory, slopes: Memory, first: int, last: int
) -> None:
    job = data(packed)[0]
    start, own_slopes = first * job.features * job.inner, data(slopes)
    if is_given(own_slopes):
        own_slopes = advance(own_slopes, start)
    source, target = advance(data(x), start), advance(data(out), start)
    normalize_rows(job, source, target, own_slopes, last - first)


@internal
def _reward_step(
    job: Job, returns: Pointer, reward: Pointer,
    terminated: Pointer, truncated: Pointer, mask: Pointer, out: Pointer,
) -> int:  # fmt: skip
    settings, envs = doubles_at(job.settings_at), job.outer
    trouble = IMPOSSIBLE * is_impossible(job)
    learning = job.work & LEARN != 0 and is_learning(job)
    if learning or job.work & ADVANCE_WHEN_IDLE:
        gamma, max_abs = abs(settings[slots.GAMMA]), settings[slots.MAX_ABS]
        before_done = settings[slots.GAMMA] < 0
        before_terminal = job.work & CLEAR_BEFORE_TERMINAL != 0
        after_done = job.work & CLEAR_AFTER_DONE != 0 and not before_done
        scratch = np.empty(envs + 4)
        samples, moments = data(scratch), advance(data(scratch), envs)
        peak, records = doubles_at(job.peak_at), 0
        largest, masked = peak[0], is_given(mask)
        # Stand-ins for what is absent keep the loop free of branches.
        stepping = mask if masked else terminated
        cut_short = truncated if is_given(truncated) else terminated
        for i in range(envs):
            value, before = np.float64(reward[i]), returns[i]
            good = abs(value) <= max_abs
            done = (terminated[i] | cut_short[i]) != 0
            is_cleared = (before_done & done) | (before_terminal & (terminated[i] != 0))
            current = 0.0 if is_cleared else before * gamma
            current += value if good else 0.0
            samples[i] = current if good else np.nan
            records += abs(current) > largest
            current = 0.0 if after_done & done else current
            returns[i] = before if masked & (stepping[i] == 0) else current
        if learning:
            one = runtime_int(1)
            block_moments(samples, mask, runtime_int(0), envs, one, one, np.inf, moments)
            trouble |= SKIPPED * absorb(job, moments, one)
            for i in range(envs if records else 0):  # a float maximum would not vectorize
                if abs(samples[i]) > largest and (not masked or mask[i]):
                    largest = abs(samples[i])
            peak[0] = largest
        keep_alive(scratch)
    if is_given(out):
        normalize_rows(job, reward, out, nothing_like(out), envs)
    return trouble


@entry
def reward_step(
    packed: Memory, returns: Memory, reward: Memory,
    terminated: Memory, truncated: Memory, mask: Memory, out: Memory,
) -> int:  # fmt: skip
    job = data(packed)[0]
    _check_has_memory(job, data(reward))
    rows = _gathered(job, data(reward)) if job.row_stride else np.empty(0)
    values = as_type_of(data(rows), data(reward)) if job.row_stride else data(reward)
    trouble = _reward_step(
        job, data(returns), values, data(terminated), data(truncated), data(mask), data(out)
    )
    keep_alive(rows)
    return trouble
