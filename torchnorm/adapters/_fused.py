"""Runs the kernels on statistics that live in another library's buffers.

The adapters keep those buffers, because the libraries write into them to broadcast them or to copy
them to target networks. The normalizers here are scratch space, filled anew for each call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnorm.importers._formulas import FORMULAS
from torchnorm.kernels.probes import is_recording
from torchnorm.stats import RunningMeanStd

Vector = Any  # one value per feature: an array on the CPU, a tensor on a GPU

# For fewer elements, filling the scratch space takes longer than the kernel saves.
_LARGE_BATCH = 1 << 15
_FULL_PRECISION = (torch.float32, torch.float64)


def as_vector(buffer: Tensor) -> Vector:
    """A view. On so few values, NumPy takes a quarter of torch's time for each operation."""
    return buffer.numpy() if buffer.is_cpu else buffer


class Statistics(NamedTuple):
    """In float64. `var` is biased, and `count` leaves out NaN and infinities."""

    count: Vector
    mean: Vector
    var: Vector


class FusedPasses:
    """Pickled adapters hold this class's import path and arguments, so neither may change."""

    def __init__(self, library: str, shape: tuple[int, ...]) -> None:
        self._library, self._shape = library, shape
        self._learner: _Learner | None = None
        self._normalizer: _Normalizer | None = None

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...]]]:
        return FusedPasses, (self._library, self._shape)

    def can_learn(self, x: Tensor, buffer: Tensor) -> bool:
        """Whether `x` is a plain batch that fits, and nothing traces or compiles."""
        return (
            not is_recording()
            and type(x) is Tensor
            and not (x.requires_grad and torch.is_grad_enabled())
            and x.shape[x.ndim - len(self._shape) :] == self._shape
            and 0 not in self._shape
            and buffer.dtype in _FULL_PRECISION
            and (buffer.is_cpu if x.is_cpu else x.is_cuda and x.device == buffer.device)
        )

    def should_normalize(self, x: Tensor, buffer: Tensor) -> bool:
        """On a GPU, filling the scratch space takes as many launches as the library's own code."""
        return (
            not torch.jit.is_tracing()  # or a trace would warn about the size
            and type(x) is Tensor
            and x.is_cpu
            and not torch.compiler.is_compiling()
            and x.numel() >= _LARGE_BATCH
            and x.dtype is torch.float32
            and self.can_learn(x, buffer)
        )

    def learn(self, x: Tensor, count: Vector, mean: Vector, var: Vector) -> Statistics:
        """The given statistics with `x` added. The result is valid until the next call."""
        if self._learner is None or self._learner.device != x.device:
            self._learner = _Learner(self._shape, x.device)
        return self._learner.learn(x, count, mean, var)

    def normalize(
        self, x: Tensor, mean: Vector, var: Vector, eps: float, clip: float | None
    ) -> Tensor:
        if self._normalizer is None or self._normalizer.settings != (eps, clip):
            self._normalizer = _Normalizer(self._library, self._shape, eps, clip)
        return self._normalizer.normalize(x, mean, var)


class _Learner:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.device = device
        self._module = module = RunningMeanStd(shape).to(device)
        buffers = module.running_count, module.running_mean, module.running_var
        self._views = Statistics(*map(as_vector, buffers))

    def learn(self, x: Tensor, count: Vector, mean: Vector, var: Vector) -> Statistics:
        views = self._views
        views.count[...], views.mean[...], views.var[...] = count, mean, var
        self._module.update(x)
        return views


class _Normalizer:
    def __init__(
        self, library: str, shape: tuple[int, ...], eps: float, clip: float | None
    ) -> None:
        self.settings = eps, clip
        self._module = module = FORMULAS[library].obs_norm(shape, eps, clip).cpu()
        # With a count of 0, a variance of 0 would look like damage.
        module.assign_statistics(count=1)
        self._mean, self._var = as_vector(module.running_mean), as_vector(module.running_var)

    def normalize(self, x: Tensor, mean: Vector, var: Vector) -> Tensor:
        self._mean[...], self._var[...] = mean, var
        return self._module.forward(x)
