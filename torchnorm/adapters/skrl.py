"""skrl's preprocessor, with fused kernels."""

from typing import Any

import torch
from torch import Tensor

from torchnorm.adapters._fused import FusedPasses, Vector, as_vector
from torchnorm.adapters._peers import importing

with importing("skrl"):
    from skrl.resources.preprocessors import torch as preprocessors  # type: ignore[import-untyped]

__all__ = ["RunningStandardScaler"]


class RunningStandardScaler(preprocessors.RunningStandardScaler):
    """A replacement for skrl's class, with the same arguments, buffers and formula.

    It uses torchnorm's kernels, and keeps NaN and infinities out of the statistics.

    Args:
        size: The size or space of one input.
        **options: skrl's other arguments: `epsilon`, `clip_threshold` and `device`.
    """

    def __init__(self, size: Any, **options: Any) -> None:
        super().__init__(size, **options)
        self._passes = FusedPasses("skrl", tuple(self.running_mean.shape))

    def _compute(self, x: Tensor, *, train: bool = False, inverse: bool = False) -> Tensor:
        buffers = self._buffers  # attribute access on a module is ten times slower
        if train:
            if x.ndim not in (2, 3) or not self._passes.can_learn(x, buffers["running_mean"]):
                return super()._compute(x, train=True, inverse=inverse)
            self._learn(x)
        if inverse or not self._passes.should_normalize(x, buffers["running_mean"]):
            return super()._compute(x, inverse=inverse)
        # skrl rounds the mean, which shows in near-constant features.
        mean = as_vector(buffers["running_mean"]).astype("float32")
        var = as_vector(buffers["running_variance"])
        return self._passes.normalize(x, mean, var, self.epsilon, self.clip_threshold)

    def _learn(self, x: Tensor) -> None:
        """skrl merges a batch's unbiased variance, and the kernel its biased one.

        The merged variance is a sum of three terms: the earlier variance, the batch's, and one for
        the distance between the means. Multiplying it by `unbiasing` is right for the batch's term
        only, so the first is divided beforehand, and the `surplus` of the third is taken off.
        """
        buffers = self._buffers
        count, mean, var = (
            as_vector(buffers[name])
            for name in ("current_count", "running_mean", "running_variance")
        )
        if not (rows := x.numel() // len(mean)):
            return
        unbiasing = rows / max(rows - 1, 1)
        learned = self._passes.learn(x, count, mean, var / unbiasing)
        step = learned.mean - mean
        surplus = step * step * (count * ((unbiasing - 1) / rows))
        # New tensors, as in skrl, so that an earlier `state_dict()` keeps its values.
        buffers["running_mean"] = _as_buffer(mean + step)
        buffers["running_variance"] = _as_buffer(learned.var * unbiasing - surplus)
        buffers["current_count"] = buffers["current_count"] + rows


def _as_buffer(vector: Vector) -> Tensor:
    return vector if isinstance(vector, Tensor) else torch.from_numpy(vector)
