"""Says what kind of file something is, by its content. Every reader starts here."""

import enum
import re
import zipfile
from typing import BinaryIO

from torchnorm.files.opening import CUT_OFF


class Kind(enum.Enum):
    TORCH = enum.auto()  # from `torch.save`, as torchnorm's own files are
    TORCHSCRIPT = enum.auto()
    PT2 = enum.auto()  # from `torch.export.save`
    ONNX = enum.auto()
    SB3_MODEL = enum.auto()
    OTHER_ZIP = enum.auto()
    SAFETENSORS = enum.auto()
    PICKLE = enum.auto()  # also `torch.save`'s format from before zip files
    UNKNOWN = enum.auto()


TORCH_ZIPS = Kind.TORCH, Kind.TORCHSCRIPT


def kind_of(file: BinaryIO) -> Kind:
    """Leaves `file` at its start. A zip that lacks its end is refused."""
    file.seek(0)
    start = file.read(9)
    if start[5:] == b"\0\0\0{":  # the length of a JSON object, in eight bytes, and that object
        kind = Kind.SAFETENSORS
    elif start.startswith(b"PK\x03\x04"):
        kind = _kind_of_zip(file)
    elif re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", start):  # its version comes first
        kind = Kind.ONNX
    else:
        kind = Kind.PICKLE if start.startswith(b"\x80") else Kind.UNKNOWN
    file.seek(0)
    return kind


def _kind_of_zip(file: BinaryIO) -> Kind:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise ValueError(CUT_OFF) from None
    # Without its own end, a zip that holds other zips would pass for the last of them.
    if not any(member.header_offset == 0 for member in archive.infolist()):
        raise ValueError(CUT_OFF)
    if "data" in (names := archive.namelist()):
        return Kind.SB3_MODEL
    if any(
        name.endswith(("/archive_format", "serialized_exported_program.json")) for name in names
    ):
        return Kind.PT2
    if len(_pickles(archive)) != 1:
        return Kind.OTHER_ZIP
    return Kind.TORCHSCRIPT if any(n.endswith("/constants.pkl") for n in names) else Kind.TORCH


def _pickles(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]


def pickle_in(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    """The member of one of `TORCH_ZIPS` that describes all others."""
    return _pickles(archive)[0]
