"""Calls the `reset()` of a policy that keeps its memory to itself, when episodes start."""

import inspect
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.base import learned_buffers, normalizers_in


class MemoryReset:
    """Finds `reset` on what acts, on the owner of that method, or on the module."""

    def __init__(self, function: object, module: nn.Module | None) -> None:
        owners = function, getattr(function, "__self__", None), module
        methods = (getattr(owner, "reset", None) for owner in owners)
        self._reset: Callable[..., object] | None = next(filter(callable, methods), None)
        self._arguments = {} if self._reset is None else _required_parameters(self._reset)
        self._unchecked_module = module  # until one call has left it as it was
        self._warned = WarnedOnce()

    def __call__(self, starts: Tensor | None, device: torch.device) -> None:
        if starts is None or self._reset is None:
            return
        learned, self._unchecked_module = _learned_tensors(self._unchecked_module), None
        before = [tensor.clone() for tensor in learned]
        if starts.all() and not any(self._arguments.values()):
            self._reset()
        elif "dones" in self._arguments:  # as in rsl_rl's models
            self._reset(dones=starts.to(device))
        else:
            self._warned.warn(
                "reset",
                "The policy's reset() is left out where it needs an argument, or where only some "
                "episodes of a batch start. Let it take `dones`, a flag for each environment.",
                UserWarning,
            )
        if not all(map(_are_equal, learned, before)):  # as a normalizer's own `reset` does
            for tensor, values in zip(learned, before, strict=True):
                tensor.copy_(values)
            self._reset = None
            warnings.warn(
                "The policy's reset() changes its weights or statistics. That has been undone, and "
                "it is not called when an episode starts.",
                stacklevel=2,
            )


def _required_parameters(function: Callable[..., object]) -> dict[str, bool]:
    """Tells for each parameter, by name, whether it is required."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # TorchScript's methods have no signature
        return {}
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {parameter.name: parameter.default is parameter.empty for parameter in named}


def _learned_tensors(module: nn.Module | None) -> list[Tensor]:
    if module is None:
        return []
    moments = [b for norm in normalizers_in(module) for b in learned_buffers(norm).values()]
    return [tensor.detach() for tensor in (*module.parameters(), *moments)]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, 0, 0, equal_nan=True)
