"""Chooses a normalizer's back end, and keeps its plans for as long as its buffers stay put."""

import dataclasses
import functools
import importlib
import os
import sys
import warnings
from collections.abc import Hashable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from . import self_check, slots, torch_backend
from .guards import Guards
from .interface import (
    LEARN,
    Backend,
    Buffers,
    CannotCompile,
    Plan,
    PolicyLauncher,
    State,
    Values,
    Watcher,
)
from .memory import ORDINARY_TENSORS, check_buffers
from .program import Program
from .torch_internals import MISSING, is_recording, likeness_test

BACKENDS = ("auto", "triton", "numba", "torch")
PLAIN_TORCH = cast(Backend, torch_backend)
MOST_PLANS = 1024  # a caller may use another batch size every time
NATIVE = {"cpu": "numba", "cuda": "triton"}

_NUMBERS = (int, float, np.number, np.bool_)
UNKNOWN = object()  # the description of what can share no plan
_ndarray = np.ndarray
_chosen: dict[torch.device, Backend] = {}


def describe(argument: Any) -> Hashable:
    """The key of an argument: those with equal keys can share a plan."""
    if argument is None:
        return None
    kind = type(argument)
    if kind is _ndarray:
        return argument.shape, argument.strides, argument.dtype
    if kind is Tensor or kind is nn.Parameter:
        try:
            return (
                argument.untyped_storage().nbytes(),  # so that a freed one is checked again
                argument.shape,
                argument.is_contiguous() or argument.stride(),
                argument.dtype,
                argument.is_cpu or argument.device,
                argument.is_neg(),
                argument.requires_grad and torch.is_grad_enabled(),
            )
        except RuntimeError:  # it is sparse or nested, which planning refuses by name
            return UNKNOWN
    return kind if issubclass(kind, _NUMBERS) else UNKNOWN


def needs_gradient(x: Values) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()


@dataclasses.dataclass(slots=True)
class Kept:
    plan: Plan
    suits: Any  # None, or a test of a lone tensor that is quicker than describing it


class Binding:
    """A state with its back end. Once it is pinned to the buffers' addresses, it keeps plans."""

    def __init__(self, state: State, backend: Backend) -> None:
        self.state = state
        self.backend = backend
        self.is_pinned = False

    def pin(self) -> None:
        """Keep plans from now on. They are good while the buffers have these addresses."""
        self.is_pinned = True
        self.addresses = tuple(tensor.data_ptr() for tensor, _ in _with_sizes(self.state))
        # While these aliases live, no other tensor can take the addresses.
        self._owners = [tensor.detach() for tensor, _ in _with_sizes(self.state)]
        self.plans: dict[Hashable, Kept] = {}  # by the work and the arguments' descriptions
        self.latest: dict[int, Kept] = {}  # by work, of the calls with only a tensor

    def backend_for(self, work: int, *arguments: object) -> Backend:
        for argument in (self.state.mean, *arguments):
            if isinstance(argument, Tensor) and type(argument) not in ORDINARY_TENSORS:
                return PLAIN_TORCH  # only torch's own ops know what a subclass means
        # Normalizing alone stays plain, so that Inductor can fuse it into the network.
        if work & LEARN and torch.compiler.is_dynamo_compiling():
            return _backend_in_a_graph(self.state)
        return self.backend

    def give_up_on_kernels(self, error: CannotCompile) -> None:
        give_up_on_kernels(self.state.device, error)
        self.backend = PLAIN_TORCH

    def keep(self, key: tuple[Hashable, ...], plan: Plan, lone_input: Any = None) -> Kept:
        is_ordinary = type(lone_input) is Tensor and not lone_input.requires_grad
        kept = Kept(plan, likeness_test(lone_input) if is_ordinary else None)
        if UNKNOWN not in key:
            if len(self.plans) >= MOST_PLANS:
                self.plans.clear()
            self.plans[key] = kept
        return kept


class Binder:
    """Finds one normalizer's back end, and checks its buffers again only when they have moved."""

    def __init__(self, features: int, inner: int) -> None:
        requested_backend()
        self.features = features
        self.inner = inner
        self._pinned: Binding | None = None

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return Binder, (self.features, self.inner)  # a copy must not inherit addresses

    def bind(self, buffers: Buffers, watcher: Watcher) -> Binding:
        mean = buffers["running_mean"]
        if is_recording() or type(mean) is not Tensor:
            return Binding(self._state(buffers, watcher), PLAIN_TORCH)
        binding = self._pinned
        if binding is not None and binding.state.buffers is buffers:
            # Spelled out, because a loop would add a tenth to a small call.
            at = binding.addresses
            if (
                mean.data_ptr() == at[0]
                and buffers["running_var"].data_ptr() == at[1]
                and buffers["running_count"].data_ptr() == at[2]
                and buffers["skipped_count"].data_ptr() == at[3]
                and buffers["settings"].data_ptr() == at[4]
                and buffers["pause_depth"].data_ptr() == at[5]
                and (len(at) == 6 or buffers["running_peak"].data_ptr() == at[6])
            ):
                return binding
        state = self.checked_state(buffers, watcher)
        backend = backend_for(state.device)
        binding = Binding(state, backend or PLAIN_TORCH)
        if backend:
            binding.pin()
            self._pinned = binding
        return binding

    def checked_state(self, buffers: Buffers, watcher: Watcher) -> State:
        state = self._state(buffers, watcher)
        check_fit(state)
        return state

    def _state(self, buffers: Buffers, watcher: Watcher) -> State:
        state = State(buffers, self.features, self.inner, watcher)
        for tensor, _ in _with_sizes(state):
            if tensor.dtype != torch.float64:
                raise TypeError(
                    f"A normalizer's buffers must stay float64, but one is {tensor.dtype}. Write "
                    "into them with copy_(), and leave them out of mixed-precision buffer casts."
                )
        return state


def requested_backend() -> str:
    name = os.environ.get("TORCHNORM_BACKEND") or "auto"
    if name not in BACKENDS:
        raise ValueError(f"TORCHNORM_BACKEND is {name!r}. Use one of: {', '.join(BACKENDS)}.")
    return name


def _with_sizes(state: State) -> list[tuple[Tensor, int]]:
    moments = [(t, state.features) for t in (state.mean, state.var, state.count, state.skipped)]
    peak = [] if state.peak is None else [(state.peak, 1)]
    return [*moments, (state.settings, slots.COUNT), (state.paused, 1), *peak]


def check_fit(state: State) -> None:
    """Kernels use raw addresses, so a buffer that was swapped for a misfit must stop here."""
    for tensor, size in _with_sizes(state):
        if tensor.numel() != size or not tensor.is_contiguous() or tensor.device != state.device:
            raise ValueError(
                f"A normalizer's buffer was replaced: expected {size} contiguous values on "
                f"{state.device}, found shape {tuple(tensor.shape)} on {tensor.device}. "
                "Write into buffers with copy_() or load_state_dict()."
            )
    check_buffers(state.buffers)


def _backend_in_a_graph(state: State) -> Backend:
    from . import custom_ops, while_compiling

    if not while_compiling.may_use_kernels(state.device.type):
        return PLAIN_TORCH
    check_fit(state)
    return custom_ops


def has_kernels(device: torch.device) -> bool:
    return backend_for(device) not in (None, PLAIN_TORCH)


def backend_for(device: torch.device) -> Backend | None:
    """None means plain torch for this call only: the next one chooses again."""
    name = requested_backend()
    native = NATIVE.get(device.type)
    if device.type == "meta":
        return None
    if name == "torch" or (name == "auto" and not native):
        return PLAIN_TORCH
    if name == "auto":
        if device not in _chosen:
            if native == "triton" and torch.cuda.is_current_stream_capturing():
                return None  # the self-check cannot run inside a CUDA graph
            _chosen[device] = _load_or_fall_back(str(native), device)
        return _chosen[device]
    interpreted = name == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if name != native and not interpreted:
        raise RuntimeError(
            f"TORCHNORM_BACKEND={name} cannot run on {device}. Unset it, or move the module."
        )
    return _load(name)


@functools.cache
def _load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__package__}.{name}_backend"))


def _load_or_fall_back(name: str, device: torch.device) -> Backend:
    try:
        if MISSING:
            raise RuntimeError(f"this torch has no {MISSING[0]}")
        backend = _load(name)
        if name == "triton":
            self_check.compare_with_plain_torch(backend, device)
    except Exception as error:
        _warn_about_fall_back(name, device, error)
        return PLAIN_TORCH
    return backend


def give_up_on_kernels(device: torch.device, error: CannotCompile) -> None:
    """Chooses plain torch for this device from now on, unless the user has forced a back end."""
    if requested_backend() != "auto":
        raise error
    if _chosen.get(device) is not PLAIN_TORCH:
        _chosen[device] = PLAIN_TORCH
        _warn_about_fall_back(NATIVE[device.type], device, error)


def policy_kernel(program: Program, guards: Guards, device: torch.device) -> PolicyLauncher | None:
    """Gives the kernel for a whole policy, which only numba has."""
    if device.type != "cpu" or not has_kernels(device) or requested_backend() == "triton":
        return None
    from . import numba_acting

    try:
        return numba_acting.Launcher(program, guards)
    except CannotCompile as error:
        give_up_on_kernels(device, error)
        return None


def _warn_about_fall_back(name: str, device: torch.device, error: Exception) -> None:
    is_apart = name == "triton" and sys.platform == "win32"
    package = "the version of triton-windows that fits your torch" if is_apart else name
    fix = f"Install {package}" if isinstance(error, ImportError) else "Please report this"
    warnings.warn(
        f"torchnorm cannot use {name} on {device} ({error}) and takes its slower plain-torch "
        f"path. {fix}, or set TORCHNORM_BACKEND=torch to silence this.",
        stacklevel=3,
    )
