"""Reads and writes the bytes of ONNX and TorchScript files."""

import io
import json
import math
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

from torchnorm._compat import torchscript
from torchnorm.files.foreign import MAX_TENSOR_BYTES
from torchnorm.files.inert import MAX_OPERATIONS

DESCRIPTION_NAME = "torchnorm.json"


def _onnx() -> Any:
    try:
        import onnx
    except ImportError as error:
        raise ImportError("it is an ONNX file, and reading that needs: pip install onnx") from error
    return onnx


def onnx_model(content: bytes, must_be_whole: bool = False) -> Any:
    if len(content) > MAX_TENSOR_BYTES:
        raise ValueError(f"it is past the limit of {MAX_TENSOR_BYTES >> 20} MiB for ONNX.")
    model = _onnx().load_from_string(content)  # which opens no file that the model names
    if len(model.graph.node) > MAX_OPERATIONS:
        raise ValueError(f"it is past the limit of {MAX_OPERATIONS} operations.")
    if must_be_whole and any(map(_is_in_another_file, messages_in(model))):
        raise ValueError("its ONNX model refers to weights in another file.")
    return model


def whole_onnx(file: BinaryIO, folder: str) -> bytes:
    """Gives the file's bytes, with any weights that torch's exporter has put beside it."""
    model = onnx_model(content := file.read(MAX_TENSOR_BYTES + 1))
    if not (apart := list(filter(_is_in_another_file, messages_in(model)))):
        return content
    if sum(math.prod(tensor.dims) for tensor in apart) > MAX_TENSOR_BYTES // 4:
        raise ValueError(f"it is past the limit of {MAX_TENSOR_BYTES >> 20} MiB for ONNX.")
    try:
        _onnx().load_external_data_for_model(model, folder)  # which stays inside that folder
    except Exception as error:
        raise ValueError(
            f"its weights are in a second file, which must be beside it: {error}"
        ) from None
    return bytes(model.SerializeToString())


def messages_in(message: Any) -> Iterator[Any]:
    """Yields a part of an ONNX model, and all parts inside it."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from messages_in(part)


def _is_in_another_file(message: Any) -> bool:
    return bool(getattr(message, "data_location", 0))


def scripted_bytes(module: torch.jit.ScriptModule, description: str | None = None) -> bytes:
    """Gives a TorchScript file without the stack traces, which hold the user's paths."""
    saved, buffer = io.BytesIO(), io.BytesIO()
    if description is None and (known := vars(module).get("_description")):
        description = json.dumps(known)
    torchscript.call(
        "save", module, saved, {DESCRIPTION_NAME: description} if description else None
    )
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
    return buffer.getvalue()


def scripted_module(content: bytes) -> Any:
    """Loads TorchScript, which runs its code. It keeps our description, to be written again."""
    extra = {DESCRIPTION_NAME: ""}
    module = torchscript.call("load", io.BytesIO(content), "cpu", extra)
    vars(module)["_description"] = dict(json.loads(extra[DESCRIPTION_NAME] or "{}"))
    return module
