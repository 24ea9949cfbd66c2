"""TorchScript, which robots' controllers still take.

torch warns at every use of it, and 2.16 has these functions only in the modules that define them.
"""

import warnings
from typing import Any

import torch

LOAD_NAME = "torch.jit.load" if hasattr(torch.jit, "load") else "torch.jit._serialization.load"


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls `torch.jit`'s `load`, `save`, `script` or `trace`, without its warnings."""
    places = "_serialization", "_script", "_trace"
    modules = torch.jit, *(getattr(torch.jit, place, None) for place in places)
    function = next((getattr(module, name) for module in modules if hasattr(module, name)), None)
    if function is None:
        raise ImportError(f"torch {torch.__version__} has no TorchScript. Use ONNX, or torch 2.14.")
    with warnings.catch_warnings():
        for category in DeprecationWarning, FutureWarning:
            warnings.simplefilter("ignore", category)
        return function(*args, **kwargs)
