"""Refuses an `out=` that cannot take the result."""

import itertools
import types
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.inputs import wrong_shape
from torchnorm.kernels.dispatch import needs_gradient
from torchnorm.kernels.memory import check_memory
from torchnorm.kernels.probes import is_readable
from torchnorm.nested import Path, path_text

_MOST_OVERLAP_WORK: Any = 100_000  # the exact test is exponential at worst


def check_out(
    out: Any, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    """The checks of shape, dtype and device, which are needed only once per plan."""
    if not isinstance(out, Tensor):
        raise TypeError(f"out must be a tensor, got {type(out).__name__}.")
    check_memory(out, "out")
    if (tuple(out.shape), out.dtype, out.device) != (shape, dtype, device):
        raise wrong_shape(
            f"out must have the result's shape {{}}, dtype {dtype} and device {device}; "
            f"it has {{}}, {out.dtype} and {out.device}.",
            shape,
            out.shape,
        )
    if needs_gradient(out) or needs_gradient(x):
        raise ValueError("out= takes no part in gradients. Leave it out, or use torch.no_grad().")
    if not out.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)
    ):
        raise ValueError("out is expanded, so its elements share memory. Pass out.contiguous().")


def check_out_memory(out: Tensor, x: Any) -> None:
    """The check of addresses, for every call. `out` may be `x` itself, but not a part of it."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("out was made in inference mode, and cannot be written outside it.")
    if out.is_neg() or not (out.data_ptr() or out.numel() == 0):
        raise ValueError("out has no plain memory of its own. Pass a tensor from torch.empty().")
    if _overlap(out, x) and _memory(out).__array_interface__ != _memory(x).__array_interface__:
        raise ValueError("out partly overlaps the input. Pass the input itself, or other memory.")


def check_entries_apart(outs: dict[Path, Tensor], inputs: dict[Path, Any]) -> None:
    """One entry's result must not land on another's input or result."""
    for path, other in itertools.permutations(outs, 2):
        out = outs[path]
        if is_readable(out) and (_overlap(out, inputs[other]) or _overlap(out, outs[other])):
            raise ValueError(f"out{path_text(path)} overlaps the entry {path_text(other)}.")


def _overlap(out: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor | np.ndarray):
        return False
    (start, stop), (other_start, other_stop) = _span(out), _span(other)
    if stop <= other_start or other_stop <= start:
        return False
    try:  # columns of one table interleave, but share nothing
        return np.shares_memory(_memory(out), _memory(other), _MOST_OVERLAP_WORK)
    except RuntimeError:
        return True


def _span(values: Tensor | np.ndarray) -> tuple[int, int]:
    """Addresses between which all elements lie. A GPU's never coincide with the host's."""
    if isinstance(values, Tensor):
        if values.is_contiguous():
            return values.data_ptr(), values.data_ptr() + values.nbytes
    elif values.flags.c_contiguous:
        start = values.ctypes.data
        return start, start + values.nbytes
    return 1, 2**64


def _memory(values: Tensor | np.ndarray) -> np.ndarray:
    """An array with the same addresses, on whatever device. It must never be read."""
    if isinstance(values, Tensor):
        start, size = values.data_ptr(), values.element_size()
        strides = tuple(stride * size for stride in values.stride())
    else:
        start, size, strides = values.ctypes.data, values.itemsize, values.strides
    layout = {"shape": tuple(values.shape), "strides": strides, "typestr": f"|V{size}"}
    interface = {**layout, "data": (start, True), "version": 3}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
