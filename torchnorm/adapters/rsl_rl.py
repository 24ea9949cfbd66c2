"""rsl_rl's observation normalizer, with fused kernels."""

import importlib.util
import warnings
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchnorm.adapters._fused import FusedPasses
from torchnorm.adapters._peers import importing
from torchnorm.kernels import torch_backend
from torchnorm.kernels.foreign import Foreign, MergeRule

with importing("rsl_rl"):
    _has_models = importlib.util.find_spec("rsl_rl.models") is not None  # since rsl_rl 4
    _layers: Any = importlib.import_module("rsl_rl.modules" if _has_models else "rsl_rl.networks")

__all__ = ["CNNModel", "EmpiricalNormalization", "MLPModel", "RNNModel", "replace_normalizers"]

Module = TypeVar("Module", bound=nn.Module)


class EmpiricalNormalization(_layers.EmpiricalNormalization):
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
            if mean.dtype is std.dtype is torch.float32 and self._passes.should_normalize(x, mean):
                return self._passes.normalize(x, mean, std, self.eps, None)
        return (x - mean) / (std + self.eps)

    @torch.jit.unused
    def update(self, x: Tensor) -> None:
        """Learn from the batch `x` of every process, unless in eval mode or past `until`."""
        buffers = self._buffers  # attribute access on a module is ten times slower
        if x.ndim != buffers["_mean"].ndim or not self._passes.fits(x, buffers["_mean"]):
            return super().update(x)
        state = Foreign(buffers["count"], buffers["_mean"], buffers["_var"], buffers["_std"])
        has_ranks = dist.is_available() and dist.is_initialized()
        # On one GPU the kernel compares the count, since reading it here would be a host sync.
        may_stop = self.until is not None and (x.is_cpu or has_ranks)
        if not self.training or (may_stop and int(state.count) >= self.until):
            return
        if has_ranks:
            return self._update_over_ranks(x)
        self._passes.learn(x, state, state, MergeRule(until=self.until))

    @torch.jit.unused
    def _update_over_ranks(self, x: Tensor) -> None:
        """Every rank adds the same moments, those of all their batches together."""
        own_count, own_mean, own_var = self._passes.moments_of(x)
        sums = torch.stack([own_count, own_count * own_mean, torch.full_like(own_count, len(x))])
        dist.all_reduce(sums)
        count, total, rows = sums
        mean = total / count.clamp(min=1)
        squares = own_count * (own_var + (own_mean - mean).square())
        dist.all_reduce(squares)
        var = squares / count.clamp(min=1)
        merged_mean, merged_var = (b.to(mean, copy=True) for b in (self._mean, self._var))
        earlier = self.count.double().repeat(mean.numel())
        torch_backend.merge_into(earlier, merged_mean, merged_var, count, mean, var)
        self._mean.copy_(merged_mean)
        self._var.copy_(merged_var)
        self._std.copy_(merged_var.sqrt())
        self.count.add_(rows.max().long())

    def extra_repr(self) -> str:
        return "fused by torchnorm"


def replace_normalizers(module: Module) -> Module:
    """Put torchnorm's `EmpiricalNormalization` in the place of each of rsl_rl's in `module`.

    Their statistics and settings stay. It works for any model of rsl_rl 3 to 6, and returns it.
    """
    _replace_in(module)
    if not any(isinstance(part, EmpiricalNormalization) for part in module.modules()):
        warnings.warn(
            f"This {type(module).__name__} holds no normalizer. Switch on obs_normalization.",
            stacklevel=2,
        )
    return module


def _replace_in(module: nn.Module) -> None:
    replacements: dict[nn.Module, nn.Module] = {}  # a shared one stays shared
    for path, old in list(module.named_modules(remove_duplicate=False)):
        if type(old) is not _layers.EmpiricalNormalization or not path:
            continue
        if old not in replacements:
            stock: Any = old
            new = EmpiricalNormalization(list(stock.mean.shape), stock.eps, stock.until)
            new.to(stock.mean).train(old.training).load_state_dict(old.state_dict())
            replacements[old] = new
        holder, _, name = path.rpartition(".")
        module.get_submodule(holder).add_module(name, replacements[old])


if _has_models:
    from rsl_rl import models  # type: ignore[import-untyped]

    class MLPModel(models.MLPModel):
        """rsl_rl's class with torchnorm's normalizer. Name it as a `class_name` in the config.

        `*args` and `**kwargs` go to rsl_rl's class.
        """

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            _replace_in(self)

    class RNNModel(models.RNNModel):
        """The same for rsl_rl's `RNNModel`, which gets `*args` and `**kwargs`."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            _replace_in(self)

    class CNNModel(models.CNNModel):
        """The same for rsl_rl's `CNNModel`, which gets `*args` and `**kwargs`."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            _replace_in(self)

else:
    __all__ = ["EmpiricalNormalization", "replace_normalizers"]
