"""The memory of a policy that keeps it to itself: how to reset it, set it aside and put it back."""

import collections
import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.base import learned_buffers, normalizers_in

Place = tuple[int, str]  # a holder, by its position, and the name of its attribute
_RESETS = "reset_memory", "reset"
_VALUES = (
    Tensor,
    np.ndarray,
    np.generic,
    int,
    float,
    tuple,
    list,
    dict,
    collections.deque,
    type(None),
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


class KeptMemory:
    """Looks at what acts, at the owner of that method, and at the module."""

    def __init__(self, function: object, module: nn.Module | None) -> None:
        owners = [
            o for o in (function, getattr(function, "__self__", None), module) if o is not None
        ]
        methods = (getattr(owner, name, None) for owner in owners for name in _RESETS)
        self._reset: Callable[..., object] | None = next(filter(callable, methods), None)
        self._arguments = {} if self._reset is None else _required_parameters(self._reset)
        self._unchecked_module = module  # until one call has left it as it was
        self._warned = WarnedOnce()
        parts = (p for o in owners for p in (o.modules() if isinstance(o, nn.Module) else [o]))
        self.holders: list[Any] = [*{id(part): part for part in parts if _is_users(part)}.values()]

    @property
    def has_reset(self) -> bool:
        return self._reset is not None

    @property
    def resets_all_rows_at_once(self) -> bool:
        return self.has_reset and "dones" not in self._arguments

    def reset(self, starts: Tensor | None, device: torch.device) -> None:
        """Calls the policy's own method, if it has one and an episode starts."""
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
                "The policy's reset() is left out, since it needs other arguments. Let it take "
                "none, or `dones`, a flag for each environment.",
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

    def values(self) -> dict[Place, Any]:
        """Gives the buffers and attributes in which a memory may lie, without copying them."""
        return {
            (i, name): value
            for i, holder in enumerate(self.holders)
            for name, value in _attributes(holder).items()
            if isinstance(value, _VALUES)
        }

    def assign(self, values: dict[Place, Any]) -> None:
        for (i, name), value in values.items():
            if getattr(self.holders[i], name, None) is not value:
                setattr(self.holders[i], name, value)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Puts the tensors and arrays of a policy with a `reset` back as they were on entering."""
        before = self.values() if self.has_reset else {}
        arrays = [array for value in before.values() for array in arrays_in(value)]
        copies = [x.detach().clone() if isinstance(x, Tensor) else x.copy() for x in arrays]
        try:
            yield
        finally:
            now = self.values() if before else {}
            self.assign({at: v for at, v in before.items() if arrays_in((v, now.get(at)))})
            with torch.inference_mode():
                for array, copy in zip(arrays, copies, strict=True):
                    if (array != copy).any():
                        array[...] = copy


def arrays_in(value: object) -> list[Any]:
    """Gives a tensor or an array, or those in tuples."""
    if isinstance(value, tuple):
        return [array for item in value for array in arrays_in(item)]
    return [value] if isinstance(value, Tensor | np.ndarray) else []


def _is_users(part: object) -> bool:
    is_stock = type(part).__module__.startswith(("torch.nn.", "torchnorm."))
    return hasattr(part, "__dict__") and not is_stock


def _attributes(holder: object) -> dict[str, object]:
    if not isinstance(holder, nn.Module):
        return vars(holder)
    own = {} if isinstance(holder, torch.jit.ScriptModule) else vars(holder)
    plain = {name: value for name, value in own.items() if name not in _OF_EVERY_MODULE}
    return plain | dict(holder._buffers.items())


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
