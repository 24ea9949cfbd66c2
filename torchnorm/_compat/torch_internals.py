"""What torchnorm needs of torch's private interface, outside the kernels.

A name is looked up when it is used, or has a fall-back, so that none can break the import. Only a
module's own tables (`_buffers`, `_parameters`, `_modules`) and the methods that torch has modules
override are used elsewhere.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from torchnorm.kernels.guards import Guards

OF_EVERY_MODULE = frozenset(vars(nn.Module()))  # the attributes that torch itself sets
COMPILED_INNER = "_orig_mod"  # what `torch.compile`'s wrapper calls the module inside it
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` adds to a module
DDP_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"
DDP_IGNORE_MARK = "_ddp_ignored"  # on a tensor, for DDP's mixed precision

_UNKNOWN = {"unknown": True}  # counts as a hook, so that the call goes through torch
_forward, _before_forward, _backward, _before_backward = (
    getattr(nn.modules.module, f"_global_{kind}_hooks", _UNKNOWN)
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)


def uncompiled_key(key: str) -> str:
    """A `state_dict` key without the prefix that `torch.compile` adds."""
    return key.replace(f"{COMPILED_INNER}.", "")


def uncompiled(module: object) -> Any:
    return getattr(module, COMPILED_INNER, module)


def call_is_only_forward(module: nn.Module) -> bool:
    """Whether calling the module would do nothing but run its class's `forward`."""
    own = module.__dict__
    try:
        return not (
            _forward
            or _before_forward
            or _backward
            or _before_backward
            or own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or "forward" in own
            or COMPILED_CALL in own
        )
    except KeyError:
        return False


def guard_plain_call(module: nn.Module, guards: "Guards") -> bool:
    """Whether a call gives just what the class's `forward` gives. The guards keep the answer."""
    own = vars(module)
    hooks = [guards.item(own, name) for name in ("_forward_hooks", "_forward_pre_hooks")]
    return guards.item(own, "forward") is None and not any(
        table is None or guards.size(table) for table in (_forward, _before_forward, *hooks)
    )


def has_forward_hooks(module: nn.Module) -> bool:
    return any(vars(module).get(name) for name in ("_forward_hooks", "_forward_pre_hooks"))


def after_state_dict(module: nn.Module, hook: Callable[..., None]) -> None:
    module._register_state_dict_hook(hook)


def before_load_state_dict(module: nn.Module, hook: Callable[..., None]) -> None:
    module._register_load_state_dict_pre_hook(hook)


def saved_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own entries of a `state_dict`, without running its hooks."""
    own = {**module._buffers, **module._parameters}
    unsaved = module._non_persistent_buffers_set
    return {name: value for name, value in own.items() if value is not None and name not in unsaved}


def write_count(tensor: Tensor) -> int:
    """It grows whenever torch writes into the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def validates_distributions() -> bool:
    return bool(getattr(torch.distributions.Distribution, "_validate_args", True))


def lerp_each(starts: list[Tensor], ends: list[Tensor], weight: float) -> None:
    torch._foreach_lerp_(starts, ends, weight)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    if torch.compiler.is_compiling():  # which fuses only single copies with what precedes them
        for target, source in zip(targets, sources):  # noqa: B905  (torch 2.4 traces no `strict`)
            target.copy_(source)
    else:
        torch._foreach_copy_(targets, sources)


def flattened(tensors: list[Tensor]) -> Tensor:
    flat: Tensor = torch.ops.aten.flatten_dense_tensors.default(tensors)
    return flat


def views_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    views: list[Tensor] = torch.ops.aten.unflatten_dense_tensors.default(flat, tensors)
    return views


def mark_static(tensors: Iterable[Tensor]) -> None:
    """A CUDA graph then reads and writes these where they are, as it does a module's own."""
    from torch._dynamo import mark_static_address

    # Older versions make such a tensor a part of the graph, which another trainer would then reuse.
    is_built_in = torch.__version__ < "2.7"
    for tensor in tensors:
        mark_static_address(tensor, guard=is_built_in)


@contextlib.contextmanager
def restoring_step_marker() -> Iterator[None]:
    """Once a step has been marked, torch no longer tells anyone's CUDA graphs' steps apart."""
    from torch._inductor.cudagraph_trees import MarkStepBox

    before = MarkStepBox.mark_step_counter
    try:
        yield
    finally:
        MarkStepBox.mark_step_counter = before


def add_to_each(tensors: list[Tensor], amount: Tensor) -> None:
    # As a list, because a lone tensor would be read as a number, on the host.
    torch._foreach_add_(tensors, [amount] * len(tensors))


def fused_adam(*lists: list[Tensor], **settings: Any) -> None:
    torch._fused_adam_(*lists, **settings)


def known_to_inductor(names: Iterable[str]) -> set[str]:
    from torch import _inductor

    return set(names) & set(_inductor.list_options())


def tracing_gradients() -> contextlib.AbstractContextManager[object]:
    """Makes a loss and its gradient one graph. Older versions compile each by itself."""
    from torch._dynamo import config

    if not hasattr(config, "trace_autograd_ops"):
        return contextlib.nullcontext()
    patch: contextlib.AbstractContextManager[object] = config.patch(trace_autograd_ops=True)
    return patch


def allowing_more_graphs() -> contextlib.AbstractContextManager[object]:
    """Keeps the graphs that exist from counting towards Dynamo's limits for each function.

    Past those it runs eagerly, and a sweep's trainers all compile the same few functions.
    """
    from torch._dynamo import config, utils

    so_far = utils.counters["frames"]["total"] + utils.counters["stats"]["unique_graphs"]
    name = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    limits = {limit: getattr(config, limit) + so_far for limit in (name, f"accumulated_{name}")}
    patch: contextlib.AbstractContextManager[object] = config.patch(limits)
    return patch


def assert_in_graph(condition: Tensor, message: str) -> None:
    """Lets a compiled graph fail when it runs, without a branch on the value."""
    torch._assert_async(condition, message)
