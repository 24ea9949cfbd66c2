"""Refuses tensors that would crash the process. torch's own ops read freed memory unchecked."""

import torch
from torch import Tensor, nn

from .interface import Buffers
from .torch_internals import is_recording

ORDINARY_TENSORS = (Tensor, nn.Parameter)


def check_memory(tensor: Tensor, name: str) -> None:
    """Raises unless the tensor is dense, and its storage reaches as far as its elements do."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise TypeError(
            f"{name} is a {kind} tensor, and normalizers take only dense ones. "
            "Convert it with to_dense(), or join a nested one with torch.cat(x.unbind())."
        )
    if not is_recording() and type(tensor) in ORDINARY_TENSORS and not has_memory(tensor):
        raise ValueError(
            f"{name} has no memory for its values. Was its storage freed, as offloading code does?"
        )


def has_memory(tensor: Tensor) -> bool:
    """Whether a dense tensor's storage reaches as far as its elements do."""
    steps = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + steps + 1) * tensor.element_size()
    return not tensor.numel() or tensor.untyped_storage().nbytes() >= needed


def check_buffers(buffers: Buffers) -> None:
    if not is_recording():
        for name, buffer in buffers.items():
            check_memory(buffer, f"The normalizer's {name}")
