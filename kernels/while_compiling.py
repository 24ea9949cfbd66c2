"""Functions that Dynamo runs while it traces, where it would otherwise trace into them.

Import this only from code that is being compiled: it imports Dynamo, which takes a second.
"""

import importlib.util

import torch
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator

from . import dispatch, probes

# On 2.4, Inductor gives wrong results for buffers that share a storage. 2.5 and 2.6 are untested.
OLDEST_WITH_CUSTOM_OPS = "2.7"


class WrongShape(TorchRuntimeError, ValueError):
    """Dynamo lets its own errors through. Others it reports without their message."""


@torch.compiler.assume_constant_result
def refuse(message: str) -> None:
    raise WrongShape(message)


@torch.compiler.assume_constant_result
def may_use_custom_ops(device_type: str) -> bool:
    """An exported file must run without torchnorm, and `torch.func` has no rules for the ops."""
    if torch.__version__ < OLDEST_WITH_CUSTOM_OPS or _is_exporting() or probes.is_transforming():
        return False
    requested, native = dispatch.requested_backend(), dispatch.NATIVE.get(device_type)
    if requested == "auto":
        return native is not None and importlib.util.find_spec(native) is not None
    return requested != "torch"


def _is_exporting() -> bool:
    return torch.compiler.is_exporting() or InstructionTranslator.current_tx().output.export
