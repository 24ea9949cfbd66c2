"""Refuses to repeat a forward pass wrongly, where activation checkpointing repeats it eagerly."""

import torch
from torch import Tensor

from torchnorm.kernels.interface import LEARNS_TWICE
from torchnorm.kernels.torch_internals import (
    autograd_time,
    backward_pass_id,
    time_of_running_node,
    version_of,
)


class Readings:
    """Knows since when, in autograd's order, a normalizer has been read with its statistics."""

    def __init__(self, owner: str) -> None:
        self._owner = owner  # the normalizer's class name
        self._version, self._since = -1, 0

    def check(self, statistic: Tensor, learns: int = False) -> None:
        """Call it before each use, with a buffer that every change of the statistics writes."""
        is_repeat = backward_pass_id() >= 0 and torch.is_grad_enabled()
        if learns:
            if is_repeat:
                raise RuntimeError(LEARNS_TWICE.format(self._owner))
            return
        try:
            version = version_of(statistic)
        except RuntimeError:  # a tensor from inference mode has none
            return
        if not is_repeat:
            if version != self._version:
                self._version, self._since = version, autograd_time()
        elif version != self._version or self._since > time_of_running_node():
            raise RuntimeError(
                f"This {self._owner} has changed since the forward pass that activation "
                "checkpointing runs again, so the gradients would be wrong. Update it after "
                "backward(), or call it before the checkpointed part."
            )
