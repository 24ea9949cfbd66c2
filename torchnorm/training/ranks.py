"""The processes that train one agent together. With one process, nothing is exchanged."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchnorm.normalizers.base import Normalizer
from torchnorm.normalizers.distributed.sync import sync

T = TypeVar("T")


class Ranks:
    def __init__(self, distributed: bool) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("distributed=True needs torch.distributed.init_process_group first.")
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        if self.size > 1:  # an exchange lies between two graphs
            self._sum = torch.compiler.disable(dist.all_reduce)

    def share_weights(self, module: nn.Module) -> None:
        if self.size > 1:
            for parameter in module.parameters():
                dist.broadcast(parameter.detach(), 0)
            self.share_buffers(module)

    def share_buffers(self, module: nn.Module) -> None:
        """Rank 0's, such as BatchNorm's. Normalizers are pooled by `sync` instead."""
        for layer in module.modules() if self.size > 1 else ():
            for buffer in () if isinstance(layer, Normalizer) else layer.buffers(recurse=False):
                dist.broadcast(buffer, 0)

    def average(self, tensor: Tensor) -> None:
        if self.size > 1:
            self._sum(tensor.div_(self.size))

    def sync(self, module: nn.Module) -> None:
        if self.size > 1:
            sync(module)

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        numbers = [number] * self.size
        dist.all_gather_object(numbers, number)  # which finds a device that the back end takes
        return max(numbers)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on rank 0."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None)
        return values

    def on_first(self, action: Callable[[], object]) -> None:
        """Run on rank 0, and fail on all ranks if it fails."""
        try:
            if self.rank == 0:
                action()
        except Exception:
            self.largest(1)
            raise
        if self.largest(0):
            raise RuntimeError("Rank 0 failed; its error says why.")
