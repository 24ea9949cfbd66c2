"""Functions that Dynamo runs while it traces, where it would otherwise trace into them.

Import this only from code that is being compiled: it imports Dynamo, which takes a second.
No other module may have these functions' names: torch 2.4 stores each result as a global of that
name, in the module whose function is compiled.
"""

import importlib.util

import torch

from . import dispatch, torch_internals

# On 2.4, Inductor gives wrong results for buffers that share a storage. 2.5 and 2.6 are untested.
OLDEST_WITH_CUSTOM_OPS = "2.7"


class WrongShape(torch_internals.error_that_dynamo_passes_on(), ValueError):  # type: ignore[misc]
    pass


@torch.compiler.assume_constant_result
def refuse(message: str) -> None:
    raise WrongShape(message)


@torch.compiler.assume_constant_result
def may_use_ops() -> bool:
    """An exported file must run without torchnorm, and `torch.func` has no rules for the ops."""
    return not (
        torch.__version__ < OLDEST_WITH_CUSTOM_OPS
        or torch_internals.MISSING
        or torch.compiler.is_exporting()
        or torch_internals.is_dynamo_exporting()
        or torch_internals.is_transforming()
    )


@torch.compiler.assume_constant_result
def may_use_kernels(device_type: str) -> bool:
    if not (may_use_ops() and torch_internals.CAN_BORROW_MEMORY):
        return False
    requested, native = dispatch.requested_backend(), dispatch.NATIVE.get(device_type)
    if requested == "auto":
        return native is not None and importlib.util.find_spec(native) is not None
    return requested != "torch"


@torch.compiler.assume_constant_result
def may_set_attributes() -> bool:
    """Dynamo refuses a side effect in an export, and inside such ops as `checkpoint` and `cond`."""
    is_exporting = getattr(torch.compiler, "is_exporting", bool)()
    return not (is_exporting or torch_internals.is_dynamo_exporting()) and (
        torch_internals.is_in_the_outermost_graph()
    )
