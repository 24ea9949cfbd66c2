"""The plain-torch back end: for tracing, transforms and any device. It never branches on a value.

Run eagerly on a GPU, each op costs a launch, so the ops are few. `scripted` and what it calls must
stay within TorchScript.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import graph_ops, interface, slots
from .interface import EMIT, LEARN, ObservePlan, RewardPlan, State, Task
from .torch_internals import is_readable, never_recomputed, untraced

TAKES_ARRAYS = False
_SMALLEST_WEIGHT = 1e-300
_Optional = Tensor | None  # Dynamo in torch 2.4 cannot evaluate this for an inner function


def store(buffer: Tensor, value: Tensor) -> None:
    """Write in place, through a view.

    Dynamo in torch 2.7 to 2.13 takes a 0-dim float64 CPU tensor for a Python float, and silently
    drops its own in-place methods, such as `copy_` and `add_`.
    """
    buffer[...] = value


def work_dtype(x: Tensor) -> torch.dtype:
    """float64 where float32 would lose digits of `x` before the mean is subtracted."""
    wide = x.element_size() == 8 or (x.element_size() == 4 and not x.is_floating_point())
    return torch.float64 if wide else torch.float32


class Settings(NamedTuple):
    """Both by slot. Comparing all flags at once saves ops."""

    value: Tensor
    is_off: Tensor


def _with_flags(settings: Tensor) -> Settings:
    return Settings(settings, settings <= 0.5)


def divisor(var: Tensor, settings: Tensor, peak: Tensor | None = None) -> Tensor:
    floor = settings[slots.STD_FLOOR].clamp(min=slots.SMALLEST_DIVISOR)
    if peak is not None:
        bound = settings[slots.RETURN_BOUND]
        floor = torch.where(bound > 0, torch.maximum(floor, peak / bound), floor)
    return torch.maximum((var + settings[slots.EPS]).sqrt() + settings[slots.STD_OFFSET], floor)


def _clip(setting: Settings) -> Tensor:
    return setting.value[slots.CLIP].masked_fill(setting.is_off[slots.CLIP_ON], math.inf)


def _clipped(y: Tensor, clip: Tensor) -> Tensor:
    if not y.requires_grad:
        return y.clamp(-clip, clip)
    clip = clip.to(y.dtype)  # `clamp` would give NaN a gradient of 0
    return torch.where(y > clip, clip, torch.where(y < -clip, -clip, y))


def _limit(y: Tensor, setting: Settings) -> Tensor:
    y = _clipped(y, _clip(setting))
    is_nan_and_on = (y != y) > setting.is_off[slots.ZERO_NAN]
    return y.masked_fill(is_nan_and_on, 0.0)


def coefficients(mean: Tensor, spread: Tensor, dtype: torch.dtype) -> Tensor:
    """The table for `apply_constants`."""
    return torch.stack(_coefficients(mean, spread, dtype))


def _coefficients(mean: Tensor, spread: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The mean as the sum of two, which keeps its precision in float32, and the scale."""
    high = mean.to(dtype)
    return [high, (mean - high.double()).to(dtype), spread.reciprocal().to(dtype)]


def _aligned(x: Tensor, table: Tensor, inner: int) -> tuple[Tensor, Tensor]:
    """Both, shaped so that each row of the table broadcasts over `x`."""
    # Channels may also be followed by dimensions of size 1, which must not broadcast.
    if inner == 1 and (table.dim() == 1 or x.size(-1) == table.size(-1)):
        return x, table
    return x.reshape(-1, table.size(1), inner), table.unsqueeze(-1)


def _scaled(values: Tensor, table: Tensor) -> Tensor:
    return ((values - table[0]) - table[1]) * table[2]


def apply_constants(
    x: Tensor, table: Tensor, inner: int, clip: float | None, zero_nan: bool
) -> Tensor:
    """Normalize by settings that can no longer change, as an exported file does."""
    x = x if x.dtype == table.dtype else x.to(table.dtype)
    values, table = _aligned(x, table, inner)
    y = _scaled(values, table)
    y = y if values is x else y.view_as(x)
    if clip is not None:
        clip = min(clip, torch.finfo(table.dtype).max)
        y = y.clamp(-clip, clip)
    return torch.where(y.isnan(), 0.0, y) if zero_nan else y


def undo_constants(y: Tensor, table: Tensor, inner: int) -> Tensor:
    values, table = _aligned(y, table, inner)
    x = (values / table[2] + table[1]) + table[0]
    return x if values is y else x.view_as(y)


def _table(
    mean: Tensor, var: Tensor, settings: Tensor, peak: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """The coefficients, the clip, and what NaN becomes. A saved graph's buffers may be cast."""
    setting = _with_flags(settings.double())
    centre = mean.double() if peak is None else torch.zeros_like(mean).double()
    rows = _coefficients(centre, divisor(var.double(), setting.value, peak), dtype)
    zeros = var.isnan().to(dtype)
    rows += [_clip(setting).to(dtype), zeros.masked_fill(setting.is_off[slots.ZERO_NAN], math.nan)]
    # Stacking makes Inductor compute the rows once, not once per element of the batch. On a GPU it
    # does so in one launch only if they all read the same buffer, which they do through `zeros`.
    return torch.stack([row + zeros for row in rows])


def _apply_table(x: Tensor, table: Tensor, inner: int) -> Tensor:
    """Normalizes with no float64 work per element."""
    values, table = _aligned(x.to(table.dtype), table, inner)
    y = _clipped(_scaled(values, table), table[3])
    y = y.masked_fill((y != y) & (table[4] == 0), 0.0)
    # A trace keeps no shape check, but `view_as` fails there if the input was broadcast.
    return y.view_as(x)


def _for_a_graph(
    x: Tensor, mean: Tensor, var: Tensor, settings: Tensor, peak: Tensor | None, inner: int
) -> Tensor:
    with never_recomputed():
        table = _table(mean, var, settings, peak, work_dtype(x))
    return _apply_table(x, table, inner)


def _stacked(tensors: list[Tensor]) -> Tensor:
    with never_recomputed():
        return torch.stack(tensors)


NORMALIZE = graph_ops.transparent(
    "normalize(Tensor x, Tensor mean, Tensor var, Tensor settings, Tensor? peak, int inner) "
    "-> Tensor",
    _for_a_graph,
)
_SNAPSHOT = graph_ops.transparent("snapshot(Tensor[] tensors) -> Tensor", _stacked)


def is_tracing_with_ops() -> bool:
    """Whether Dynamo is tracing a graph that may hold ops of ours."""
    if not torch.compiler.is_dynamo_compiling():
        return False
    from . import while_compiling

    return while_compiling.may_use_ops()


def snapshot(*tensors: Tensor) -> Sequence[Tensor]:
    """Gives values of one shape, which were derived from statistics, for a backward pass to keep.

    A compiled one would rather derive them again, from statistics that may have changed.
    """
    if not torch.compiler.is_dynamo_compiling():
        return tensors
    return (_SNAPSHOT if is_tracing_with_ops() else torch.stack)(list(tensors)).unbind()


def scripted(
    x: Tensor, mean: Tensor, var: Tensor, settings: Tensor, peak: Tensor | None,
    shape: list[int], inner: int,
) -> Tensor:  # fmt: skip
    """Normalize, with the rules for shapes and dtypes, whose usual code TorchScript can't run."""
    if x.dim() < len(shape) or list(x.shape[x.dim() - len(shape) :]) != shape:
        raise ValueError(f"ObsNorm expects trailing shape {shape}, got {x.shape}.")
    if var.element_size() < 4:
        warnings.warn(  # noqa: B028 (TorchScript has no stack levels)
            "A scripted normalizer was cast to 16 bits, which has rounded its statistics and eps, "
            "so its output may be far off. Cast the module before scripting it."
        )
    y = _apply_table(x, _table(mean, var, settings, peak, work_dtype(x)), inner)
    return y.to(x.dtype if x.is_floating_point() else torch.float32)


def _for_onnx(state: State, x: Tensor) -> Tensor:
    """The present formula as constants, because many ONNX runtimes lack float64."""
    with untraced():
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        centre = state.mean if state.peak is None else torch.zeros_like(state.mean)
        spread = divisor(state.var, state.settings, state.peak)
        table, values = coefficients(centre, spread, dtype), state.settings.tolist()
    clip = values[slots.CLIP] if values[slots.CLIP_ON] > 0.5 else None
    return apply_constants(x, table, state.inner, clip, values[slots.ZERO_NAN] > 0.5)


def normalize(state: State, x: Tensor, dtype: torch.dtype) -> Tensor:
    return _normalize(state, x, _with_flags(state.settings), dtype)


def _normalize(state: State, x: Tensor, setting: Settings, dtype: torch.dtype) -> Tensor:
    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        return _for_onnx(state, x).to(dtype)
    statistics = state.mean, state.var, state.settings, state.peak
    if is_tracing_with_ops():
        return NORMALIZE(x, *statistics, state.inner).to(dtype)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return _apply_table(x, _table(*statistics, work_dtype(x)), state.inner).to(dtype)
    # Eagerly, float64 takes five ops fewer than the split mean.
    rows, spread = (
        _rows(state, x),
        _per_feature(state, divisor(state.var, state.settings, state.peak)),
    )
    centred = rows if state.peak is not None else rows - _per_feature(state, state.mean)
    y = _limit((centred / spread).to(work_dtype(x)), setting).to(dtype)
    return y if rows is x else y.reshape(x.shape)


def denormalize(state: State, y: Tensor) -> Tensor:
    mean, spread = snapshot(state.mean, divisor(state.var, state.settings, state.peak))
    x = _rows(state, adopt(y)) * _per_feature(state, spread)
    return (x if state.peak is not None else x + _per_feature(state, mean)).reshape(y.shape)


def _rows(state: State, x: Tensor) -> Tensor:
    """`x` as (outer, features), or (outer, features, inner)."""
    if state.inner > 1:
        return x.reshape(-1, state.features, state.inner)
    return x if x.dim() == 2 and x.size(1) == state.features else x.reshape(-1, state.features)


def _flat(values: Tensor) -> Tensor:
    """A 0-dim tensor would take the other operand's dtype. See also `store`."""
    return values if values.dim() == 1 else values.reshape(-1)


def _per_feature(state: State, values: Tensor) -> Tensor:
    return values.view(-1, 1) if state.inner > 1 else _flat(values)


def merge_into(
    count: Tensor, mean: Tensor, var: Tensor, weight: Tensor, new_mean: Tensor, new_var: Tensor
) -> None:
    """Chan's merge, in place in the first three. A feature without weight stays as it is."""
    count, mean, var, weight = _flat(count), _flat(mean), _flat(var), _flat(weight)
    count.add_(weight)
    share, delta = weight / count.clamp(min=_SMALLEST_WEIGHT), _flat(new_mean) - mean
    if not torch.compiler.is_compiling():
        mean.lerp_(_flat(new_mean), share)  # at a share of 1, a huge old mean rounds nothing
        var.addcmul_(delta, delta * share).lerp_(_flat(new_var), share)
        return
    # Stacked, or torch 2.4's Inductor applies the merge twice to a buffer that two modules share.
    old = torch.stack([mean, var.addcmul(delta, delta * share)])
    merged = old.lerp(torch.stack([_flat(new_mean), _flat(new_var)]), share)
    mean.copy_(merged[0])
    var.copy_(merged[1])


def is_learning(count: Tensor, settings: Tensor, paused: Tensor) -> Tensor:
    return _is_learning(count, _with_flags(settings), paused)


def _is_learning(count: Tensor, setting: Settings, paused: Tensor) -> Tensor:
    until, largest = setting.value[slots.UNTIL], count.max() if count.dim() else count
    is_active = setting.is_off[slots.FROZEN] & (paused <= 0.5)
    return is_active & ((until <= 0) | (largest < until))


def _learn(
    state: State, setting: Settings, rows: Tensor, good: Tensor, offered: Tensor, refine: bool
) -> Tensor:
    """Absorb what is `good` and `offered` of float64 `rows`, and give that, with 0 for the rest."""
    dims = (0, 2) if state.inner > 1 else 0
    usable = good & offered
    n, unusable = usable.sum(dims, dtype=torch.float64), ~usable
    safe_n, kept = n.clamp(min=1), rows.masked_fill(unusable, 0.0)
    batch_mean = kept.sum(dims) / safe_n
    centred = (kept - _per_feature(state, batch_mean)).masked_fill(unusable, 0.0)
    batch_var = (centred * centred).sum(dims) / safe_n
    if refine:  # a sum of float64 values rounds, and a constant's variance must still be 0
        residue = centred.sum(dims) / safe_n
        batch_mean = batch_mean + residue
        batch_var = batch_var.addcmul(residue, residue, value=-1).clamp(min=0)
    _flat(state.skipped).add_((offered ^ usable).sum(dims))

    count, has_values = _flat(state.count), n.sign()
    weight = torch.where(setting.is_off[slots.PER_BATCH], n, has_values)
    count.addcmul_(count * has_values, setting.value[slots.MOMENTUM], value=-1)
    merge_into(count, state.mean, state.var, weight, batch_mean, batch_var)
    return kept


def adopt(x: Tensor) -> Tensor:
    """Booleans and the rarer types take no part in torch's arithmetic."""
    return x if x.is_floating_point() and x.element_size() > 1 else x.to(work_dtype(x))


def plan_observe(state: State, task: Task, x: Tensor, mask: Tensor | None) -> ObservePlan:
    def observe(x: Tensor, mask: _Optional, out: _Optional) -> _Optional:
        is_watched, setting = _look_before(state), _with_flags(state.settings)
        if task.work & LEARN:
            rows = _rows(state, x.detach() if x.requires_grad else x).double()
            offered = _is_learning(state.count, setting, state.paused)
            if mask is not None:
                spread_out = mask.reshape(-1, 1).expand(-1, task.mask_span)
                offered = offered & spread_out.reshape((-1, 1, 1) if state.inner > 1 else (-1, 1))
            good = rows.abs() <= setting.value[slots.MAX_ABS]
            _learn(state, setting, rows, good, offered, work_dtype(x) == torch.float64)
            if is_watched:
                state.watcher.warn_about_skips(state.skipped)
        if not task.work & EMIT:
            return None
        y = _normalize(state, x, setting, task.out_dtype)
        return y if out is None else out.copy_(y)

    return observe


def plan_reward_step(state: State, task: Task, reward: Tensor) -> RewardPlan:
    def step(
        returns: Tensor, reward: Tensor, terminated: Tensor, truncated: _Optional, mask: _Optional
    ) -> _Optional:
        assert state.peak is not None
        is_watched, setting = _look_before(state), _with_flags(state.settings)
        values = _flat((reward.detach() if reward.requires_grad else reward).double().contiguous())
        good, gamma = values.abs() <= setting.value[slots.MAX_ABS], setting.value[slots.GAMMA]
        done = _flat(terminated) if truncated is None else _flat(terminated) | _flat(truncated)
        cleared_before = done & (gamma < 0)
        past = returns.masked_fill(cleared_before, 0.0)
        if task.work & interface.CLEAR_BEFORE_TERMINAL:
            past = past.masked_fill(_flat(terminated), 0.0)
        current = values.masked_fill(~good, 0.0).addcmul(past, gamma.abs())

        offered = _is_learning(state.count, setting, state.paused)
        if not task.work & LEARN:
            offered = torch.zeros_like(offered)
        if mask is not None:
            offered = offered & _flat(mask)
        kept = _learn(state, setting, current[:, None], good[:, None], offered.view(-1, 1), True)
        _flat(state.peak).clamp_(min=torch.linalg.vector_norm(kept, math.inf))

        if task.work & interface.CLEAR_AFTER_DONE:
            current = current.masked_fill(done ^ cleared_before, 0.0)
        if not task.work & interface.ADVANCE_WHEN_IDLE:
            current = torch.where(offered, current, returns)
        elif mask is not None:
            current = torch.where(_flat(mask), current, returns)
        returns.copy_(current)
        if is_watched:
            state.watcher.warn_about_skips(state.skipped)
        return _normalize(state, reward, setting, task.out_dtype) if task.work & EMIT else None

    return step


def _look_before(state: State) -> bool:
    """Checks the state if that costs no host sync, and tells whether it did."""
    is_watched = is_readable(state.mean) and state.mean.is_cpu
    if is_watched:
        state.watcher.warn_if_impossible(state.buffers)
    return is_watched
