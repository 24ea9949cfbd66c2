"""The kernels' two passes over a batch, for statistics that live in another library's buffers.

A drop-in keeps its namesake's buffers, since those libraries write into them: to broadcast them,
to copy them to targets. The normalizers here are scratch space, filled anew for each call.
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


class BatchMoments(NamedTuple):
    """In float64. `var` is biased, and `count` leaves out NaN and infinities."""

    count: Vector
    mean: Vector
    var: Vector

    def merged_into(self, count: Vector, mean: Vector, var: Vector) -> tuple[Vector, Vector]:
        """The mean and variance of this batch together with `count` earlier samples."""
        total = self.count + count
        share = self.count / (total + (total == 0))
        delta = self.mean - mean
        step = delta * share
        return mean + step, self.var * share + (var + delta * step) * (1 - share)


class FusedPasses:
    """Pickled drop-ins name this class by its path, and record its arguments."""

    def __init__(self, library: str, shape: tuple[int, ...]) -> None:
        self._library, self._shape = library, shape
        self._measurer: _Measurer | None = None
        self._normalizer: _Normalizer | None = None

    def __reduce__(self) -> tuple[type, tuple[str, tuple[int, ...]]]:
        return FusedPasses, (self._library, self._shape)

    def can_measure(self, x: Tensor, buffer: Tensor) -> bool:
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
            and self.can_measure(x, buffer)
        )

    def measure(self, x: Tensor) -> BatchMoments:
        """The result is valid until the next call."""
        if self._measurer is None or self._measurer.device != x.device:
            self._measurer = _Measurer(self._shape, x.device)
        return self._measurer.measure(x)

    def normalize(
        self, x: Tensor, mean: Vector, var: Vector, eps: float, clip: float | None
    ) -> Tensor:
        if self._normalizer is None or self._normalizer.settings != (eps, clip):
            self._normalizer = _Normalizer(self._library, self._shape, eps, clip)
        return self._normalizer.normalize(x, mean, var)


class _Measurer:
    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.device = device
        self._stats = stats = RunningMeanStd(shape).to(device)
        buffers = stats.running_count, stats.running_mean, stats.running_var
        self._moments = BatchMoments(*map(as_vector, buffers))

    def measure(self, x: Tensor) -> BatchMoments:
        self._moments.count[...] = self._moments.mean[...] = 0
        self._stats.update(x)
        return self._moments


class _Normalizer:
    def __init__(
        self, library: str, shape: tuple[int, ...], eps: float, clip: float | None
    ) -> None:
        self.settings = eps, clip
        self._norm = FORMULAS[library].obs_norm(shape, eps, clip).cpu()
        self._mean, self._var = (
            as_vector(self._norm.running_mean),
            as_vector(self._norm.running_var),
        )

    def normalize(self, x: Tensor, mean: Vector, var: Vector) -> Tensor:
        self._mean[...], self._var[...] = mean, var
        return self._norm.forward(x)
