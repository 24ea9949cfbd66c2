"""Reads what users pass to a normalizer into a form that its back end takes."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels.interface import State, Values

if TYPE_CHECKING:
    Batch = Any
else:
    Batch = Tensor  # what TorchScript must see on `forward`, which takes arrays and dicts as well

is_compiling = torch.compiler.is_dynamo_compiling
_from_numpy, _ndarray = torch.from_numpy, np.ndarray  # looking these up shows in small batches


def read_values(x: Any, state: State) -> tuple[Values, torch.dtype]:
    """`x` on the normalizer's device, and the dtype of the output."""
    if isinstance(x, Tensor):
        dtype = x.dtype
        if not dtype.is_floating_point:
            if dtype.is_complex:
                raise TypeError(f"Normalizers take real numbers, got a tensor of {dtype}.")
            dtype = torch.float32
        return x if x.device == state.device else x.to(state.device), dtype
    if state.backend.TAKES_ARRAYS:
        return x if type(x) is np.ndarray and x.dtype.kind == "f" else as_array(x), torch.float32
    return as_tensor(x, state.device), torch.float32


def read_flags(flags: Any, shape: tuple[int, ...], state: State, name: str) -> Values:
    """Booleans of `shape`. One value stands for all; any other broadcast would be a guess."""
    if type(flags) is bool and not state.backend.TAKES_ARRAYS:
        return torch.full(shape, flags, device=state.device)  # no copy from the host
    values, _ = read_values(flags, state)
    if values.shape != shape:
        if values.ndim == 0:
            values = values.expand(shape) if isinstance(values, Tensor) else np.full(shape, values)
        elif tuple(values.shape) != (*shape, 1) and (*values.shape, 1) != tuple(shape):
            raise ValueError(
                f"{name} needs one value per row, shape {tuple(shape)}, got {tuple(values.shape)}."
            )
    return values.bool() if isinstance(values, Tensor) else values.astype(bool, copy=False)


def as_array(x: Any) -> np.ndarray:
    if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass x.filled(np.nan), or mask=.")
    array = np.asarray(x)
    if array.dtype.kind not in "fiub":
        hint = " For dicts, build ObsNorm from the Dict space." if hasattr(x, "keys") else ""
        raise TypeError(
            f"Normalizers take real numbers, got {type(x).__name__} of dtype {array.dtype}.{hint}"
        )
    return array


def as_tensor(x: Any, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        return x.to(device)
    if is_compiling():
        return torch.as_tensor(x, dtype=torch.float64 if type(x) is float else None, device=device)
    array = as_array(x)
    # The copy cures read-only memory, negative strides, byte order and dtypes that torch lacks.
    size, kind = array.dtype.itemsize, array.dtype.kind
    exotic = size > 8 or (kind == "u" and size > 1)
    copy = np.array(array, np.float64 if exotic else array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(copy).to(device, non_blocking=True)


def to_tensor(result: Values) -> Tensor:
    return _from_numpy(result) if isinstance(result, _ndarray) else result
