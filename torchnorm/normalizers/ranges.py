"""Reads the range of each feature from its limits, or from data."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from torchnorm import options
from torchnorm.normalizers.inputs import CPU, Numbers, as_tensor
from torchnorm.normalizers.state import MAX_ABS


def checked_range(low: Numbers, high: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """Gives both limits in float64, with one shape."""
    lows, highs = (_array(limit).astype(float) for limit in (low, high))
    if lows.ndim and highs.ndim and lows.shape != highs.shape:
        raise ValueError(f"low has the shape {lows.shape}, and high {highs.shape}. Give them one.")
    lows, highs = np.broadcast_arrays(lows, highs)
    is_finite = (np.abs(lows) <= MAX_ABS) & (np.abs(highs) <= MAX_ABS)
    if (is_wrong := ~is_finite | (lows > highs)).any():
        first = int(is_wrong.argmax())
        raise ValueError(
            f"Feature {first} has the range {lows.flat[first]:g} to {highs.flat[first]:g}. "
            "Give finite limits with low at most high, or use from_quantiles."
        )
    return lows, highs


def quantile_range(
    data: Numbers | Iterable[Numbers], low: float, high: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gives two quantiles of each feature's good values, or its extremes where those are equal."""
    levels = options.number("low", low, 0, 1), options.number("high", high, 0, 1)
    if levels[0] >= levels[1]:
        raise ValueError(f"low must be below high, got {low} and {high}.")
    batches = _batches(data)
    limits = np.empty((*batches[0].shape[1:], 2))
    for feature, index in enumerate(np.ndindex(limits.shape[:-1])):  # so that little is copied
        values = np.concatenate([batch[(slice(None), *index)] for batch in batches], dtype=float)
        if not (values := values[np.abs(values) <= MAX_ABS]).size:
            raise ValueError(f"Feature {feature} has no finite value in the data.")
        lower, upper = np.quantile(values, levels, overwrite_input=True)
        limits[index] = (lower, upper) if lower < upper else (values.min(), values.max())
    return limits[..., 0], limits[..., 1]


def _batches(data: object) -> list[np.ndarray]:
    if isinstance(data, np.ndarray | torch.Tensor) and data.ndim:
        return [_array(data)]
    if not isinstance(data, Iterable) or isinstance(data, Mapping | np.ndarray | torch.Tensor):
        raise TypeError(f"data must be an array of samples, or batches; got {type(data).__name__}.")
    batches = [_array(_only_part(one)).copy() for one in data]  # a loader may reuse its memory
    shapes = {batch.shape[1:] for batch in batches}
    if len(shapes) != 1 or () in shapes:
        found = sorted({batch.shape for batch in batches})[:4]
        raise ValueError(
            f"Batches need the shape (samples, ...), with samples of one shape; got {found}. "
            "Stack single samples into one array."
        )
    return batches


def _only_part(batch: object) -> object:
    """A `DataLoader` gives a list with a tensor for each of a sample's parts."""
    if isinstance(batch, list | tuple) and any(getattr(part, "ndim", 0) for part in batch):
        if len(batch) > 1:
            raise ValueError(
                f"A batch has {len(batch)} parts. Give one, as in (batch[0] for batch in loader)."
            )
        return batch[0]
    return batch


def _array(values: object) -> np.ndarray:
    if isinstance(values, Mapping):
        raise TypeError(f"A range is for one array. Give one of the entries {[*values][:8]}.")
    tensor = as_tensor(values, CPU).detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
