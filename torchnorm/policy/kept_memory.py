"""The memory of a policy that keeps it to itself: how to reset it, set it aside and put it back."""

import collections
import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm._compat.torch_internals import OF_EVERY_MODULE
from torchnorm.agents.stepping import Stepping
from torchnorm.held import copy_without_graphs
from torchnorm.normalizers.alerts import WarnedOnce
from torchnorm.normalizers.base import learned_buffers, normalizers_in

Place = tuple[int, str]  # a holder, by its position, and the name of its attribute
_RESETS = "reset_memory", "reset"
_MUTABLE = Tensor | np.ndarray | list | dict | collections.deque


class KeptMemory:
    """Looks at what acts, at the owner of that method, and at the module."""

    def __init__(self, function: object, module: nn.Module | None) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        owners = [
            o for o in (function, getattr(function, "__self__", None), module) if o is not None
        ]
        methods = (getattr(owner, name, None) for owner in owners for name in _RESETS)
        self._reset: Callable[..., object] | None = next(filter(callable, methods), None)
        self._arguments = {} if self._reset is None else _required_parameters(self._reset)
        self._unchecked_module = module  # until one call has left it as it was
        self._warned = WarnedOnce()
        parts = (p for o in owners for p in (o.modules() if isinstance(o, nn.Module) else [o]))
        own = [part for part in parts if _is_users(part)]
        helpers = (
            value for part in own for value in _attributes(part).values() if _is_helper(value)
        )
        self.holders: list[Any] = [*{id(part): part for part in (*own, *helpers)}.values()]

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
            try:
                self._reset(dones=starts.to(device))
            except (IndexError, RuntimeError) as error:
                raise ValueError(
                    f"The policy's reset() fails on `dones` for {len(starts)} environment(s): "
                    f"{error}. Without arguments, let it forget all, and take any batch size after."
                ) from error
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
            if not callable(value)
        }

    def assign(self, values: dict[Place, Any]) -> None:
        for (i, name), value in values.items():
            if getattr(self.holders[i], name, None) is not value:
                setattr(self.holders[i], name, value)

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Puts all those back as they were on entering, in place."""
        before = self.values()
        contents = [(part, _copy_of_content(part)) for part in _parts_of([*before.values()], set())]
        try:
            yield
        finally:
            for i, name in self.values().keys() - before.keys():
                vars(self.holders[i]).pop(name, None)
            self.assign(before)
            with torch.inference_mode():
                for part, content in contents:
                    _put_back(part, content)


def copied(values: dict[Place, Any]) -> dict[Place, Any]:
    """Copies arrays and containers. Other objects are shared, or are holders themselves."""
    own = {place: value for place, value in values.items() if isinstance(value, _MUTABLE | tuple)}
    return values | copy_without_graphs(own)


def _parts_of(value: object, seen: set[int]) -> Iterator[Any]:
    """Yields all arrays and containers in it that can change in place."""
    if isinstance(value, _MUTABLE | tuple) and id(value) not in seen:
        seen.add(id(value))
        if not isinstance(value, tuple):
            yield value
        if not isinstance(value, Tensor | np.ndarray):
            for item in value.values() if isinstance(value, dict) else value:
                yield from _parts_of(item, seen)


def _copy_of_content(part: Any) -> object:
    return part.detach().clone() if isinstance(part, Tensor) else part.copy()


def _put_back(part: Any, content: Any) -> None:
    if not isinstance(part, Tensor | np.ndarray):
        part.clear()
        (part.update if isinstance(part, dict) else part.extend)(content)
    elif (part != content).any():  # an unchanged one may be read-only
        part[...] = content


def _is_users(part: object) -> bool:
    is_stock = type(part).__module__.startswith(("torch.nn.", "torchnorm."))
    return isinstance(part, Stepping) or (hasattr(part, "__dict__") and not is_stock)


def _is_helper(value: object) -> bool:
    """Such as a history of frames, in an object of its own. An environment is none."""
    can_forget = hasattr(value, "reset") or hasattr(value, "clear")
    return (
        can_forget
        and _is_users(value)
        and not (isinstance(value, _MUTABLE) or hasattr(value, "step"))
    )


def _attributes(holder: object) -> dict[str, object]:
    if isinstance(holder, Stepping):
        return {"_state": vars(holder).get("_state")}
    if not isinstance(holder, nn.Module):
        return vars(holder)
    own = {} if isinstance(holder, torch.jit.ScriptModule) else vars(holder)
    plain = {name: value for name, value in own.items() if name not in OF_EVERY_MODULE}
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
