"""Gradients through a fused kernel, which leaves each element's slope beside its output."""

from typing import Any

import torch
from torch import Tensor

from .interface import Plan
from .torch_backend import work_dtype


class Normalized(torch.autograd.Function):
    """It saves neither input, output nor statistics, so all may change before the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Plan) -> Any:
        slopes = x.new_empty(x.shape, dtype=work_dtype(x))
        ctx.save_for_backward(slopes)
        return plan(x, None, None, slopes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (slopes,) = ctx.saved_tensors
        # ReLU's backward is a quick `where(slopes > 0, ..., 0)`: even infinity stops at a clip.
        return torch.ops.aten.threshold_backward(gradient * slopes, slopes, 0), None
