"""The `state=` of `torchnorm.save` and `torchnorm.load`: the rest of a user's training loop.

Large tensors and arrays go into the file and back piece by piece, so memory holds each only once.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchnorm.files import bulk
from torchnorm.files.loop_entries import (
    Array,
    SavedArray,
    SavedObject,
    access_to,
    arrays_in,
    copy_for_undoing,
    kind_of_object,
    shared_tensor,
    unsaved_attributes,
)
from torchnorm.files.plain_data import (
    DTYPES,
    SCALARS,
    Decode,
    Node,
    array_dtype,
    decode_data,
    dtype_text,
    encode_data,
    heap_tensor,
    place_text,
)
from torchnorm.generators import Access, global_generators
from torchnorm.spaces import Path

_HEAP = "heap"
_LARGE_BYTES = 1 << 18
_SEQUENCES = list, tuple, deque


def pack_state(state: object) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Gives a section of a file, and its large tensors."""
    _require_dict(state)
    heap, large, objects = bytearray(), dict[str, Tensor](), list[object]()

    def special(value: Any, path: Path) -> Node | None:
        if _is_large(value):
            large[name := str(len(large))] = shared_tensor(value)
            if isinstance(value, np.ndarray):
                return "large array", (name, dtype_text(value.dtype), value.shape)
            return "large tensor", (name, str(value.dtype), tuple(value.shape), value.is_cpu)
        if hasattr(value, "unwrapped") and access_to(value) is None:
            raise TypeError(
                f"{place_text(path)} is a {type(value).__name__}, which has no state_dict and "
                "load_state_dict. For an environment in wrappers, give env.unwrapped."
            )
        if (access := access_to(value)) is None:
            return None
        objects.append(value)
        own = (
            encode_data(x, heap, special, path) for x in (access.get(), unsaved_attributes(value))
        )
        return "object", (kind_of_object(value), *own)

    try:
        tree = encode_data(state, heap, special)
    except TypeError as error:
        raise TypeError(f"Cannot save the loop: {error}") from None
    generators = {name: encode_data(one.get(), heap) for name, one in global_generators().items()}
    is_run = any(isinstance(one, torch.optim.Optimizer) for one in objects)
    section = {"state": tree, "generators": generators, "has_optimizer": is_run}
    return section, {**large, _HEAP: heap_tensor(heap)}


def _is_large(value: object) -> bool:
    if isinstance(value, Tensor):
        is_dense = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return is_dense and not value.is_meta and value.nbytes >= _LARGE_BYTES
    is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
    return is_array and value.nbytes >= _LARGE_BYTES  # type: ignore[attr-defined]


def _require_dict(state: object) -> None:
    if not isinstance(state, dict):
        raise TypeError(f"state= takes a dict, got {type(state).__name__}.")


@contextlib.contextmanager
def restoring_state(
    state: dict[Any, Any],
    section: dict[str, Any],
    large: Mapping[str, bulk.Stored],
    module: nn.Module | None,
) -> Iterator[None]:
    """Fills `state`, unless that or the body of the context fails. Then nothing has changed.

    The body fills `module`, or builds a new one if that is None.
    """
    _require_dict(state)
    heap = torch.empty(large[_HEAP].shape, dtype=torch.uint8, device="cpu")
    bulk.copy_into({_HEAP: heap}, large)
    merge = _Merge([] if module is None else [*module.parameters(), *module.buffers()])
    merge.leave_views_alone(state)
    merge.merged(state, _decoded(section["state"], heap, large), ())
    if module is None:
        merge.require_optimizers_of_its_own()
    bulk.require_intact(merge.unread)  # since what they replace cannot be put back
    with contextlib.ExitStack() as undo:
        for path, access, saved in merge.objects:
            undo.callback(access.set, copy_for_undoing(access.get()))
            try:
                access.set(saved)
            except Exception as error:
                raise ValueError(f"it does not fit {place_text(path)}: {error}") from error
        yield
        undo.pop_all()
    for write in merge.writes:
        write()
    for name, access in global_generators().items():
        if name in section["generators"]:
            access.set(decode_data(section["generators"][name], heap, None))


def _decoded(tree: Node, heap: Tensor, large: Mapping[str, bulk.Stored]) -> object:
    """Gives the saved state. Its large arrays are not read yet, except those of objects."""
    gpu = torch.device("cuda") if torch.cuda.is_available() else None
    unread = {
        "large array": lambda v: SavedArray(large[v[0]], array_dtype(v[1]), tuple(v[2])),
        "large tensor": lambda v: SavedArray(
            large[v[0]], DTYPES[v[1]], tuple(v[2]), None if v[3] else gpu
        ),
    }
    at_once: Decode = {
        "large array": lambda v: unread["large array"](v).read(),
        "large tensor": lambda v: unread["large tensor"](v).read(),
    }
    read: Decode = {
        **at_once,
        "large tensor": lambda v: unread["large tensor"](v)._replace(device=None).read(),
        "object": lambda v: decode_data(v[1], heap, None, read),
    }

    def saved_object(content: Sequence[Any]) -> SavedObject:
        kind, state, attributes = content
        return SavedObject(kind, decode_data(state, heap, None, read), decode(attributes))

    def decode(node: Node) -> Any:
        return decode_data(node, heap, gpu, {**unread, **others})

    others: Decode = {
        "object": saved_object,
        "column": lambda column: decode_data(("column", column), heap, gpu, at_once),
        "dict or list": lambda items: _DictOrList(decode(("dict", items))),
    }
    return decode(tree)


class _DictOrList(dict[int, object]):
    """From an older file: it becomes what the loop has in its place."""


class _Merge:
    """Works out how the saved values get into the loop's own, and changes nothing yet.

    All that can be is filled in place, since the script may know it by another name too.
    """

    def __init__(self, module_tensors: Iterable[Tensor]) -> None:
        self.objects: list[tuple[Path, Access, object]] = []
        self.writes: list[Callable[[], object]] = []
        self.unread: list[bulk.Stored] = []
        self._optimizers: dict[Path, torch.optim.Optimizer] = {}
        self._views: set[int] = set()
        self._restored: set[int] = set()  # the ids of tensors that get their saved values
        # Memory that gets other values already, as in `[np.zeros(3)] * 4` or `agent.state_dict()`.
        self._taken = {tensor.data_ptr() for tensor in module_tensors}

    def leave_views_alone(self, state: object) -> None:
        """Notes arrays that are part of another in `state`, so that this one is filled instead."""
        arrays = list(arrays_in(state))
        extents = set(map(_extent, arrays))
        parts = (one for one in arrays if _memory_of(one) != _extent(one))
        self._views = {id(one) for one in parts if _memory_of(one) in extents}

    def merged(self, live: Any, saved: Any, path: Path) -> object:
        """Gives what takes the place of `live`, which is that itself wherever it can be filled."""
        if live is None and _is_complete(saved):
            return saved
        if isinstance(saved, SavedObject):
            return self._object(live, saved, path)
        if isinstance(saved, _DictOrList):
            saved = dict(saved) if isinstance(live, dict) else list(saved.values())
        if access_to(live) is None:
            if isinstance(saved, SavedArray | Array):
                self._require_no_object(live, path)
                return self._array(live, saved, path)
            if isinstance(saved, dict):
                return self._dict(live, saved, path)
            if isinstance(saved, _SEQUENCES) and not isinstance(saved, torch.Size):
                return self._sequence(live, saved, path)
        self._require_no_object(live, path)
        if isinstance(live, set) and isinstance(saved, set):
            self.writes += [live.clear, functools.partial(live.update, saved)]
            return live
        return saved

    def _object(self, live: object, saved: SavedObject, path: Path) -> object:
        if (access := access_to(live)) is None:
            raise ValueError(
                f"it also has {place_text(path)}, {saved.kind}, which state= lacks. "
                "Make that first."
            )
        if (kind := kind_of_object(live)) != saved.kind:
            raise ValueError(f"{place_text(path)} is {kind}, but was saved as {saved.kind}.")
        self.objects.append((path, access, saved.state))
        if isinstance(live, torch.optim.Optimizer):
            self._optimizers[path] = live
        elif isinstance(live, nn.Module):
            self._restored.update(map(id, live.parameters()))
            self._taken.update(tensor.data_ptr() for tensor in live.parameters())
        for name, item in saved.attributes.items():
            value = self.merged(getattr(live, name, None), item, (*path, name))
            self.writes.append(functools.partial(setattr, live, name, value))
        return live

    def _dict(self, live: object, saved: dict[Any, Any], path: Path) -> object:
        target = live if isinstance(live, dict) and self._is_free(id(live)) else saved
        old = live if isinstance(live, dict) else {}
        if not old:
            self._require_no_object(live, path)
        for key in old.keys() - saved.keys():
            if not path:  # a misspelt key would otherwise start anew without a word
                known = ", ".join(place_text((other,)) for other in saved) or "no entry"
                raise ValueError(f"it has no {place_text((key,))}. It has {known}.")
            self._require_no_object(old[key], (*path, key))
        items = {key: self.merged(old.get(key), item, (*path, key)) for key, item in saved.items()}
        self.writes.append(functools.partial(_refill_dict, target, items))
        return target

    def _sequence(self, live: Any, saved: Any, path: Path) -> object:
        old = list(live) if isinstance(live, _SEQUENCES) else []
        if not old:
            self._require_no_object(live, path)
        for i, item in enumerate(old[len(saved) :], len(saved)):
            self._require_no_object(item, (*path, i))
        if {*map(type, old)} <= set(SCALARS) and all(map(_is_complete, saved)):
            items = list(saved)
        else:
            old += [None] * (len(saved) - len(old))
            items = [self.merged(old[i], item, (*path, i)) for i, item in enumerate(saved)]
        if isinstance(saved, tuple):
            fields = getattr(saved, "_fields", None)
            kind: Any = type(live if fields == getattr(live, "_fields", ()) else saved)
            return kind(*items) if fields else tuple(items)
        is_alike = isinstance(live, type(saved)) and self._is_free(id(live))
        if is_alike and isinstance(saved, deque):
            is_alike = live.maxlen == saved.maxlen or len(items) <= (live.maxlen or len(items))
        target = live if is_alike else saved
        self.writes += [target.clear, functools.partial(target.extend, items)]
        return target

    def _array(self, live: object, saved: SavedArray | Array, path: Path) -> object:
        is_tensor = isinstance(saved.dtype, torch.dtype)
        if isinstance(live, Tensor if is_tensor else np.ndarray) and _is_writable(live):
            fits = tuple(live.shape) == tuple(saved.shape) and _can_hold(live.dtype, saved.dtype)
            is_trained = getattr(live, "requires_grad", False)
            is_own = fits and id(live) not in self._views and self._is_free(_address(live))
            if is_own or (fits and is_trained):
                self._restored.add(id(live))
                self.unread += [saved.stored] if isinstance(saved, SavedArray) else []
                self.writes.append(functools.partial(_fill, live, saved))
                return live
            # A buffer of another size has another name in the script, which would stay empty.
            if not fits and (is_trained or np.prod(live.shape) > 1):
                raise ValueError(
                    f"{place_text(path)} is {_array_text(live)}, but was saved as "
                    f"{_array_text(saved)}. If your loop replaces it by one of that kind, let it "
                    "start as None."
                )
        return saved.read() if isinstance(saved, SavedArray) else saved

    def _is_free(self, address: int) -> bool:
        """Tells whether nothing else gets written there, and from now on says no."""
        is_free = address not in self._taken
        self._taken.add(address)
        return is_free

    def _require_no_object(self, live: object, path: Path) -> None:
        """Refuses to drop an object, which could not get its state."""
        if access_to(live) is not None:
            raise ValueError(f"it has no state for {place_text(path)}, a {type(live).__name__}.")
        if isinstance(live, (dict, *_SEQUENCES)):
            for key, item in live.items() if isinstance(live, dict) else enumerate(live):
                if type(item) not in SCALARS:
                    self._require_no_object(item, (*path, key))

    def require_optimizers_of_its_own(self) -> None:
        """Refuses an optimizer of weights that the load leaves behind, as a new agent does."""
        for path, optimizer in self._optimizers.items():
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            if not self._restored.issuperset(map(id, weights)):
                raise ValueError(
                    f"{place_text(path)} trains weights that are not those of the new agent, which "
                    "would never learn. Give its module as into=."
                )


def _is_complete(saved: object) -> bool:
    """Tells whether a saved value needs neither more of the file nor an object of the loop."""
    if type(saved) in (SavedObject, SavedArray, _DictOrList):
        return False
    if isinstance(saved, (dict, *_SEQUENCES)):
        return all(map(_is_complete, saved.values() if isinstance(saved, dict) else saved))
    return True


def _refill_dict(target: dict[Any, Any], items: Mapping[Any, object]) -> None:
    target.clear()
    for key, value in items.items():  # a Counter's `update` adds
        target[key] = value


def _array_text(values: Array | SavedArray) -> str:
    kind = "a tensor" if isinstance(values.dtype, torch.dtype) else "an array"
    return f"{kind} of shape {tuple(values.shape)} and {values.dtype}"


def _can_hold(dtype: Any, other: Any) -> bool:
    """Tells whether every value of the `other` dtype is exactly one of `dtype`."""
    if dtype == other:
        return True
    if isinstance(dtype, torch.dtype):
        return dtype == torch.float64 and other.is_floating_point
    return bool(dtype == np.float64 and other.kind == "f" and other.itemsize < 8)


def _address(values: Array) -> int:
    return values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data


def _extent(values: Array) -> tuple[int, int]:
    return _address(values), values.nbytes


def _memory_of(values: Array) -> tuple[int, int]:
    """Gives the extent of what it is a view of, or else its own."""
    if isinstance(values, Tensor):
        return values.untyped_storage().data_ptr(), values.untyped_storage().nbytes()
    return _extent(values.base if isinstance(values.base, np.ndarray) else values)


def _is_writable(values: Array) -> bool:
    if isinstance(values, np.ndarray):
        return values.flags.writeable
    if values.layout != torch.strided or values.is_meta:
        return False
    return not any(
        n > 1 and step == 0 for n, step in zip(values.shape, values.stride(), strict=True)
    )


def _fill(live: Array, saved: SavedArray | Array) -> None:
    with torch.inference_mode(isinstance(live, Tensor) and live.is_inference()), torch.no_grad():
        if isinstance(saved, SavedArray):
            if live.dtype == saved.dtype and _address(live) == shared_tensor(live).data_ptr():
                return saved.read_into(live)
            saved = saved.read()
        live[...] = saved  # type: ignore[assignment]
