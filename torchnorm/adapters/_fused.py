"""Runs the kernels on statistics that live in another library's buffers.

The adapters keep those buffers, because the libraries write into them to broadcast them or to copy
them to target networks. The normalizers here are scratch space.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchnorm.importers.formulas import FORMULAS
from torchnorm.kernels import dispatch, foreign
from torchnorm.kernels.foreign import BatchMoments, Foreign, MergeRule, as_vector
from torchnorm.kernels.memory import check_memory
from torchnorm.kernels.torch_internals import bump_versions, is_recording
from torchnorm.normalizers.obs import ObsNorm
from torchnorm.normalizers.stats import RunningMeanStd, assign_statistics

# On a CPU, with fewer elements, filling the scratch space takes longer than the kernel saves.
_LARGE_BATCH = 1 << 15
_FULL_PRECISION = (torch.float32, torch.float64)

T = TypeVar("T")


class FusedPasses:
    """Pickled adapters hold this class's import path and arguments, so neither may change."""

    def __init__(self, library: str, shape: tuple[int, ...]) -> None:
        self._library, self._shape, self._features = library, shape, math.prod(shape)
        self._plans: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...]]]:
        return FusedPasses, (self._library, self._shape)

    def fits(self, x: Tensor, mean: Tensor) -> bool:
        """Whether `x` is a plain batch for these statistics, and nothing traces or compiles."""
        return (
            not is_recording()
            and type(x) is Tensor
            and not x.is_nested
            and not (x.requires_grad and torch.is_grad_enabled())
            and x.ndim > len(self._shape)
            and x.shape[x.ndim - len(self._shape) :] == self._shape
            and self._features > 0
            and mean.dtype in _FULL_PRECISION
            and (mean.is_cpu if x.is_cpu else x.is_cuda and x.device == mean.device)
        )

    def should_normalize(self, x: Tensor, mean: Tensor) -> bool:
        """Whether a kernel would be faster than the library's own formula."""
        return (
            not is_recording()
            and type(x) is Tensor
            and x.dtype is torch.float32
            and (_runs_triton(x) if _is_on_a_gpu(x) else x.numel() >= _LARGE_BATCH)
            and self.fits(x, mean)
            and x.numel() > 0
        )

    def learn(self, x: Tensor, old: Foreign, new: Foreign, rule: MergeRule) -> None:
        """Write `old` with `x` added into `new`, which may be `old`."""
        if not (rows := x.numel() // self._features):
            return
        is_fused = _runs_triton(x)
        key = rows, rule, is_fused, *map(dispatch.describe, old)
        merge = self._kept(key, lambda: self._plan_merge(rows, old, rule, is_fused))
        scratch, batch = self._scratch_for(x)
        scratch.update(x)
        merge(batch, old, new)
        bump_versions(tuple(buffer for buffer in new if buffer is not None))

    def moments_of(self, x: Tensor) -> BatchMoments:
        scratch, batch = self._scratch_for(x)
        scratch.update(x)
        copies = BatchMoments(*(values.clone() for values in batch))
        batch.count[...], batch.mean[...], batch.var[...] = 0, 0, 1
        return copies

    def normalize(
        self, x: Tensor, mean: Tensor, spread: Tensor, eps: float, clip: float | None
    ) -> Tensor:
        """`spread` is the library's own buffer: a variance or a standard deviation."""
        key = eps, clip, *map(dispatch.describe, (x, mean, spread))
        plan = self._kept(key, lambda: self._plan_normalize(x, mean, spread, eps, clip))
        result: Tensor = plan(x, mean, spread)
        return result

    def _kept(self, key: Hashable, make: Callable[[], T]) -> T:
        if (kept := self._plans.get(key)) is None:
            if len(self._plans) >= dispatch.MOST_PLANS:
                self._plans.clear()
            kept = self._plans[key] = make()
        return kept

    def _scratch_for(self, x: Tensor) -> tuple[RunningMeanStd, BatchMoments]:
        """Blank statistics, with their buffers. Whoever fills them must leave them blank again."""

        def make() -> tuple[RunningMeanStd, BatchMoments]:
            norm = RunningMeanStd(self._shape).to(x.device)
            return norm, BatchMoments(norm.running_count, norm.running_mean, norm.running_var)

        return self._kept(x.device, make)

    def _plan_merge(
        self, rows: int, example: Foreign, rule: MergeRule, is_fused: bool
    ) -> Callable[[BatchMoments, Foreign, Foreign], None]:
        check_memory(example.count, "The normalizer's count")
        buffers = [buffer for buffer in example[1:] if buffer is not None]
        if self._are_plain(buffers) and is_fused:
            from torchnorm.kernels import triton_foreign

            return triton_foreign.plan_merge(rows, example, rule)
        return lambda batch, old, new: foreign.merge(batch, rows, old, new, rule)

    def _plan_normalize(
        self, x: Tensor, mean: Tensor, spread: Tensor, eps: float, clip: float | None
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        check_memory(x, "The input")
        formula = FORMULAS[self._library]
        if self._are_plain([mean, spread]) and _runs_triton(x):
            from torchnorm.kernels import triton_foreign

            return triton_foreign.plan_normalize(x, self._features, formula.has_variance, eps, clip)
        scratch = formula.obs_norm(self._shape, eps, clip).to(x.device)
        return _through_scratch(scratch, formula.has_variance)

    def _are_plain(self, buffers: list[Tensor]) -> bool:
        """Whether a kernel may read them by their addresses."""
        for buffer in buffers:
            check_memory(buffer, "A buffer of the normalizer")
        return all(b.numel() == self._features and b.is_contiguous() for b in buffers)


def _runs_triton(x: Tensor) -> bool:
    return _is_on_a_gpu(x) and dispatch.has_kernels(x.device)


def _is_on_a_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _through_scratch(
    scratch: ObsNorm, is_variance: bool
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    assign_statistics(scratch, count=1)  # with a count of 0, a variance of 0 would look like damage
    own_mean, own_var = as_vector(scratch.running_mean), as_vector(scratch.running_var)

    def normalize(x: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
        # The libraries round the mean, which shows in near-constant features.
        own_mean[...] = as_vector(mean.float())
        own_var[...] = as_vector(spread) if is_variance else as_vector(spread) ** 2
        result: Tensor = scratch.forward(x)
        return result

    return normalize
