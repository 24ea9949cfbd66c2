"""Opens files and zip archives within fixed limits, and never runs their code."""

import os
import warnings
import zipfile
from typing import Any, BinaryIO

import torch

from torchnorm.files.errors import FilePath

MAX_PICKLE_BYTES = 1 << 26
MAX_MEMBERS = 100_000
BULK_FOLDER = "/torchnorm_bulk/"  # its members are checked when they are read
BLOCK_BYTES = 1 << 20


def open_for_reading(path: FilePath) -> BinaryIO:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise ValueError("it is not a file." if os.path.exists(path) else "there is no such file.")
    if os.path.getsize(path) == 0:
        raise ValueError("the file is empty.")
    return open(path, "rb")


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    member = archive.getinfo(name)
    if member.file_size > limit:
        raise ValueError(f"its {name!r} unpacks past the limit of {limit >> 20} MiB.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its {name!r} is compressed in a way that cannot be bounded.")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # a bare read() inflates past a false size


def read_torch_zip(file: BinaryIO) -> Any:
    _check_archive(file)
    file.seek(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        if "weights_only" not in str(error):
            raise
        raise ValueError(
            "it holds Python objects, and opening those could run code. Where it was made, "
            "save the state_dict or use torchnorm.save."
        ) from error


def _check_crc(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    try:
        with archive.open(member) as file:
            while file.read(BLOCK_BYTES):
                pass
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged in {member.filename!r}.") from error


def _check_archive(file: BinaryIO) -> None:
    """torch checks no CRC, and would inflate a member of any size."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if (start := file.read(4)) != b"PK\x03\x04":
        hint = " For pickled statistics, see torchnorm.importers." * (start[:1] == b"\x80")
        raise ValueError(f"it was not written by torch.save or torchnorm.save.{hint}")
    try:
        archive = zipfile.ZipFile(file)
        members = archive.infolist()
        pickles = [member for member in members if member.filename.endswith("/data.pkl")]
        if not pickles:
            raise ValueError(
                "it is a zip file, but not torch.save's. For SB3 models use import-sb3."
            )
        if (
            len(members) > MAX_MEMBERS
            or any(
                m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members
            )
            or max(member.file_size for member in pickles) > MAX_PICKLE_BYTES
            or sum(member.file_size for member in members) > 4 * size + (1 << 20)
        ):
            raise ValueError("it is past the limits on tensors, metadata or unpacked size.")
        # torch can be told to write no CRCs, and then leaves them 0.
        for member in members if pickles[0].CRC else ():
            if BULK_FOLDER not in member.filename:
                _check_crc(archive, member)
    except zipfile.BadZipFile as error:
        raise ValueError("it is truncated or damaged.") from error
