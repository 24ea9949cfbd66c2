"""skrl's preprocessor, with fused kernels."""

import torch
from torch import Tensor

from torchnorm.adapters._fused import FusedPasses
from torchnorm.adapters._peers import importing
from torchnorm.kernels.foreign import Foreign, MergeRule

with importing("skrl"):
    from skrl.resources.preprocessors import torch as preprocessors  # type: ignore[import-untyped]

__all__ = ["RunningStandardScaler"]

_BUFFERS = "current_count", "running_mean", "running_variance"
_RULE = MergeRule(is_unbiased=True)


class RunningStandardScaler(preprocessors.RunningStandardScaler):
    """A replacement for skrl's class, with the same arguments, buffers and formula.

    It uses torchnorm's kernels, and keeps NaN and infinities out of the statistics.

    Args:
        size: The size or space of one input.
        **options: skrl's other arguments: `epsilon`, `clip_threshold` and `device`.
    """

    def __init__(self, size: object, **options: object) -> None:
        super().__init__(size, **options)
        self._passes = FusedPasses("skrl", tuple(self.running_mean.shape))

    def _compute(self, x: Tensor, *, train: bool = False, inverse: bool = False) -> Tensor:
        buffers = self._buffers  # attribute access on a module is ten times slower
        if train:
            if x.ndim not in (2, 3) or not self._passes.fits(x, buffers["running_mean"]):
                return super()._compute(x, train=True, inverse=inverse)
            self._learn(x)
        if inverse or not self._passes.should_normalize(x, buffers["running_mean"]):
            return super()._compute(x, inverse=inverse)
        mean, var = buffers["running_mean"], buffers["running_variance"]
        return self._passes.normalize(x, mean, var, self.epsilon, self.clip_threshold)

    def _learn(self, x: Tensor) -> None:
        if x.numel():
            old = [self._buffers[name] for name in _BUFFERS]
            # New tensors, as in skrl, so that an earlier `state_dict()` keeps its values.
            new = [torch.empty_like(buffer) for buffer in old]
            self._passes.learn(x, Foreign(*old), Foreign(*new), _RULE)
            self._buffers.update(zip(_BUFFERS, new, strict=True))
