"""A normalizer's ties to other live objects. They are neither saved nor copied."""

import weakref
from typing import Any

from torch import Tensor, nn

from torchnorm.kernels.torch_internals import is_readable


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
        self.tied_holders: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # in target networks
        self._tied_settings: Tensor | None = None  # by which its buffers are known after `tie`

    def tie(self, holder: nn.Module, settings: Tensor) -> None:
        self.tied_holders.add(holder)
        self._tied_settings = settings

    def follow_buffers(self, settings: Tensor) -> None:
        """Notes that a move or a load has replaced the buffers, as it may."""
        self._tied_settings = None if self._tied_settings is None else settings

    def require_buffers_as_tied(self, settings: Tensor) -> None:
        tied = self._tied_settings
        if tied is not None and is_readable(settings) and settings.data_ptr() != tied.data_ptr():
            raise RuntimeError(
                "This normalizer's buffers were replaced after tie(), as tensordict's to_module on "
                "the target does. The online network and its other copies would then learn apart. "
                "Call tie after to_module."
            )
