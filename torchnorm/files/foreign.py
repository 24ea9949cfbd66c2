"""Reads other libraries' `torch.save` files, of either format, and plain pickles.

Not through `torch.load`: their checkpoints often hold objects that `weights_only=True` refuses,
and it would allocate whatever a file in the older format claims to need.
"""

import io
import math
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch
from torch import Tensor

from torchnorm.files.inert import MAX_BYTES, Described, checked_shape, class_name, parse, parse_next
from torchnorm.files.kinds import TORCH_ZIPS, Kind, kind_of, pickle_in
from torchnorm.files.opening import CUT_OFF, FilePath, open_for_reading, read_member

MAX_TENSOR_BYTES = 1 << 28
_MAX_VIEW_BYTES = 4 * MAX_TENSOR_BYTES  # tensors may share their data, and each may get copied
_OLD_FORMAT = 0x1950A86A20F9469CFC6C  # the first pickle of a file from before torch 1.6
_TENSORS = ("_rebuild_tensor_v2", "_rebuild_parameter")
_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
_OTHER_SIZES = {
    **dict.fromkeys(("UntypedStorage", "QInt8Storage", "QUInt8Storage"), 1),
    "QInt32Storage": 4,
    "ComplexFloatStorage": 8,
    "ComplexDoubleStorage": 16,
}


class ForeignFile:
    """`content` is what was pickled, with `Described` objects. Tensors are read on request."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._storages: dict[str, Tensor] = {}
        self._places: dict[str, range] = {}  # of the storages, in the older format
        self._folder = ""  # of the storages, in a zip
        self._bytes_read = self._bytes_viewed = 0
        if (kind := kind_of(file)) in (Kind.SB3_MODEL, Kind.PT2, Kind.OTHER_ZIP):
            raise ValueError(
                "it is a zip file, but not torch.save's. Is it a model, not statistics?"
            )
        self._archive = zipfile.ZipFile(file) if kind in TORCH_ZIPS else None
        self.content = self._parse_zip(self._archive) if self._archive else self._parse_pickles()

    def _parse_zip(self, archive: zipfile.ZipFile) -> Any:
        name = pickle_in(archive).filename
        self._folder = name.removesuffix(".pkl")
        return parse(read_member(archive, name, MAX_BYTES))

    def _parse_pickles(self) -> Any:
        stream = io.BytesIO(self._file.read(MAX_BYTES + 1))
        first = parse_next(stream)
        if type(first) is not int or first != _OLD_FORMAT:
            return first
        _version, _system = parse_next(stream), parse_next(stream)
        references: list[Described] = []
        content = parse_next(stream, references)
        sizes = {_key(reference): _element_size(reference) for reference in references}
        keys, place = parse_next(stream), stream.tell()
        size = self._file.seek(0, io.SEEK_END)
        for key in keys:  # each storage is its number of elements, and then these
            self._file.seek(place)
            length = int.from_bytes(self._file.read(8), "little") * sizes[key[:100]]
            self._places[key] = range(place + 8, place := place + 8 + length)
            if place > size:
                raise ValueError(CUT_OFF)
        return content

    def tensor(self, value: Any) -> Tensor:
        if class_name(value) == "_rebuild_parameter":
            value = value.args[0]
        if not isinstance(value, Described) or class_name(value) != "_rebuild_tensor_v2":
            raise ValueError(f"expected a tensor, found {class_name(value)}.")
        reference, offset, shape, strides = value.args[:4]
        flat, size = self._storage(_key(reference)), math.prod(checked_shape(shape))
        flat = flat.view(_dtype(reference))
        if size > len(flat):
            raise ValueError("it holds a tensor that is larger than its data.")
        self._bytes_viewed += size * max(flat.itemsize, 4)
        if self._bytes_viewed > _MAX_VIEW_BYTES:
            raise ValueError(f"its tensors are past the limit of {_MAX_VIEW_BYTES >> 20} MiB.")
        return flat.as_strided(shape, checked_shape(strides), offset)

    def tensors(self) -> dict[str, Tensor]:
        """All in its nested mappings, by dotted key."""
        entries = entries_of(self.content).items()
        return {key: self.tensor(value) for key, value in entries if class_name(value) in _TENSORS}

    def state_dict(self) -> dict[str, Tensor]:
        """The content, which may hold nothing but tensors."""
        return {key: self.tensor(value) for key, value in entries_of(self.content).items()}

    def _storage(self, key: str) -> Tensor:
        if key not in self._storages:
            archive, name = self._archive, f"{self._folder}/{key}"
            size = archive.getinfo(name).file_size if archive else len(self._places[key])
            self._bytes_read += size
            if self._bytes_read > MAX_TENSOR_BYTES:
                raise ValueError(f"its tensors are past the limit of {MAX_TENSOR_BYTES >> 20} MiB.")
            if archive:
                content = read_member(archive, name, size)
            else:
                self._file.seek(self._places[key].start)
                content = self._file.read(size)
            self._storages[key] = torch.empty(len(content), dtype=torch.uint8, device="cpu")
            self._storages[key].numpy().data[:] = content
        return self._storages[key]


def _key(reference: Described) -> str:
    key = reference.args[2]
    if type(key) is not str:
        raise ValueError("it holds a damaged tensor.")
    return key[:100]


def _dtype(reference: Described) -> torch.dtype:
    if (name := class_name(reference.args[1])) not in _DTYPES:
        raise ValueError(f"it holds a tensor of an unsupported type, {name}.")
    return _DTYPES[name]


def _element_size(reference: Described) -> int:
    """Also of the types that cannot be read, which must only be stepped over."""
    return _OTHER_SIZES.get(class_name(reference.args[1])) or _dtype(reference).itemsize


def read_pickle(path: FilePath) -> Any:
    with open_for_reading(path) as file:
        return ForeignFile(file).content


def entries_of(checkpoint: Any) -> dict[str, Any]:
    """Its values by dotted key. In a tuple of `state_dict`s, the keys start with the position."""
    is_sequence = isinstance(checkpoint, tuple | list)
    return _flatten(dict(enumerate(checkpoint)) if is_sequence else checkpoint)


def _flatten(content: object, limit: int = 200_000) -> dict[str, object]:
    """The values in nested mappings, by dotted key. Bounded, since a file's may contain itself."""
    flat, pending = {}, [("", content)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, Described) and value.name.startswith("__torch__."):
            value = value.state  # a TorchScript module
        if not isinstance(value, Mapping):
            flat[name[1:]] = value
            continue
        limit -= len(value)
        if limit < 0 or len(name) > 1000:
            raise ValueError("it is past the limit on entries or on their nesting.")
        pending += reversed([(f"{name}.{str(key)[:300]}", item) for key, item in value.items()])
    return flat
