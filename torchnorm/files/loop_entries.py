"""The entries of `state=` that are not plain data: objects with a state, and large arrays."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm._compat.torch_internals import OF_EVERY_MODULE, uncompiled_key
from torchnorm.files import bulk
from torchnorm.generators import Access, generator_access

Array = Tensor | np.ndarray


class SavedObject(NamedTuple):
    kind: str
    state: object
    attributes: dict[str, object]


class SavedArray(NamedTuple):
    """A tensor or an array whose bytes are still in the file."""

    stored: bulk.Stored
    dtype: torch.dtype | np.dtype
    shape: tuple[int, ...]
    device: torch.device | None = None

    def read(self) -> Array:
        if isinstance(self.dtype, np.dtype):
            values: Array = np.empty(self.shape, self.dtype)
        else:
            values = torch.empty(self.shape, dtype=self.dtype, device=self.device or "cpu")
        self.read_into(values)
        return values

    def read_into(self, values: Array) -> None:
        """Fills contiguous memory of its own dtype and shape."""
        bulk.copy_into({"": shared_tensor(values)}, {"": self.stored})


def shared_tensor(values: Array) -> Tensor:
    """Gives a tensor, or an array's bytes as one. Memory is shared where it is contiguous."""
    if isinstance(values, Tensor):
        return bulk.dense(values.detach())
    flat = np.require(values, requirements=["C", "W"]).reshape(-1)
    return torch.from_numpy(flat.view(np.uint8))


def access_to(value: Any) -> Access | None:
    """Gives the way to an object's state, or None if it has none."""
    if isinstance(value, nn.Module) and not isinstance(value, Mapping):
        return Access(value.state_dict, functools.partial(_load_module, value))
    # On the class, because a wrapper may pass on the methods of what it only partly is.
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return Access(value.state_dict, value.load_state_dict)
    return generator_access(value)


def _load_module(module: nn.Module, state: Mapping[str, object]) -> None:
    """Loads a state, whether or not the same parts were compiled when it was saved."""
    names = {uncompiled_key(key): key for key in module.state_dict()}
    renamed = OrderedDict((names.get(uncompiled_key(k), k), v) for k, v in state.items())
    vars(renamed).update(getattr(state, "__dict__", {}))
    module.load_state_dict(renamed)


def copy_for_undoing(state: object) -> object:
    """Copies an object's state. The zeros of a new replay buffer get no memory in the copy."""
    zeros: dict[int, Any] = {}
    for values in arrays_in(state):
        if values.nbytes >= bulk.PIECE_BYTES and _has_only_zero_bytes(values):
            untouched = np.zeros(values.nbytes, np.uint8)
            own: Any = torch.from_numpy(untouched) if isinstance(values, Tensor) else untouched
            zeros[id(values)] = own.view(values.dtype).reshape(values.shape)
    return copy.deepcopy(state, zeros)


def arrays_in(state: object) -> Iterator[Array]:
    if type(state) is np.ndarray or (type(state) is Tensor and state.layout == torch.strided):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from arrays_in(item)


def _has_only_zero_bytes(values: Array) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "biuf" and not shared_tensor(values).numpy().any()
    return values.is_cpu and not shared_tensor(values).view(-1).view(torch.uint8).numpy().any()


def kind_of_object(value: object) -> str:
    """Says in words what must be equal in the file and in the loop."""
    if isinstance(value, torch.optim.Optimizer):  # which would take any shapes without a word
        shapes = [tuple(p.shape) for group in value.param_groups for p in group["params"]]
        return f"{type(value).__name__} for the shapes {shapes}"
    return "an object with a state"


def unsaved_attributes(value: object) -> dict[str, object]:
    """Gives the numbers and arrays that `state_dict` leaves out of a module without parameters.

    Replay buffers are often such modules, with their rows or their position in plain attributes.
    """
    kind: type[Any] = type(value)
    if not isinstance(value, nn.Module) or kind.__module__.startswith(("torch.", "torchnorm.")):
        return {}
    saves_itself = kind.state_dict is not nn.Module.state_dict
    saves_itself |= kind.get_extra_state is not nn.Module.get_extra_state
    if saves_itself or next(value.parameters(), None) is not None:
        return {}
    own = vars(value).items()
    return {name: item for name, item in own if name not in OF_EVERY_MODULE and _is_data(item)}


def _is_data(value: object) -> bool:
    if isinstance(value, Mapping) and access_to(value) is None:
        return all(map(_is_data, value.values()))
    if type(value).__name__ in ("list", "tuple", "deque"):
        return all(map(_is_data, value))  # type: ignore[call-overload]
    is_numeric = isinstance(value, Array | np.generic | int | float | None)
    return is_numeric or access_to(value) is not None
