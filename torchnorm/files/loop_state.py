"""The `state=` of `torchnorm.save` and `torchnorm.load`: the rest of a user's training loop.

Tensors and arrays go into the file and back piece by piece, so memory holds each only once.
"""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchnorm.files import bulk
from torchnorm.files.plain_data import decode_data, encode_data, heap_tensor
from torchnorm.spaces import Path, path_text

_HEAP = "heap"
_SCALARS = bool, int, float, str, bytes, type(None)


class _Entry(NamedTuple):
    holder: Any  # the dict or list that has it
    path: Path
    value: Any

    @property
    def name(self) -> str:
        return f"state{path_text(self.path)}"


class _Access(NamedTuple):
    """How the state of an object is read and written."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def pack_state(state: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A section of a file, and its large tensors."""
    heap, described, large = bytearray(), {}, {}
    for i, entry in enumerate(_entries(state)):
        if isinstance(entry.value, Tensor | np.ndarray):
            large[content := str(i)] = _as_tensor(entry.value)
        else:
            access = _access_to(entry.value)
            try:
                content = encode_data(access.get() if access else entry.value, heap)  # type: ignore[assignment]
            except TypeError as error:
                raise TypeError(f"Cannot save {entry.name}: {error}") from None
        described[entry.name] = {"kind": _kind_of(entry), "content": content}
    generators = {name: encode_data(one.get(), heap) for name, one in _global_generators().items()}
    return {"entries": described, "generators": generators}, {**large, _HEAP: heap_tensor(heap)}


@contextlib.contextmanager
def restoring_state(
    state: object, section: dict[str, Any], large: Mapping[str, bulk.Stored]
) -> Iterator[None]:
    """Fills `state`, unless that or the body of the context fails. Then nothing has changed."""
    entries, saved = list(_entries(state)), section["entries"]
    _require_same_entries(entries, saved)
    heap = torch.empty(large[_HEAP].shape, dtype=torch.uint8)
    bulk.copy_into({_HEAP: heap}, large)
    arrays = {
        saved[entry.name]["content"]: entry
        for entry in entries
        if isinstance(entry.value, Tensor | np.ndarray)
    }
    bulk.require_intact([large[name] for name in arrays])  # since these cannot be put back
    values = {
        entry.name: decode_data(saved[entry.name]["content"], heap, None)
        for entry in entries
        if not isinstance(entry.value, Tensor | np.ndarray)
    }
    with contextlib.ExitStack() as undo:
        for entry in entries:
            if access := _access_to(entry.value):
                undo.callback(access.set, copy.deepcopy(access.get()))
                try:
                    access.set(values.pop(entry.name))
                except Exception as error:
                    raise ValueError(f"it does not fit {entry.name}: {error}") from error
        yield
        undo.pop_all()
    _fill_arrays(arrays, large)
    for entry in entries:
        if entry.name in values:
            entry.holder[entry.path[-1]] = values[entry.name]
    for name, access in _global_generators().items():
        if name in section["generators"]:
            access.set(decode_data(section["generators"][name], heap, None))


def _entries(state: object) -> Iterator[_Entry]:
    if not isinstance(state, dict):
        raise TypeError(f"state= takes a dict, got {type(state).__name__}.")
    return _entries_in(state, ())


def _entries_in(holder: dict[Any, Any] | list[Any], path: Path) -> Iterator[_Entry]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        entry = _Entry(holder, (*path, key), value)
        if type(key) not in _SCALARS:
            raise TypeError(f"The key of {entry.name} must be a string or a number.")
        if isinstance(value, dict | list) and not (_is_plain(value) or _access_to(value)):
            yield from _entries_in(value, entry.path)
        else:
            _kind_of(entry)  # which refuses what cannot be saved
            yield entry


def _is_plain(value: object) -> bool:
    """Such a list or dict is replaced as a whole, and so may change its length."""
    if type(value) is dict:
        return all(map(_is_plain, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))  # type: ignore[call-overload]
    return type(value) in _SCALARS or isinstance(value, np.number | np.bool_)


def _kind_of(entry: _Entry) -> str:
    """What must be equal in the file and in the loop, in words."""
    value = entry.value
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        return f"a tensor of shape {tuple(value.shape)} and {value.dtype}"
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"an array of shape {value.shape} and {value.dtype}"
    if isinstance(value, torch.optim.Optimizer):  # which would take any shapes without a word
        shapes = [tuple(p.shape) for group in value.param_groups for p in group["params"]]
        return f"{type(value).__name__} for the shapes {shapes}"
    if _access_to(value):
        return "an object with a state"
    if _is_plain(value):
        return "plain data"
    raise TypeError(
        f"{entry.name} is a {type(value).__name__}. An entry must be an object with state_dict and "
        "load_state_dict, a dense tensor or array of numbers, a random generator, plain data, or a "
        "dict or list of these. For an environment in wrappers, give env.unwrapped."
    )


def _access_to(value: Any) -> _Access | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Access(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _Access(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return _Access(value.getstate, value.setstate)
    # On the class, because a wrapper may pass on the methods of what it only partly is.
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return _Access(value.state_dict, value.load_state_dict)
    return None


def _global_generators() -> dict[str, _Access]:
    found = {
        "python": _Access(random.getstate, random.setstate),
        "numpy": _Access(np.random.get_state, np.random.set_state),
        "torch": _Access(torch.get_rng_state, torch.set_rng_state),
    }
    for i, generator in enumerate(torch.cuda.default_generators):  # none before CUDA is used
        found[f"cuda:{i}"] = _Access(generator.get_state, generator.set_state)
    return found


def _require_same_entries(entries: list[_Entry], saved: dict[str, Any]) -> None:
    for entry in entries:
        if entry.name not in saved:
            raise ValueError(f"it has no {entry.name}. It has {', '.join(saved) or 'no entry'}.")
        if (then := saved[entry.name]["kind"]) != (now := _kind_of(entry)):
            raise ValueError(f"{entry.name} is {now}, but was saved as {then}.")
        if not _is_writable(entry.value):
            raise ValueError(f"{entry.name} cannot be written in place.")
    if surplus := saved.keys() - {entry.name for entry in entries}:
        raise ValueError(f"it also has {min(surplus)}, which state= lacks.")


def _is_writable(value: object) -> bool:
    if isinstance(value, Tensor):
        is_expanded = any(
            n > 1 and step == 0 for n, step in zip(value.shape, value.stride(), strict=True)
        )
        return not is_expanded and (not value.is_inference() or torch.is_inference_mode_enabled())
    return not isinstance(value, np.ndarray) or value.flags.writeable


def _as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """An array becomes its bytes. Memory is shared where it is contiguous."""
    if isinstance(values, Tensor):
        return bulk.dense(values.detach())
    flat = np.require(values, requirements=["C", "W"]).reshape(-1)
    return torch.from_numpy(flat.view(np.uint8))


def _fill_arrays(arrays: dict[str, _Entry], large: Mapping[str, bulk.Stored]) -> None:
    targets = {name: _as_tensor(entry.value) for name, entry in arrays.items()}
    bulk.copy_into(targets, large)
    for name, (_, _, values) in arrays.items():
        if isinstance(values, np.ndarray) and not values.flags.c_contiguous:
            values[...] = targets[name].numpy().view(values.dtype).reshape(values.shape)
        elif isinstance(values, Tensor) and values.data_ptr() != targets[name].data_ptr():
            values.detach().copy_(targets[name])
