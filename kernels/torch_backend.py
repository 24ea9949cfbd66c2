"""The plain-torch back end: for tracing, gradients and any device. It never branches on a value.

`scripted` and what it calls must stay within TorchScript.
"""

import math

import torch
from torch import Tensor

from . import interface, slots
from .interface import State

TAKES_ARRAYS = False
Shortcut = None


def store(buffer: Tensor, value: Tensor) -> None:
    """Write in place, through a view.

    Dynamo in torch 2.7 to 2.13 takes a 0-dim float64 CPU tensor for a Python float, and silently
    drops its own in-place methods, such as `copy_` and `add_`.
    """
    buffer[...] = value


def divisor(var: Tensor, settings: Tensor) -> Tensor:
    spread = (var + settings[slots.EPS]).sqrt() + settings[slots.STD_OFFSET]
    return torch.maximum(spread, settings[slots.STD_FLOOR]).clamp(min=slots.SMALLEST_DIVISOR)


def reward_divisor(var: Tensor, settings: Tensor, peak: Tensor) -> Tensor:
    bound = settings[slots.RETURN_BOUND]
    return torch.maximum(divisor(var, settings), torch.where(bound > 0, peak / bound, 0.0))


def work_dtype(x: Tensor) -> torch.dtype:
    """float64 where float32 would lose digits of `x` before the mean is subtracted."""
    wide = x.element_size() == 8 or (x.element_size() == 4 and not x.is_floating_point())
    return torch.float64 if wide else torch.float32


def limit(y: Tensor, settings: Tensor) -> Tensor:
    clip = torch.where(settings[slots.CLIP_ON] > 0.5, settings[slots.CLIP], math.inf).to(y.dtype)
    y = torch.where(y > clip, clip, torch.where(y < -clip, -clip, y))
    return torch.where((y != y) & (settings[slots.ZERO_NAN] > 0.5), 0.0, y)


def coefficients(mean: Tensor, var: Tensor, settings: Tensor, dtype: torch.dtype) -> Tensor:
    """Rows (high, low, scale) of `((x - high) - low) * scale`, exact in float32 at large means."""
    high = mean.to(dtype)
    low = (mean - high.double()).to(dtype)
    # Stacking makes Inductor compute these once, not once per element of the batch.
    return torch.stack([high, low, divisor(var, settings).reciprocal().to(dtype)])


def apply_coefficients(x: Tensor, table: Tensor, inner: int) -> Tensor:
    # Channels may also be followed by dimensions of size 1, which must not broadcast.
    if inner == 1 and (table.dim() == 1 or x.size(-1) == table.size(-1)):
        return ((x - table[0]) - table[1]) * table[2]
    table = table.unsqueeze(-1)
    return (((x.reshape(-1, table.size(1), inner) - table[0]) - table[1]) * table[2]).view_as(x)


def normalize(x: Tensor, mean: Tensor, var: Tensor, settings: Tensor, inner: int) -> Tensor:
    dtype = work_dtype(x)
    table = coefficients(mean, var, settings, dtype)
    # A trace keeps no shape check, but `view_as` fails there if the input was broadcast.
    return limit(apply_coefficients(x.to(dtype), table, inner), settings).view_as(x)


def scripted(
    x: Tensor, mean: Tensor, var: Tensor, settings: Tensor, shape: list[int], inner: int
) -> Tensor:
    """`normalize` with the rules for shapes and dtypes, whose usual code TorchScript can't run."""
    if x.dim() < len(shape) or list(x.shape[x.dim() - len(shape) :]) != shape:
        raise ValueError(f"ObsNorm expects trailing shape {shape}, got {x.shape}.")
    y = normalize(x, mean, var, settings, inner)
    return y.to(x.dtype if x.is_floating_point() else torch.float32)


def denormalize(y: Tensor, mean: Tensor, var: Tensor, settings: Tensor, inner: int) -> Tensor:
    rows = y.double().reshape(-1, mean.numel(), inner)
    return (rows * divisor(var, settings).reshape(-1, 1) + mean.reshape(-1, 1)).view_as(y)


def pool(
    count: Tensor, mean: Tensor, var: Tensor, weight: Tensor, new_mean: Tensor, new_var: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Chan's merge of two (count, mean, var). A side without weight has no effect."""
    total = count + weight
    safe_total = torch.where(total > 0, total, 1.0)
    old_share, new_share, delta = count / safe_total, weight / safe_total, new_mean - mean
    pooled_var = var * old_share + new_var * new_share + delta * delta * old_share * new_share
    return (
        total,
        torch.where(weight > 0, mean + delta * new_share, mean),
        torch.where(weight > 0, pooled_var, var),
    )


def is_learning(count: Tensor, settings: Tensor, paused: Tensor) -> Tensor:
    until = settings[slots.UNTIL]
    return (settings[slots.FROZEN] <= 0.5) & (paused <= 0.5) & ((until <= 0) | (count < until))


def _learn(state: State, x: Tensor, usable: Tensor, bad: Tensor) -> None:
    """Absorb the usable elements of float64 `x`, shaped (outer, features, inner)."""
    mean, var, count, skipped, settings, paused = state.tensors[:6]
    n = usable.sum((0, 2)).double()
    safe_n = n.clamp(min=1)
    rough_mean = torch.where(usable, x, 0.0).sum((0, 2)) / safe_n
    centred = torch.where(usable, x - rough_mean[:, None], 0.0)
    residue = centred.sum((0, 2)) / safe_n
    batch_var = (centred.square().sum((0, 2)) / safe_n - residue.square()).clamp(min=0)

    learning = is_learning(count, settings, paused)
    n = torch.where(learning, n.view_as(count), 0.0)
    new_count, new_mean, new_var = pool(
        torch.where(n > 0, count * (1 - settings[slots.MOMENTUM]), count),
        mean,
        var,
        torch.where(settings[slots.PER_BATCH] > 0.5, n.clamp(max=1), n),
        (rough_mean + residue).view_as(mean),
        batch_var.view_as(var),
    )
    store(skipped, skipped + bad.sum((0, 2)).view_as(skipped) * learning)
    store(count, new_count)
    store(mean, new_mean)
    store(var, new_var)
    state.maybe_skipped = skipped.is_cpu


def observe(
    state: State, x: Tensor, mask: Tensor | None, learn: bool, out_dtype: torch.dtype | None
) -> Tensor | None:
    mean, var, _, _, settings, _ = state.tensors
    if learn:
        rows = x.detach().reshape(-1, state.features, state.inner).double()
        good = rows.abs() <= settings[slots.MAX_ABS]
        if mask is None:
            _learn(state, rows, good, ~good)
        else:
            active = mask.reshape(-1, 1, 1)
            _learn(state, rows, good & active, ~good & active)
    if out_dtype is None:
        return None
    return normalize(x, mean, var, settings, state.inner).to(out_dtype)


def scale_rewards(state: State, reward: Tensor, out_dtype: torch.dtype) -> Tensor:
    _, var, _, _, settings, _, peak = state.tensors
    dtype = work_dtype(reward)
    scale = reward_divisor(var, settings, peak).reciprocal().to(dtype)
    return limit(reward.to(dtype) * scale, settings).to(out_dtype)


def reward_step(
    state: State,
    returns: Tensor,
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor | None,
    mask: Tensor | None,
    rule: int,
    out_dtype: torch.dtype | None,
) -> Tensor | None:
    _, _, count, _, settings, paused, peak = state.tensors
    values = reward.detach().reshape(-1).double()
    terminated = terminated.reshape(-1)
    active = torch.ones_like(terminated) if mask is None else mask.reshape(-1)
    good = values.abs() <= settings[slots.MAX_ABS]
    past = returns * settings[slots.GAMMA]
    if rule & interface.CLEAR_BEFORE_TERMINAL:
        past = torch.where(terminated, 0.0, past)
    current = past + torch.where(good, values, 0.0)

    learning = is_learning(count, settings, paused) & bool(rule & interface.LEARN)
    usable = (active & good & learning).view(-1, 1, 1)
    rows = current.view(-1, 1, 1)
    _learn(state, rows, usable, (active & ~good & learning).view(-1, 1, 1))
    store(peak, torch.maximum(peak, torch.where(usable, rows.abs(), 0.0).max()))

    if rule & interface.CLEAR_AFTER_DONE:
        done = terminated if truncated is None else terminated | truncated.reshape(-1)
        current = torch.where(done, 0.0, current)
    advancing = active if rule & interface.ADVANCE_WHEN_IDLE else active & learning
    returns.copy_(torch.where(advancing, current, returns))
    return None if out_dtype is None else scale_rewards(state, reward, out_dtype)
