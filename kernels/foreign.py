"""Statistics in another library's buffers, for the drop-ins. `triton_foreign` is the GPU's twin."""

from typing import Any, NamedTuple

from torch import Tensor


class BatchMoments(NamedTuple):
    """Of one batch, in float64. `var` is biased, and `count` leaves out NaN and infinities."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor


class Foreign(NamedTuple):
    """A library's buffers, in any dtype. One count serves all features."""

    count: Tensor  # type: ignore[assignment]
    mean: Tensor
    var: Tensor
    std: Tensor | None = None


class MergeRule(NamedTuple):
    is_unbiased: bool = False  # whether a batch's variance is multiplied by rows / (rows - 1)
    until: float | None = None  # the count from which on nothing is learned


def as_vector(buffer: Tensor) -> Any:
    """A view. On so few values, NumPy takes a quarter of torch's time for each operation."""
    return buffer.numpy() if buffer.is_cpu else buffer


def merge(batch: BatchMoments, rows: int, old: Foreign, new: Foreign, rule: MergeRule) -> None:
    """Write `old` with `batch` added into `new`, which may be `old`, and leave `batch` blank."""
    count, mean, var = map(as_vector, old[:3])
    n, batch_mean, batch_var = map(as_vector, batch)
    is_learning = 1 if rule.until is None else count < rule.until
    weight = n * is_learning
    share, delta = weight / (count + weight + (weight == 0)), batch_mean - mean
    unbiasing = rows / max(rows - 1, 1) if rule.is_unbiased else 1
    step = delta * share
    merged_var = (var + delta * step) * (1 - share) + batch_var * (unbiasing * share)
    as_vector(new.mean)[...] = mean + step
    as_vector(new.var)[...] = merged_var
    as_vector(new.count)[...] = count + rows * is_learning
    if new.std is not None:
        as_vector(new.std)[...] = merged_var**0.5
    n[...], batch_mean[...], batch_var[...] = 0, 0, 1
