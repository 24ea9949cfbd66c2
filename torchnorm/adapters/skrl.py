"""skrl's preprocessor, with fused kernels."""

from typing import Any

import torch
from torch import Tensor

from torchnorm.adapters._fused import FusedPasses, as_vector
from torchnorm.adapters._peers import importing

with importing("skrl"):
    from skrl.resources.preprocessors import torch as preprocessors  # type: ignore[import-untyped]

__all__ = ["RunningStandardScaler"]


class RunningStandardScaler(preprocessors.RunningStandardScaler):
    """skrl's class, with its arguments, buffers and numbers. It learns no NaN or infinity."""

    running_mean: Tensor
    running_variance: Tensor
    current_count: Tensor

    def __init__(self, size: Any, **options: Any) -> None:
        super().__init__(size, **options)
        self._passes = FusedPasses("skrl", tuple(self.running_mean.shape))

    def _compute(self, x: Tensor, *, train: bool = False, inverse: bool = False) -> Tensor:
        if train:
            if x.ndim not in (2, 3) or not self._passes.can_measure(x, self.running_mean):
                return super()._compute(x, train=True, inverse=inverse)
            self._learn(x)
        mean = self.running_mean
        if inverse or not self._passes.should_normalize(x, mean):
            return super()._compute(x, inverse=inverse)
        rounded_mean = as_vector(mean).astype("float32")  # which shows in near-constant features
        var = as_vector(self.running_variance)
        return self._passes.normalize(x, rounded_mean, var, self.epsilon, self.clip_threshold)

    def _learn(self, x: Tensor) -> None:
        count, mean, var = map(
            as_vector, (self.current_count, self.running_mean, self.running_variance)
        )
        batch, rows = self._passes.measure(x), x.numel() // len(mean)
        batch.var[...] *= rows / max(rows - 1, 1)  # skrl takes each batch's unbiased variance
        mean, var = batch.merged_into(count, mean, var)
        # New tensors, as in skrl, so that an earlier `state_dict()` keeps its values.
        self._buffers.update(
            running_mean=torch.as_tensor(mean),
            running_variance=torch.as_tensor(var),
            current_count=torch.as_tensor(count + rows),
        )
