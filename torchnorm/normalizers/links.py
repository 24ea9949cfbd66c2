"""A normalizer's ties to other live objects. They are neither saved nor copied."""

import weakref
from typing import Any

from torch import Tensor, nn


class Links:
    def __init__(self) -> None:
        # Inside `keeping_outputs`: the layers that read it, with their weights on entering.
        self.kept_weights: dict[Any, Tensor] | None = None
        self.remapped_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # by the last `remap`
        # A `RewardNorm`'s copies from before its first step. They get its number of environments
        # when it does, since AveragedModel and target networks copy buffer onto buffer.
        self.unsized_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()
