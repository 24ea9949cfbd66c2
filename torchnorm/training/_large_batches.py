"""Faster forms of two layers for thousands of rows on a CPU. They differ only in rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

LEAST_ROWS = 1024  # with fewer, the further calls cost more than they save


class _Tanh(torch.autograd.Function):
    """2 * sigmoid(2x) - 1, since torch's sigmoid is over three times as fast as its tanh."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = (2 * x).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


class LargeBatches(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and func is torch.tanh and args[0].dtype is torch.float32:
            return _Tanh.apply(args[0])
        if not kwargs and func is linear and args[0].ndim == args[1].ndim == 2:
            # In this layout the gradient of a layer with few inputs is several times as fast.
            return linear(args[0], args[1].T.contiguous().T, *args[2:])
        return func(*args, **(kwargs or {}))
