"""rsl_rl's observation normalizer, with fused kernels."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchnorm.adapters._fused import FusedPasses, as_vector
from torchnorm.adapters._peers import importing
from torchnorm.kernels import torch_backend

with importing("rsl_rl"):
    from rsl_rl import models, modules  # type: ignore[import-untyped]

__all__ = ["EmpiricalNormalization", "MLPModel"]


class EmpiricalNormalization(modules.EmpiricalNormalization):
    """A replacement for rsl_rl's class, with the same arguments, buffers and formula.

    It uses torchnorm's kernels, and keeps NaN and infinities out of the statistics.

    Args:
        shape: The shape of one observation.
        eps: Added to the standard deviation.
        until: Stop learning once this many samples have been seen. None never stops.
    """

    def __init__(
        self, shape: int | tuple[int, ...] | list[int], eps: float = 1e-2, until: int | None = None
    ) -> None:
        super().__init__(shape, eps, until)
        self._passes = FusedPasses("rsl_rl", tuple(self._mean.shape[1:]))

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x` without learning from it."""
        mean, std = self._mean, self._std
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a lone condition
            if std.dtype is torch.float32 and self._passes.should_normalize(x, std):
                return self._passes.normalize(
                    x, as_vector(mean), as_vector(std) ** 2, self.eps, None
                )
        return (x - mean) / (std + self.eps)

    @torch.jit.unused
    def update(self, x: Tensor) -> None:
        """Learn from the batch `x` of every process, unless in eval mode or past `until`."""
        buffers = self._buffers  # attribute access on a module is ten times slower
        if x.ndim != buffers["_mean"].ndim or not self._passes.can_learn(x, buffers["_mean"]):
            return super().update(x)
        count, mean, var, std = (as_vector(buffers[n]) for n in ("count", "_mean", "_var", "_std"))
        if not self.training or (self.until is not None and count >= self.until):
            return
        if dist.is_available() and dist.is_initialized():
            return self._update_over_ranks(x)
        learned = self._passes.learn(x, count, mean, var)
        mean[...], var[...], std[...] = learned.mean, learned.var, learned.var**0.5
        count += x.shape[0]

    @torch.jit.unused
    def _update_over_ranks(self, x: Tensor) -> None:
        """Every rank adds the same moments, those of all their batches together."""
        own = self._passes.learn(x, count=0, mean=0, var=1)
        own_count, own_mean, own_var = map(torch.as_tensor, own)
        sums = torch.stack([own_count, own_count * own_mean, torch.full_like(own_count, len(x))])
        dist.all_reduce(sums)
        count, total, rows = sums
        mean = total / count.clamp(min=1)
        squares = own_count * (own_var + (own_mean - mean).square())
        dist.all_reduce(squares)
        var = squares / count.clamp(min=1)
        earlier = self.count, self._mean.double(), self._var.double()
        _, mean, var = torch_backend.pool(*earlier, count, mean, var)
        self._mean.copy_(mean)
        self._var.copy_(var)
        self._std.copy_(var.sqrt())
        self.count.add_(rows.max().long())


class MLPModel(models.MLPModel):
    """rsl_rl's `MLPModel` with torchnorm's `EmpiricalNormalization`.

    Name it as the `class_name` of a model in rsl_rl's configuration. `*args` and `**kwargs` go to
    rsl_rl's class.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.obs_normalization:
            self.obs_normalizer = EmpiricalNormalization(self.obs_dim)
