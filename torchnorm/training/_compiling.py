"""How `compile=True` uses `torch.compile`. Settings that a version of torch lacks are left out."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

_ON_THE_CPU = {
    "cpp_wrapper": True,  # Python between the kernels would cost as much as they do
    "cpp.use_decompose_tanh": True,  # through exp, which is several times faster
}


def compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Under CUDA graphs, a result lasts only until the next call of any such function."""
    if device.type != "cuda":
        from torch import _inductor

        known = _inductor.list_options()
        options: Any = {name: value for name, value in _ON_THE_CPU.items() if name in known}
        return torch.compile(function, dynamic=False, options=options)
    graphed = torch.compile(function, dynamic=False, mode="reduce-overhead")

    def replay(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return graphed(*arguments)

    return replay


def tracing_gradients() -> contextlib.AbstractContextManager[Any]:
    """Makes a loss and its gradient one graph. Older versions compile each by itself."""
    from torch._dynamo import config

    if not hasattr(config, "trace_autograd_ops"):
        return contextlib.nullcontext()
    patch: contextlib.AbstractContextManager[Any] = config.patch(trace_autograd_ops=True)
    return patch
