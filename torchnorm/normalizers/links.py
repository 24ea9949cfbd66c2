"""A normalizer's ties to other live objects. They are neither saved nor copied."""

import weakref
from typing import Any

from torch import Tensor, nn


class Links:
    def __init__(self) -> None:
        # Inside `keeping_outputs`: the layers that read it, with their weights on entering.
        self.kept_weights: dict[Any, Tensor] | None = None
        # Copies of layers, as in a target network, with the layer that each is rescaled with.
        self.layer_copies: weakref.WeakKeyDictionary[nn.Module, nn.Module]
        self.layer_copies = weakref.WeakKeyDictionary()
        self.remapped_layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # by the last `remap`
        # A `RewardNorm`'s copies from before its first step. They get its number of environments
        # when it does, since AveragedModel and target networks copy buffer onto buffer.
        self.unsized_copies: weakref.WeakSet[nn.Module] = weakref.WeakSet()
