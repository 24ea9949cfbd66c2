"""Everything that torchnorm's kernels need of torch's private interface.

A torch that lacks one of these names costs speed, and never the import.
"""

import contextlib
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .interface import Values

MISSING: list[str] = []  # without any of these, a kernel could go unrecorded, so none is used


def _probe(name: str) -> Callable[[], Any]:
    if not hasattr(torch._C, name):
        MISSING.append(f"torch._C.{name}")
    return getattr(torch._C, name, lambda: 0)


_is_compiling = torch.compiler.is_dynamo_compiling
_is_tracing = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
_dispatch_modes = _probe("_len_torch_dispatch_stack")
_in_func_transform = _probe("_are_functorch_transforms_active")
_forward_ad: Any = forward_ad
if not hasattr(forward_ad, "_current_level"):
    MISSING.append("torch.autograd.forward_ad._current_level")
    _forward_ad = types.SimpleNamespace(_current_level=-1)
backward_pass_id = getattr(torch._C, "_current_graph_task_id", lambda: -1)  # -1 outside any
version_of = operator.attrgetter("_version")
CAN_BORROW_MEMORY = hasattr(torch._C, "_construct_storage_from_data_pointer")


def is_recording() -> bool:
    """Whether something records or transforms torch ops, and would miss a kernel's work."""
    return (
        _is_compiling()
        or _dispatch_modes() > 0  # as under `torch.export`, `make_fx` and fake tensors
        or _in_func_transform()
        or _is_tracing()
        or _forward_ad._current_level >= 0
    )


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _in_func_transform() or _forward_ad._current_level >= 0


def is_readable(tensor: Tensor) -> bool:
    """Whether Python may look at the tensor's values right now."""
    return not (
        is_recording()
        or type(tensor) is not Tensor
        or tensor.is_meta
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_vmapped(tensor: Tensor) -> bool:
    is_batched = getattr(getattr(torch._C, "_functorch", None), "is_batchedtensor", None)
    return is_batched is not None and is_batched(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nothing has written to the tensor since it was made. This needs no host sync."""
    return not tensor.is_inference() and tensor._version == 0


def _bump_each(tensors: tuple[Tensor, ...]) -> None:
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


bump_versions: Callable[[tuple[Tensor, ...]], None] = (
    getattr(torch._C, "_increment_version", _bump_each)
    if torch.__version__ >= "2.5"
    else _bump_each
)
"""Announces writes that bypass torch. Without it, autograd would use stale values silently."""


def cpu_allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Inductor's way to a new tensor, which takes a quarter of the time of `torch.empty`."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    try:
        from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
    except ImportError:
        return functools.partial(torch.empty, shape, dtype=dtype, device="cpu")
    return functools.partial(_empty_strided_cpu, tuple(shape), tuple(reversed(strides)), dtype)


def likeness_test(example: Tensor) -> Callable[[Any], bool]:
    """Dynamo's test that a value has the example's type, layout, dtype, device and flags.

    Reading those in Python makes a small call over a tenth slower.
    """
    try:
        from torch._C._dynamo.guards import TensorGuards

        make: Any = TensorGuards
        passes_guards = make(example, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (ImportError, TypeError):
        return lambda _: False
    stored = example.untyped_storage().nbytes()

    def is_alike(x: Values) -> bool:
        """The guards abort the process on a tensor that is nested or has no storage."""
        try:
            return (
                type(x) is Tensor
                and not x.is_nested
                and x.untyped_storage().nbytes() == stored
                and passes_guards(x)
            )
        except RuntimeError:
            return False

    return is_alike


def without_ownership(tensor: Tensor) -> Tensor:
    """An alias of a contiguous tensor that does not keep its memory alive."""
    make = torch._C._construct_storage_from_data_pointer
    storage = make(tensor.data_ptr(), tensor.device, tensor.nbytes)
    with torch.inference_mode(False):  # or it could be written only in that mode
        return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())


def is_dynamo_exporting() -> bool:
    """Not every version's public flag says so. Call it only while Dynamo traces."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return bool(InstructionTranslator.current_tx().output.export)
    except (ImportError, AttributeError):
        return True  # plain ops are right in either case


def is_in_the_outermost_graph() -> bool:
    """False inside a higher-order op. Call it only while Dynamo traces."""
    try:
        from torch._dynamo.symbolic_convert import InstructionTranslator

        return InstructionTranslator.current_tx().output.current_tracer.parent is None
    except (ImportError, AttributeError):
        return False


@contextlib.contextmanager
def never_recomputed() -> Iterator[None]:
    """Has a compiled backward pass keep what is traced here, even inside `checkpoint`."""
    from torch.fx.experimental import proxy_tensor
    from torch.utils import checkpoint

    mode = getattr(proxy_tensor, "get_proxy_mode", lambda: None)()
    known = len(mode.tracer.graph.nodes) if mode else 0
    yield
    if mode and hasattr(checkpoint, "CheckpointPolicy"):
        nodes = mode.tracer.graph.nodes
        for node in itertools.islice(reversed(nodes), len(nodes) - known):
            node.meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE


def autograd_time() -> int:
    """The number of the first autograd node that can depend on what is computed now."""
    is_in_a_node = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return int(torch.autograd._get_sequence_nr()) - is_in_a_node


def time_of_running_node() -> int:
    """In a backward pass, the number of the autograd node that is being run."""
    return int(torch._C._current_autograd_node()._sequence_nr())


def error_that_dynamo_passes_on() -> type[Exception]:
    """Other errors it reports without their message. This imports Dynamo."""
    try:
        from torch._dynamo.exc import TorchRuntimeError
    except ImportError:
        return RuntimeError
    return TorchRuntimeError


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """What is computed here enters a `torch.jit` trace as a constant."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]
