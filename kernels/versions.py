"""Announces writes that bypass torch. Without it, autograd would use stale values silently."""

from collections.abc import Callable

import torch
from torch import Tensor


def _bump_each(tensors: tuple[Tensor, ...]) -> None:
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


bump_versions: Callable[[tuple[Tensor, ...]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.5" else _bump_each
)
