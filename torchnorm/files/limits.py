"""Opens files and zip archives within fixed limits, and never runs their code."""

import codecs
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
CUT_OFF = "it is truncated or damaged at its end, as a cut-off download is."


def open_for_reading(path: FilePath) -> BinaryIO:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        raise ValueError("it is not a file." if os.path.exists(path) else "there is no such file.")
    if os.path.getsize(path) == 0:
        raise ValueError("the file is empty.")
    with open(path, "rb") as file:
        _refuse_failed_download(file.read(1024))
    return open(path, "rb")


def _refuse_failed_download(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            "it is a Git LFS pointer, which only stands for the file. Fetch that with "
            "`git lfs pull`, or through the site's download button."
        )
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        raise ValueError("it is an HTML page. Download the raw file, not the page that shows it.")


def is_zip(file: BinaryIO) -> bool:
    """Leaves `file` at its start. A zip that lacks its end is refused."""
    file.seek(0)
    starts_as_one = file.read(4) == b"PK\x03\x04"
    if starts_as_one and not _is_whole_zip(file):
        raise ValueError(CUT_OFF)
    file.seek(0)
    return starts_as_one


def _is_whole_zip(file: BinaryIO) -> bool:
    """Without its own end, a zip that holds other zips would pass for the last of them."""
    try:
        return any(member.header_offset == 0 for member in zipfile.ZipFile(file).infolist())
    except zipfile.BadZipFile:
        return False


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
    if not is_zip(file):
        is_pickle = file.read(1) == b"\x80"
        hint = " It is a pickle: `torchnorm inspect` shows what torchnorm.importers can take."
        hint *= is_pickle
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
