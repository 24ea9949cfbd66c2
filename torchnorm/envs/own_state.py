"""Saves and restores an environment that has methods for it, as plain data."""

import warnings
import zlib
from typing import Any

import numpy as np
import torch

from torchnorm.envs.record import has_effect
from torchnorm.envs.stack import core_of, is_from, layers
from torchnorm.files.plain_data import Node, decode_data, encode_data

_METHODS = {"state_dict": "load_state_dict", "get_state_dict": "set_state_dict"}
_SMALL_ARRAY = 4096


class OwnState:
    """Calls `state_dict` and `load_state_dict`, or the like, on the outermost layer with them."""

    def __init__(self, env: object) -> None:
        self._get = self._set = None
        self.is_complete = False  # whether that state is all there is
        outside: list[object] = []
        for layer in layers(env):
            for getter, setter in _METHODS.items():
                # On the class, because old wrappers forward attributes that they lack.
                if hasattr(type(layer), getter) and hasattr(type(layer), setter):
                    self._get, self._set = getattr(layer, getter), getattr(layer, setter)
                    # nn.Module's own leaves out plain attributes, where episodes usually live.
                    is_inherited = getattr(type(layer), getter) is torch.nn.Module.state_dict
                    self.is_complete = not (is_inherited or any(map(has_effect, outside)))
                    self._device = getattr(layer, "device", None)
                    return
            if "envs" in vars(layer):
                return  # what follows is one of several
            outside.append(layer)

    def save(self, heap: bytearray) -> Any:
        """Arrays and tensors go onto `heap`, so that a file has one tensor for all of them.

        None if the environment has no state that a file can hold.
        """
        if self._get is None:
            return None
        try:
            return encode_data(self._get(), heap)
        except (TypeError, NotImplementedError) as error:
            self._get = None
            warnings.warn(f"The environment's own state is not saved: {error}", stacklevel=2)
            return None

    def load(self, saved: Node | None, heap: torch.Tensor, device: object = None) -> bool:
        """Tensors that were not on the CPU go to `device`, or else to the environment's."""
        if saved is None or self._set is None:
            return False
        self._set(decode_data(saved, heap, device or self._device))
        return True


def visible_state(env: object) -> dict[str, str]:
    """Checksums of the numbers and small arrays among the attributes of all layers.

    They cannot restore an environment, but show when playing an episode again has not.
    """
    found = {}
    for layer in filter(has_effect, layers(env)):
        for name, value in vars(layer).items():
            is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
            if type(value) in (int, float) or (is_numeric and value.size <= _SMALL_ARRAY):
                checksum = zlib.crc32(value.tobytes() if is_numeric else repr(value).encode())
                found[f"{type(layer).__name__}.{name}"] = f"{checksum:08x}"
    return found


def has_box2d_world(env: object) -> bool:
    """The order in which it resolves contacts depends on all earlier episodes."""
    return any(is_from(value, "Box2D") for value in vars(core_of(env)).values())
