"""rsl_rl's observation normalizer, with fused kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchnorm.adapters._fused import BatchMoments, FusedPasses, as_vector
from torchnorm.adapters._peers import importing

with importing("rsl_rl"):
    from rsl_rl import models, modules  # type: ignore[import-untyped]

__all__ = ["EmpiricalNormalization", "MLPModel"]


class EmpiricalNormalization(modules.EmpiricalNormalization):
    """rsl_rl's class, with its arguments, buffers and numbers. It learns no NaN or infinity."""

    def __init__(
        self, shape: int | tuple[int, ...] | list[int], eps: float = 1e-2, until: int | None = None
    ) -> None:
        super().__init__(shape, eps, until)
        self._passes = FusedPasses("rsl_rl", tuple(self._mean.shape[1:]))

    def forward(self, x: Tensor) -> Tensor:
        mean, std = self._mean, self._std
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a lone condition
            if std.dtype is torch.float32 and self._passes.should_normalize(x, std):
                return self._passes.normalize(
                    x, as_vector(mean), as_vector(std) ** 2, self.eps, None
                )
        return (x - mean) / (std + self.eps)

    @torch.jit.unused
    def update(self, x: Tensor) -> None:
        """Learn from the rows that all ranks give, unless in eval mode or past `until`."""
        buffer = self._mean
        if x.ndim != buffer.ndim or not self._passes.can_measure(x, buffer):
            return super().update(x)
        count, mean, var, std = map(as_vector, (self.count, buffer, self._var, self._std))
        if not self.training or (self.until is not None and count >= self.until):
            return
        batch, rows = self._passes.measure(x), x.shape[0]
        if dist.is_available() and dist.is_initialized():
            batch, rows = _over_ranks(batch, rows)
        mean[...], var[...] = batch.merged_into(count, mean, var)
        std[...] = var**0.5
        count += rows


class MLPModel(models.MLPModel):
    """rsl_rl's model with this `EmpiricalNormalization`, for the `class_name` of a config."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.obs_normalization:
            self.obs_normalizer = EmpiricalNormalization(self.obs_dim)


def _over_ranks(batch: BatchMoments, rows: int) -> tuple[BatchMoments, Any]:
    """The moments of all ranks' batches together, and how many rows those have."""
    own_count, own_mean, own_var = map(torch.as_tensor, batch)
    sums = torch.stack([own_count, own_count * own_mean, torch.full_like(own_count, rows)])
    dist.all_reduce(sums)
    count, total, all_rows = sums
    mean = total / count.clamp(min=1)
    squares = own_count * (own_var + (own_mean - mean).square())
    dist.all_reduce(squares)
    var = squares / count.clamp(min=1)
    return BatchMoments(*map(as_vector, (count, mean, var))), as_vector(all_rows.max().long())
