"""The CPU kernel that runs a whole `Program`, on a tile of rows at a time.

A tile's activations are float32, and stay in the cache from layer to layer. A row never meets
another, so NaN stays in its row.
"""

from typing import NamedTuple

import numpy as np
from numba import float32, types

from . import slots
from .numba_activations import activate
from .numba_arguments import Memory, record_type
from .numba_cells import finish_gru, finish_lstm
from .numba_guards import guards_hold
from .numba_linear import LANES, MOST_ROWS, ROWS_TOGETHER, linear_by_features, linear_by_rows
from .numba_moments import is_impossible
from .numba_primitives import (
    Pointer,
    address_of,
    advance,
    data,
    doubles_at,
    entry,
    floats_at,
    integers_at,
    internal,
    keep_alive,
    pointer_reader,
)
from .numba_scaling import clip_of, clipped, scale_of
from .program import RECURRENT, WITH_OPERAND, Op

# The bits of what a call reports.
STALE = 1  # a guard has failed, and nothing was run
IMPOSSIBLE = 2
BLANK = 4

CACHE_LINE = 64

_release_gil = types.ExternalFunction("PyEval_SaveThread", types.intp())
_take_gil = types.ExternalFunction("PyEval_RestoreThread", types.void(types.intp))


class PolicyJob(NamedTuple):
    """What a plan knows of its calls. Fields named `*_at` are addresses."""

    guards_at: int
    segments_at: int
    segments: int
    steps_at: int
    steps: int
    inputs: int
    widest: int  # the most features that a step writes
    outputs: int
    state_size: int  # of one row, for all cells
    few_rows: int  # up to these, dot products beat a vector of rows that is partly empty
    gives_integers: int
    takes_doubles: int
    releases_gil: int


class PackedSegment(NamedTuple):
    features: int
    limit_at: int
    mean_at: int  # this and the rest are 0 for columns that are not normalized
    var_at: int
    count_at: int
    settings_at: int


class PackedStep(NamedTuple):
    op: int
    inputs: int
    outputs: int
    a_at: int
    b_at: int
    a_stride: int  # 0 where one operand stands for all features
    state_size: int


class Tile(NamedTuple):
    """Rows that go through the steps together. Each block is (features, rows), and one of the two
    numbers is 1: a few rows have a block each, and many share one.
    """

    blocks: int
    rows: int


class States(NamedTuple):
    """The states of a tile's `rows`, before and after the step."""

    old: Pointer
    new: Pointer
    rows: int


_segments_at = pointer_reader(record_type(PackedSegment))
_steps_at = pointer_reader(record_type(PackedStep))


@internal
def _fill_scales(job: PolicyJob, scales: Pointer) -> int:
    """Computes each column's factor, and returns any trouble with the statistics."""
    trouble = 0
    for i in range(job.segments):
        segment = _segments_at(job.segments_at)[i]
        if segment.mean_at:
            var, settings = doubles_at(segment.var_at), doubles_at(segment.settings_at)
            eps, offset = settings[slots.EPS], settings[slots.STD_OFFSET]
            floor = max(settings[slots.STD_FLOOR], slots.SMALLEST_DIVISOR)
            for j in range(segment.features):
                scales[j] = scale_of(var[j], eps, offset, floor)
            trouble |= IMPOSSIBLE * is_impossible(segment)
            trouble |= BLANK * (doubles_at(segment.count_at)[0] == 0)
        scales = advance(scales, segment.features)
    return trouble


@internal
def _normalize_row(job: PolicyJob, x: Pointer, scales: Pointer, y: Pointer) -> None:
    for i in range(job.segments):
        segment = _segments_at(job.segments_at)[i]
        limit, width = doubles_at(segment.limit_at)[0], segment.features
        if segment.mean_at:
            mean, settings = doubles_at(segment.mean_at), doubles_at(segment.settings_at)
            clip, for_nan = clip_of(settings), 0.0 if settings[slots.ZERO_NAN] > 0.5 else np.nan
            for j in range(width):
                value = clipped((clipped(x[j], limit) - mean[j]) * scales[j], clip)
                y[j] = value if value == value else for_nan
        else:
            for j in range(width):
                y[j] = clipped(x[j], limit)
        x, scales, y = advance(x, width), advance(scales, width), advance(y, width)


@internal
def _combine(op: int, x: Pointer, size: int, operands: Pointer) -> None:
    """Applies an op of two arguments, in place. NaN in either gives NaN."""
    if op == Op.ADD:
        for i in range(size):
            x[i] += operands[i]
    elif op == Op.SUBTRACT:
        for i in range(size):
            x[i] -= operands[i]
    elif op == Op.MULTIPLY:
        for i in range(size):
            x[i] *= operands[i]
    elif op == Op.DIVIDE:
        for i in range(size):
            x[i] /= operands[i]
    elif op == Op.AT_LEAST:
        for i in range(size):
            x[i] = x[i] if (x[i] >= operands[i]) | (x[i] != x[i]) else operands[i]
    else:
        for i in range(size):
            x[i] = x[i] if (x[i] <= operands[i]) | (x[i] != x[i]) else operands[i]


@internal
def _spread(step: PackedStep, rows: int, spare: Pointer) -> Pointer:
    """Gives the step's operand in the layout of the activations."""
    operands = floats_at(step.a_at)
    if rows == 1 and step.a_stride:
        return operands
    for j in range(step.inputs):
        operand = operands[j * step.a_stride]
        for row in range(rows):
            spare[j * rows + row] = operand
    return spare


@internal
def _standardize(x: Pointer, features: int, rows: int, eps: float, scratch: Pointer) -> None:
    """Gives each row a mean of 0 and a variance of 1, by sums in float64."""
    # One row is folded, so that its sums also fill a vector.
    lanes = LANES if rows == 1 else rows
    sums, squares, size = scratch, advance(scratch, lanes), features * rows
    for lane in range(lanes):
        sums[lane] = squares[lane] = 0.0
    for start in range(0, size, lanes):
        for lane in range(min(lanes, size - start)):
            value = np.float64(x[start + lane])
            sums[lane] += value
            squares[lane] += value * value
    for lane in range(rows, lanes):
        sums[0] += sums[lane]
        squares[0] += squares[lane]
    means, scales = sums, squares
    for row in range(rows):
        means[row] = sums[row] / features
        var = squares[row] / features - means[row] * means[row]
        scales[row] = 1.0 / np.sqrt((0.0 if var < 0.0 else var) + eps)
    for lane in range(rows, lanes):
        means[lane], scales[lane] = means[0], scales[0]
    for start in range(0, size, lanes):
        for lane in range(min(lanes, size - start)):
            x[start + lane] = (x[start + lane] - means[lane]) * scales[lane]


@internal
def _denormalize(step: PackedStep, x: Pointer, rows: int) -> None:
    segment = _segments_at(step.a_at)[0]
    mean, var = doubles_at(segment.mean_at), doubles_at(segment.var_at)
    settings = doubles_at(segment.settings_at)
    floor = max(settings[slots.STD_FLOOR], slots.SMALLEST_DIVISOR)
    for feature in range(segment.features):
        divisor = 1 / scale_of(var[feature], settings[slots.EPS], settings[slots.STD_OFFSET], floor)
        for j in range(feature, step.inputs, segment.features):
            for at in range(j * rows, (j + 1) * rows):
                x[at] = x[at] * divisor + mean[feature]


@internal
def _argmax(step: PackedStep, x: Pointer, y: Pointer, rows: int) -> None:
    """As in torch, the first of the largest values wins, and NaN is the largest."""
    for group in range(step.outputs):
        choices, start = integers_at(step.a_at)[group], integers_at(step.b_at)[group]
        for row in range(rows):
            best, largest = 0, x[row]
            for choice in range(1, choices):
                value = x[choice * rows + row]
                if largest == largest and not value <= largest:
                    best, largest = choice, value
            y[group * rows + row] = start + best
        x = advance(x, choices * rows)


@internal
def _linear(
    job: PolicyJob, tile: Tile, step: PackedStep, x: Pointer, y: Pointer, inputs: int, outputs: int
) -> None:
    weight, bias = floats_at(step.a_at), floats_at(step.b_at)
    if tile.rows == 1:
        linear_by_rows(weight, bias, x, y, inputs, outputs, tile.blocks, job.widest)
    else:
        linear_by_features(weight, bias, x, y, inputs, outputs, tile.rows)


@internal
def _cell(
    job: PolicyJob, tile: Tile, step: PackedStep, x: Pointer, spare: Pointer, states: States
) -> None:
    """Brings the cell's state into the tile behind its gates, steps it, and stores it again."""
    blocks, rows = tile
    state, row_stride = advance(x, step.inputs * rows), job.widest if rows == 1 else 1
    for row in range(blocks * rows):
        own, old = advance(state, row * row_stride), advance(states.old, row * job.state_size)
        for j in range(step.state_size):
            own[j * rows] = old[j] if row < states.rows else float32(0)
    _linear(job, tile, step, state, spare, step.outputs, step.inputs)
    for at in range(0, blocks * job.widest, job.widest):
        if step.op == Op.LSTM:
            finish_lstm(advance(x, at), advance(spare, at), step.outputs * rows)
        else:
            finish_gru(advance(x, at), advance(spare, at), step.outputs * rows)
    for row in range(states.rows):
        own, new = advance(state, row * row_stride), advance(states.new, row * job.state_size)
        for j in range(step.state_size):
            new[j] = own[j * rows]


@internal
def _run_steps(
    job: PolicyJob, tile: Tile, x: Pointer, spare: Pointer, scratch: Pointer, states: States
) -> Pointer:
    """Returns whichever of `x` and `spare` holds the result."""
    blocks, rows = tile
    for i in range(job.steps):
        step = _steps_at(job.steps_at)[i]
        a, b = floats_at(step.a_at), floats_at(step.b_at)
        if step.op == Op.LINEAR:
            _linear(job, tile, step, x, spare, step.inputs, step.outputs)
        elif step.op in RECURRENT:
            _cell(job, tile, step, x, spare, states)
            old, new = advance(states.old, step.state_size), advance(states.new, step.state_size)
            states = States(old, new, states.rows)
        else:
            for at in range(0, blocks * job.widest, job.widest):
                values, own_spare = advance(x, at), advance(spare, at)
                if step.op == Op.ARGMAX:
                    _argmax(step, values, own_spare, rows)
                elif step.op == Op.STANDARDIZE:
                    _standardize(values, step.inputs, rows, a[0], scratch)
                elif step.op == Op.DENORMALIZE:
                    _denormalize(step, values, rows)
                elif step.op in WITH_OPERAND:
                    _combine(step.op, values, step.inputs * rows, _spread(step, rows, own_spare))
                else:
                    activate(step.op, values, step.inputs * rows, a[0], b[0])
        if step.op == Op.LINEAR or step.op == Op.ARGMAX:
            x, spare = spare, x
    return x


@internal
def _next_tile(job: PolicyJob, remaining: int) -> Tile:
    if remaining <= job.few_rows:
        return Tile(remaining + -remaining % ROWS_TOGETHER if remaining > 1 else 1, 1)
    if remaining > MOST_ROWS - LANES + job.few_rows:
        return Tile(1, MOST_ROWS)
    return Tile(1, 2 * LANES if remaining > LANES + job.few_rows else LANES)


@internal
def _run_rows(
    job: PolicyJob, x_at: int, out_at: int, old: Pointer, new: Pointer, first: int, last: int
) -> int:
    tile = _next_tile(job, last - first)  # no later one is larger
    size = job.widest * tile.blocks * tile.rows
    memory = np.empty(CACHE_LINE + size + job.inputs + 2 * MOST_ROWS)
    start = address_of(data(memory)) + CACHE_LINE & -CACHE_LINE
    x, scales = floats_at(start), advance(doubles_at(start), size)
    spare, scratch = advance(x, size), advance(scales, job.inputs)
    trouble = _fill_scales(job, scales)
    while first < last:
        tile = _next_tile(job, last - first)
        room, row_stride = tile.blocks * tile.rows, job.widest if tile.rows == 1 else 1
        used = min(room, last - first)
        for row in range(used):
            at, y = (first + row) * job.inputs, advance(x, row * row_stride)
            normalized = y if tile.rows == 1 else spare
            if job.takes_doubles:
                _normalize_row(job, advance(doubles_at(x_at), at), scales, normalized)
            else:
                _normalize_row(job, advance(floats_at(x_at), at), scales, normalized)
            for j in range(job.inputs if tile.rows > 1 else 0):
                y[j * tile.rows] = normalized[j]
        for row in range(used, room):  # leftovers could be denormal, which is slow
            for j in range(job.inputs):
                x[row * row_stride + j * tile.rows] = float32(0)
        at = first * job.state_size
        states = States(advance(old, at), advance(new, at), used)
        result = _run_steps(job, tile, x, spare, scratch, states)
        for row in range(used):
            at, y = (first + row) * job.outputs, advance(result, row * row_stride)
            for j in range(job.outputs):
                if job.gives_integers:
                    integers_at(out_at)[at + j] = y[j * tile.rows]
                else:
                    floats_at(out_at)[at + j] = y[j * tile.rows]
        first += used
    keep_alive(memory)
    return trouble


@entry
def run(
    packed: Memory, x: Memory, out: Memory, state: Memory, new_state: Memory, first: int, last: int
) -> int:
    """Fills `out` and `new_state` from row `first` to before `last`, unless a guard fails."""
    job = data(packed)[0]
    if not guards_hold(integers_at(job.guards_at)):
        return STALE
    thread = _release_gil() if job.releases_gil else 0
    x_at, out_at = address_of(data(x)), address_of(data(out))
    trouble = _run_rows(job, x_at, out_at, data(state), data(new_state), first, last)
    if job.releases_gil:
        _take_gil(thread)
    return trouble
