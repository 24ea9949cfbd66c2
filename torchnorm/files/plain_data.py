"""Turns nested data into what `torch.load` takes safely, with all arrays' bytes in one tensor."""

import collections
import contextlib
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from torchnorm.files.columns import NoColumn, from_column, to_column
from torchnorm.spaces import Path, path_text

Node = tuple[str, Any]  # a kind, and its content
Encode = Callable[[object, Path], Node | None]
Decode = Mapping[str, Callable[[Any], object]]
DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
SCALARS = bool, int, float, str, type(None)
_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_COLLECTIONS |= {"Size": torch.Size}
_IN_COLUMNS = {kind.__name__: kind for kind in (list, dict, set, frozenset)}
_FEWEST_IN_COLUMNS = 32
_FACTORIES = {kind.__name__: kind for kind in (list, dict, set, int, float, deque, Counter)}
_FROM_TEXT: Decode = {"device": torch.device, "dtype": DTYPES.__getitem__, "path": pathlib.Path}


def heap_tensor(heap: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.array(heap, np.uint8))


def encode_data(
    value: Any, heap: bytearray, special: Encode | None = None, path: Path = ()
) -> Node:
    """Describes `value`, and adds its bytes to `heap`. `special` may take any part over."""

    def placed(content: bytes) -> tuple[int, int]:
        heap.extend(content)
        return len(heap) - len(content), len(heap)

    def part(item: object, *keys: Any) -> Node:
        return encode_data(item, heap, special, (*path, *keys))

    def items() -> list[Node]:
        return [part(item, i) for i, item in enumerate(value)]

    if type(value) in SCALARS:
        return "value", value
    if special is not None and (node := special(value, path)) is not None:
        return node
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested or value.is_meta:
            raise TypeError(f"{place_text(path)} is a tensor that is not dense. Use to_dense().")
        # A new one, since `contiguous` keeps odd strides of size 1, and lazy signs.
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        content = dense.view(-1).view(torch.uint8).numpy().tobytes()
        # A generator's state must stay on the CPU, wherever the simulator runs.
        kind = "tensor" if value.is_cpu else "device tensor"
        return kind, (str(value.dtype), tuple(value.shape), *placed(content))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, (dtype_text(value.dtype), value.shape, *placed(value.tobytes()))
    if type(value) in _IN_COLUMNS.values() and len(value) >= _FEWEST_IN_COLUMNS:
        with contextlib.suppress(NoColumn):
            column = to_column(list(value.items() if type(value) is dict else value))
            return "column", (type(value).__name__, part(column))
    if isinstance(value, Counter):  # such as MultiStepLR's milestones
        return "counter", part(dict(value))
    if isinstance(value, defaultdict):
        return "defaultdict", (getattr(value.default_factory, "__name__", None), part(dict(value)))
    if isinstance(value, OrderedDict):  # a `state_dict` has its versions in an attribute
        return "ordered dict", ("list", [part(dict(value)), part(vars(value))])
    if isinstance(value, Mapping):
        return "dict", [(part(key), part(item, key)) for key, item in list(value.items())]
    if isinstance(value, deque):
        return "deque", (value.maxlen, part(list(value)))
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        return "named tuple", (type(value).__name__, list(fields), items())
    if type(value) in _COLLECTIONS.values():
        return type(value).__name__, items()
    if type(value) is bytes:
        return "bytes", placed(value)
    if isinstance(value, torch.device | torch.dtype | pathlib.Path):
        return "path" if isinstance(value, pathlib.Path) else type(value).__name__, str(value)
    raise TypeError(
        f"{place_text(path)} is a {type(value).__name__}. Use tensors, arrays, plain values, and "
        "dicts, lists, tuples, sets or deques of these."
    )


def place_text(path: Path) -> str:
    return f"state{path_text(path)}"


def dtype_text(dtype: np.dtype) -> object:
    """Gives what `np.lib.format.descr_to_dtype` turns back into this dtype, with its fields."""
    return np.lib.format.dtype_to_descr(dtype)


def decode_data(saved: Node, heap: torch.Tensor, device: Any, special: Decode | None = None) -> Any:
    """Undoes `encode_data`. Tensors that were not on the CPU go to `device`, if that is given."""

    def part(node: Node) -> Any:
        return decode_data(node, heap, device, special)

    kind, value = saved
    if kind == "value":
        return value
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(part, value))
    if reader := _FROM_TEXT.get(kind) or (special or {}).get(kind):
        return reader(value)
    match kind:
        case "dict":
            return {part(key): part(item) for key, item in value}
        case "counter":
            return Counter(part(value))
        case "defaultdict":
            return defaultdict(_FACTORIES.get(value[0]), part(value[1]))
        case "ordered dict":
            items, attributes = part(value)
            vars(ordered := OrderedDict(items)).update(attributes)
            return ordered
        case "deque":
            return deque(part(value[1]), value[0])
        case "named tuple":
            return collections.namedtuple(value[0], value[1], rename=True)(*map(part, value[2]))
        case "column":
            return _IN_COLUMNS[value[0]](from_column(part(value[1])))
        case "bytes":
            return heap[slice(*value)].numpy().tobytes()
    dtype, shape, start, stop = value
    content = heap[start:stop].clone()
    if kind in ("array", "scalar"):
        array = np.ndarray(shape, array_dtype(dtype), content.numpy()).copy()
        return array if kind == "array" else array[()]
    tensor = content.view(DTYPES[dtype]).reshape(shape)
    return tensor.to(device) if kind == "device tensor" and device is not None else tensor


def array_dtype(text: Any) -> np.dtype:
    dtype: np.dtype = np.lib.format.descr_to_dtype(text)
    if dtype.hasobject:  # whose bytes would be taken for addresses
        raise ValueError("it holds an array of Python objects.")
    return dtype
