"""The discounted return `G` of each environment, whose spread scales the rewards."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.inputs import as_tensor
from torchnorm.kernels import interface

OWN_RULE = interface.CLEAR_AFTER_DONE
GYMNASIUM_RULE = interface.CLEAR_BEFORE_TERMINAL | interface.ADVANCE_WHEN_IDLE


class Returns:
    """Whoever steps environments keeps one, so that several can share a `RewardNorm`.

    `values` is float64, an array or a tensor, and `RewardNorm.advance` writes into it by `rule`.
    """

    def __init__(self, values: Any, rule: int = OWN_RULE) -> None:
        self.values = values
        self.rule = rule

    def clear(self, mask: Any = None) -> None:
        """For all environments, or where `mask` is true."""
        if mask is None:
            self.values[:] = 0
        elif isinstance(self.values, Tensor):
            self.values.masked_fill_(as_tensor(mask, self.values.device).reshape(-1).bool(), 0.0)
        else:
            self.values[np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask, bool)] = 0

    def assign(self, values: Any) -> None:
        is_tensor = isinstance(self.values, Tensor)
        self.values[:] = as_tensor(values, self.values.device) if is_tensor else values

    def move_to(self, device: torch.device) -> None:
        if isinstance(self.values, Tensor) and self.values.device == device:
            return
        with torch.inference_mode(False):  # or a reset outside it could not clear them
            if isinstance(self.values, np.ndarray) and not self.values.any():  # no copy from host
                self.values = torch.zeros(len(self.values), dtype=torch.float64, device=device)
            self.values = as_tensor(self.values, device)
