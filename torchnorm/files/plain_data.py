"""Turns nested data into what `torch.load` takes safely, with all arrays' bytes in one tensor."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_DTYPES = {str(kind): kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}


def heap_tensor(heap: bytearray) -> torch.Tensor:
    return torch.from_numpy(np.array(heap, np.uint8))


def encode_data(value: Any, heap: bytearray) -> tuple[str, Any]:
    def placed(content: bytes) -> tuple[int, int]:
        heap.extend(content)
        return len(heap) - len(content), len(heap)

    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            raise TypeError("it holds a tensor that is not dense. Use to_dense().")
        # A new one, since `contiguous` keeps odd strides of size 1, and lazy signs.
        dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        content = dense.view(-1).view(torch.uint8).numpy().tobytes()
        # A generator's state must stay on the CPU, wherever the simulator runs.
        kind = "tensor" if value.is_cpu else "device tensor"
        return kind, (str(value.dtype), tuple(value.shape), *placed(content))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return kind, (value.dtype.str, value.shape, *placed(value.tobytes()))
    if isinstance(value, Counter):  # such as MultiStepLR's milestones
        return "counter", encode_data(dict(value), heap)
    if isinstance(value, OrderedDict) and vars(value):  # a `state_dict` has its versions there
        return "ordered dict", encode_data([dict(value), vars(value)], heap)
    if isinstance(value, Mapping):
        return "dict", [
            (encode_data(key, heap), encode_data(item, heap)) for key, item in value.items()
        ]
    if type(value) in (list, tuple):
        return type(value).__name__, [encode_data(item, heap) for item in value]
    if value is None or type(value) in (bool, int, float, str, bytes):
        return "value", value
    raise TypeError(f"it holds a {type(value).__name__}. Use tensors, arrays and plain values.")


def decode_data(saved: Any, heap: torch.Tensor, device: Any) -> Any:
    kind, value = saved
    if kind == "value":
        return value
    if kind == "counter":
        return Counter(decode_data(value, heap, device))
    if kind == "ordered dict":
        items, attributes = decode_data(value, heap, device)
        vars(ordered := OrderedDict(items)).update(attributes)
        return ordered
    if kind == "dict":
        return {
            decode_data(key, heap, device): decode_data(item, heap, device) for key, item in value
        }
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(
            decode_data(item, heap, device) for item in value
        )
    dtype, shape, start, stop = value
    content = heap[start:stop].clone()
    if kind in ("array", "scalar"):
        array = content.numpy().view(dtype).reshape(shape)
        return array if kind == "array" else array[()]
    tensor = content.view(_DTYPES[dtype]).reshape(shape)
    return tensor.to(device) if kind == "device tensor" and device is not None else tensor
