"""Chooses the back end for a call."""

import functools
import importlib
import operator
import os
import warnings
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import slots, torch_backend
from .interface import Backend, State

BACKENDS = ("auto", "triton", "numba", "torch")
PLAIN_TORCH = cast(Backend, torch_backend)

_is_compiling = torch.compiler.is_compiling
_jit_trace = torch._C._get_tracing_state
_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_func_transform = torch._C._are_functorch_transforms_active
_address = Tensor.data_ptr


def is_recording() -> bool:
    """Whether something records or transforms torch ops, and would miss a kernel's work."""
    return (
        _is_compiling()
        or _dispatch_modes() > 0
        or _in_func_transform()
        or _jit_trace() is not None
        or forward_ad._current_level >= 0
    )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the tensor's values right now."""
    return not (
        is_recording()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class Binder:
    """Finds one normalizer's back end, and checks its buffers again only when they have moved."""

    def __init__(self, features: int, inner: int) -> None:
        requested_backend()
        self.features = features
        self.inner = inner
        self.shortcut: Any = None  # the back end's, for the checked state
        self._checked: State | None = None

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return Binder, (self.features, self.inner)  # a copy must not inherit addresses

    def bind(self, tensors: tuple[Tensor, ...], x: object) -> State:
        if (
            is_recording()
            or type(tensors[0]) is not Tensor
            or (
                isinstance(x, Tensor)
                and (type(x) is not Tensor or (x.requires_grad and torch.is_grad_enabled()))
            )
        ):
            _check_dtypes(tensors)
            return State(tensors, self.features, self.inner, PLAIN_TORCH)
        addresses = tuple(map(_address, tensors))
        state = self._checked
        if (
            state is not None
            and addresses == state.addresses
            and all(map(operator.is_, tensors, state.tensors))
        ):
            return state
        _check_dtypes(tensors)
        _check_memory(tensors, self.features)
        state = State(tensors, self.features, self.inner, _backend_for(tensors[0].device))
        state.addresses = addresses
        # While these aliases live, no other tensor can take the checked addresses.
        state.owners = tuple(tensor.detach() for tensor in tensors)
        self._checked = state
        self.shortcut = state.backend.Shortcut and state.backend.Shortcut(state)
        return state


def requested_backend() -> str:
    name = os.environ.get("TORCHNORM_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"TORCHNORM_BACKEND is {name!r}. Use one of: {', '.join(BACKENDS)}.")
    return name


def _check_dtypes(tensors: tuple[Tensor, ...]) -> None:
    for tensor in tensors:
        if tensor.dtype != torch.float64:
            raise TypeError(
                f"A normalizer's buffers must stay float64, but one is {tensor.dtype}. Write into "
                "them with copy_(), and leave them out of mixed-precision buffer casts."
            )


def _check_memory(tensors: tuple[Tensor, ...], features: int) -> None:
    """Kernels use raw addresses, so a buffer that was swapped for a misfit must stop here."""
    sizes = (features, features, features, features, slots.COUNT, 1, 1)
    device = tensors[0].device
    for tensor, size in zip(tensors, sizes, strict=False):
        if tensor.numel() != size or not tensor.is_contiguous() or tensor.device != device:
            raise ValueError(
                f"A normalizer's buffer was replaced: expected {size} contiguous values on "
                f"{device}, found shape {tuple(tensor.shape)} on {tensor.device}. "
                "Write into buffers with copy_() or load_state_dict()."
            )


def _backend_for(device: torch.device) -> Backend:
    name = requested_backend()
    if name == "torch" or device.type == "meta":
        return PLAIN_TORCH
    native = {"cpu": "numba", "cuda": "triton"}.get(device.type)
    if name == "auto":
        return _load_or_fall_back(native) if native else PLAIN_TORCH
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != native and not interpreted:
        raise RuntimeError(
            f"TORCHNORM_BACKEND={name} cannot run on {device}. Unset it, or move the module."
        )
    return _load(name)


def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{name}_backend"))


@functools.cache
def _load_or_fall_back(name: str) -> Backend:
    try:
        backend = _load(name)
        if name == "triton":
            # Builds Triton's driver, which fails on a host without a C compiler.
            importlib.import_module("triton").runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(
            f"torchnorm cannot use {name} ({error}) and takes its slower plain-torch path. "
            f"Install {name}, or set TORCHNORM_BACKEND=torch to silence this.",
            stacklevel=2,
        )
        return PLAIN_TORCH
    return backend
