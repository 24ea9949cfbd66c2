"""Saves and restores an environment that has methods for it, as plain data."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torchnorm.envs.record import has_effect
from torchnorm.envs.stack import layers

_METHODS = {"state_dict": "load_state_dict", "get_state_dict": "set_state_dict"}


class OwnState:
    """Uses the outermost layer of `env` that has a pair of such methods."""

    def __init__(self, env: Any) -> None:
        self._get = self._set = None
        self.is_complete = False  # whether no wrapper outside that layer may hold state
        outside: list[Any] = []
        for layer in layers(env):
            for getter, setter in _METHODS.items():
                # On the class, because old wrappers forward attributes that they lack.
                if hasattr(type(layer), getter) and hasattr(type(layer), setter):
                    self._get, self._set = getattr(layer, getter), getattr(layer, setter)
                    self.is_complete = not any(map(has_effect, outside))
                    self._device = getattr(layer, "device", None)
                    return
            if "envs" in vars(layer):
                return  # what follows is one of several
            outside.append(layer)

    def save(self) -> Any:
        """None if the environment has no state that a file can hold."""
        if self._get is None:
            return None
        try:
            return _encode(self._get())
        except (TypeError, NotImplementedError) as error:
            self._get = None
            warnings.warn(f"The environment's own state is not saved: {error}", stacklevel=2)
            return None

    def load(self, saved: Any) -> bool:
        if saved is None or self._set is None:
            return False
        self._set(self._decode(saved))
        return True

    def _decode(self, saved: Any) -> Any:
        kind, value = saved
        if kind == "dict":
            return {self._decode(key): self._decode(item) for key, item in value}
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(map(self._decode, value))
        if kind in ("array", "scalar"):
            dtype, shape, content = value
            array = content.numpy().view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        return value.to(self._device) if kind == "device tensor" else value


def _encode(value: Any) -> tuple[str, Any]:
    if isinstance(value, torch.Tensor):
        # A generator's state must stay on the CPU, wherever the simulator runs.
        return "tensor" if value.is_cpu else "device tensor", value.detach().to("cpu", copy=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, (value.dtype.str, value.shape, content)
    if isinstance(value, Mapping):
        return "dict", [(_encode(key), _encode(item)) for key, item in value.items()]
    if type(value) in (list, tuple):
        return type(value).__name__, [_encode(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return "value", value
    raise TypeError(f"it holds a {type(value).__name__}. Use tensors, arrays and plain values.")
