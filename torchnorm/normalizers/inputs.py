"""Reads what users pass to a normalizer into a form that its back end takes."""

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from torchnorm.kernels.interface import Values
from torchnorm.kernels.memory import check_memory

Numbers = Tensor | np.ndarray | np.generic | float | list[Any] | tuple[Any, ...]
Observation = Numbers | Mapping[Any, Any]  # a tuple may be entries, or plain numbers
Device = torch.device | str | int | None

if TYPE_CHECKING:
    ScriptableInput = Any
else:
    ScriptableInput = (
        Tensor  # what TorchScript must see on `forward`, which takes arrays and dicts as well
    )

CPU = torch.device("cpu")
is_compiling = torch.compiler.is_dynamo_compiling


def wrong_shape(template: str, *shapes: Sequence[int] | int) -> ValueError:
    """The error to raise, with `shapes` filled in. Compiling stops here, with the same message."""
    # Under `dynamic=True`, sizes are symbols until something asks for their values.
    sizes = [
        operator.index(shape) if isinstance(shape, int) else tuple(map(operator.index, shape))
        for shape in shapes
    ]
    message = template.format(*sizes)
    if is_compiling():
        from torchnorm.kernels import while_compiling

        while_compiling.refuse(message)
    return ValueError(message)


def require_float64(device: torch.device) -> None:
    """Refuses a device that cannot hold the statistics."""
    if device.type == "mps":
        raise TypeError(
            "torchnorm does not run on Apple's MPS, which has no float64 for the statistics. Use "
            "the CPU, or keep the normalizer there and move its output: norm(x).to('mps')."
        )


def read_values(x: object, device: torch.device, keep_arrays: bool = False) -> Any:
    """`x` as a tensor on `device`. With `keep_arrays`, anything but a tensor becomes an array."""
    if not isinstance(x, Tensor):
        return as_array(x) if keep_arrays else as_tensor(x, device)
    check_memory(x, "The input")
    if x.dtype.is_complex:
        raise TypeError(f"Normalizers take real numbers, got a tensor of {x.dtype}.")
    return x if x.device == device else x.to(device)


def output_dtype(x: Numbers) -> torch.dtype:
    return x.dtype if isinstance(x, Tensor) and x.is_floating_point() else torch.float32


def read_flags(
    flags: object,
    shape: tuple[int, ...],
    device: torch.device,
    name: str,
    keep_arrays: bool = False,
    per_env: bool = False,
) -> Any:
    """Contiguous booleans for `shape`. One value stands for all; other broadcasts would guess.

    With `per_env`, `shape` is (environments, agents), and one value may stand for an environment.
    """
    if type(flags) is bool and not keep_arrays:
        return torch.full(shape, flags, device=device)  # no copy from the host
    values = read_values(flags, device, keep_arrays)
    found, shape = tuple(values.shape), tuple(shape)
    if found == () or (per_env and found in (shape[:1], (shape[0], 1))):
        values = values.reshape(-1, 1) if found else values
        values = values.expand(shape) if isinstance(values, Tensor) else np.full(shape, values)
    elif found != shape and found != (*shape, 1) and (*found, 1) != shape:
        raise wrong_shape(name + " needs one value per row, shape {}, got {}.", shape, found)
    if isinstance(values, Tensor):
        return values.bool().contiguous()
    return values.astype(bool, order="C", copy=False)


def as_array(x: object) -> np.ndarray:
    if type(x) is not np.ndarray and isinstance(x, np.ma.MaskedArray):
        raise TypeError("A masked array would lose its mask. Pass x.filled(np.nan), or mask=.")
    if isinstance(x, torch.fx.Proxy):
        raise TypeError(
            "torch.fx cannot trace into a normalizer. Make it a leaf with Tracer.is_leaf_module, "
            "or use torch.export."
        )
    array = np.asarray(x)
    if array.dtype.kind not in "fiub":
        hint = " For dicts, build ObsNorm from the Dict space." if hasattr(x, "keys") else ""
        raise TypeError(
            f"Normalizers take real numbers, got {type(x).__name__} of dtype {array.dtype}.{hint}"
        )
    return array


def as_tensor(x: object, device: torch.device) -> Tensor:
    if isinstance(x, Tensor):
        check_memory(x, "The input")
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
    return torch.from_numpy(result) if isinstance(result, np.ndarray) else result
