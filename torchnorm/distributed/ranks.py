"""The processes that train one agent together. A lone process is a team of one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchnorm.distributed.sync import sync


class Ranks:
    def __init__(self, distributed: bool, device: torch.device) -> None:
        if distributed and not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError("distributed=True needs torch.distributed.init_process_group first.")
        self.rank = dist.get_rank() if distributed else 0
        self.size = dist.get_world_size() if distributed else 1
        self._device = device

    def share_weights(self, module: nn.Module) -> None:
        if self.size > 1:
            for parameter in module.parameters():
                dist.broadcast(parameter.detach(), 0)

    def average(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor.div_(self.size))

    def sync(self, module: nn.Module) -> None:
        if self.size > 1:
            sync(module)

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number, device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on rank 0."""
        values = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None)
        return values

    def on_first(self, action: Callable[[], None]) -> None:
        """Run on rank 0, and fail on all ranks if it fails."""
        try:
            if self.rank == 0:
                action()
        except Exception:
            self.largest(1)
            raise
        if self.largest(0):
            raise RuntimeError("Rank 0 failed; its error says why.")
