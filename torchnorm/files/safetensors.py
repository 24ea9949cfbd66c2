"""The safetensors container. Its tensors are the `state_dict`; all else is JSON in its metadata."""

import base64
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from torchnorm.files.opening import CUT_OFF, MAX_PICKLE_BYTES

SUFFIX = ".safetensors"
_METADATA_KEY = "torchnorm"


def _library() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(f"{SUFFIX} files need safetensors: pip install safetensors") from error
    return safetensors.torch


def header(file: BinaryIO) -> bytes:
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if length > MAX_PICKLE_BYTES:
        raise ValueError(f"its header is past the limit of {MAX_PICKLE_BYTES >> 20} MiB.")
    if len(content := file.read(length)) < length:
        raise ValueError(CUT_OFF)
    return content


def write(content: Mapping[str, object], file: BinaryIO) -> None:
    sections = (section for section in content.values() if isinstance(section, dict))
    state = next(section["state"] for section in sections if "state" in section)
    metadata = {"format": "pt", _METADATA_KEY: json.dumps(_encode(content, state))}
    file.write(_serialized(state, metadata))


def read(file: BinaryIO) -> Any:
    """What `write` was given, or the bare `state_dict` of a file from elsewhere."""
    described = json.loads(header(file))
    metadata, start = described.pop("__metadata__", None) or {}, file.tell()
    size = file.seek(0, os.SEEK_END) - start
    if any(entry["data_offsets"][1] > size for entry in described.values()):
        raise ValueError(CUT_OFF)
    file.seek(0)
    state = dict(sorted(_library().load(file.read()).items()))
    if _METADATA_KEY not in metadata:
        return state
    return json.loads(metadata[_METADATA_KEY], object_hook=lambda found: _decode(found, state))


def _serialized(tensors: Mapping[str, Any], metadata: dict[str, str] | None = None) -> bytes:
    if wrong := [name for name, value in tensors.items() if not torch.is_tensor(value)]:
        raise ValueError(f"a {SUFFIX} file holds only tensors, and {wrong[0]!r} is none.")
    # Copies, since the format refuses tensors that share memory.
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    return bytes(_library().save(copies, metadata))


def _encode(value: object, state: Mapping[str, Tensor]) -> Any:
    """What JSON lacks becomes an object with one key, which starts with $."""
    if value is state:
        return {"$state": list(state)}
    if isinstance(value, Tensor):
        return {"$tensor": base64.b64encode(_serialized({"value": value})).decode()}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if all(type(key) is str and not key.startswith("$") for key in value):
            return {key: _encode(item, state) for key, item in value.items()}
        return {"$items": [_encode(list(pair), state) for pair in value.items()]}
    if isinstance(value, tuple | list):
        items = [_encode(item, state) for item in value]
        return {"$tuple": items} if isinstance(value, tuple) else items
    return value


def _decode(found: dict[str, Any], state: Mapping[str, Tensor]) -> Any:
    match found:
        case {"$state": names}:
            return {name: state[name] for name in names}
        case {"$tensor": text}:
            return _library().load(base64.b64decode(text))["value"]
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$items": pairs}:
            return dict(pairs)
        case {"$tuple": items}:
            return tuple(items)
    return found
