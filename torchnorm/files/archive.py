"""torchnorm's own files: plain data with a version and checksums."""

import base64
import contextlib
import hashlib
import io
import os
import platform
import shutil
import sys
import warnings
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import torch

from torchnorm.files import bulk, migrations, safetensors
from torchnorm.files.atomic import replacing, resolved
from torchnorm.files.kinds import TORCH_ZIPS, Kind, kind_of, pickle_in
from torchnorm.files.opening import (
    MAX_PICKLE_BYTES,
    FilePath,
    blaming,
    open_for_reading,
    read_member,
)

FORMAT_VERSION = 3
MARKER = "torchnorm_format"
MAX_MEMBERS = 100_000
_NOT_SAVED_BY_TORCH = "it was not written by torch.save or torchnorm.save."
_OF_ANOTHER_KIND = {
    Kind.SB3_MODEL: "it is an SB3 model's zip file. torchnorm.load(path) opens it.",
    Kind.ONNX: "it is an ONNX file. torchnorm.load(path) opens it.",
    Kind.PT2: "it is from torch.export, which only `inspect` and `diagnose` open.",
    Kind.OTHER_ZIP: "it is a zip file, but not torch.save's.",
    Kind.PICKLE: f"{_NOT_SAVED_BY_TORCH} It is a pickle: `torchnorm inspect` shows what "
    "torchnorm.importers can take.",
    Kind.UNKNOWN: _NOT_SAVED_BY_TORCH,
}


def write(
    path: FilePath, sections: Mapping[str, object], large: dict[str, torch.Tensor] | None = None
) -> str:
    """Writes the sections, each with a checksum, and gives the file's `fingerprint`.

    Another thread may change the tensors meanwhile, so a checksum is always of a copy.
    """
    sections = _snapshot({"system": system_info(), **sections}, {})
    with replacing(path) as file:
        try:
            if _wants_safetensors(path, sections):
                safetensors.write(_with_checksums(sections, {}), file)
            elif large:
                _write_with_bulk(file, sections, large)
            else:
                torch.save(_with_checksums(sections, {}), file)
            _read_container(file)  # whatever is written must open
        except ValueError as error:
            raise ValueError(
                f"Cannot write {os.fspath(path)}, since it would not open again: {error}"
            ) from error
        return _fingerprint(file)


def _snapshot(value: Any, copies: dict[object, torch.Tensor]) -> Any:
    """Copies plain data to the CPU. A tensor that is there under several names stays one."""
    if isinstance(value, torch.Tensor):
        place = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
        if place not in copies:
            copies[place] = bulk.dense(value.detach().to("cpu", copy=True))
        return copies[place]
    if isinstance(value, Mapping):
        return {key: _snapshot(item, copies) for key, item in list(value.items())}
    if type(value) in (list, tuple):
        return type(value)([_snapshot(item, copies) for item in value])
    return value


def _with_checksums(sections: Mapping[str, object], described: object) -> dict[str, object]:
    sections = {**sections, "bulk": described}
    checksums = {name: _checksum(section) for name, section in sections.items()}
    return {MARKER: FORMAT_VERSION, **sections, "checksums": checksums}


def _write_with_bulk(
    file: BinaryIO, sections: Mapping[str, object], large: Mapping[str, torch.Tensor]
) -> None:
    """Writes the large tensors first, since torch's members hold their checksums."""
    with zipfile.ZipFile(file, "w") as archive:
        described = {name: bulk.write(archive, name, tensor) for name, tensor in large.items()}
        torch.save(_with_checksums(sections, described), rest := io.BytesIO())
        with zipfile.ZipFile(rest) as members:
            for name in members.namelist():
                member = zipfile.ZipInfo(f"archive/{name.partition('/')[2]}")
                with (
                    members.open(name) as source,
                    archive.open(member, "w", force_zip64=True) as target,
                ):
                    shutil.copyfileobj(source, target, bulk.PIECE_BYTES)


def _wants_safetensors(path: FilePath, sections: Mapping[str, object]) -> bool:
    is_named_so = os.fspath(path).lower().endswith(safetensors.SUFFIX)
    if is_named_so and sections.keys() & {"trainer", "loop"}:
        warnings.warn(
            f"A whole run is written in torch's format, whatever its name. For a real "
            f"{safetensors.SUFFIX} file, save the agent alone.",
            stacklevel=2,
        )
        return False
    return is_named_so


def _read_container(file: BinaryIO) -> Any:
    kind = kind_of(file)
    if kind is Kind.SAFETENSORS:
        return safetensors.read(file)
    if kind not in TORCH_ZIPS:
        raise ValueError(_OF_ANOTHER_KIND[kind])
    _check_zip(file)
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


def _check_zip(file: BinaryIO) -> None:
    """torch checks no CRC, and would inflate a member of any size."""
    size, archive = file.seek(0, os.SEEK_END), zipfile.ZipFile(file)
    members, pickled = archive.infolist(), pickle_in(archive)
    if (
        len(members) > MAX_MEMBERS
        or any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members)
        or pickled.file_size > MAX_PICKLE_BYTES
        or sum(member.file_size for member in members) > 4 * size + (1 << 20)
    ):
        raise ValueError("it is past the limits on tensors, metadata or unpacked size.")
    # torch can be told to write no CRCs, and then leaves them 0.
    for member in members if pickled.CRC else ():
        if bulk.BULK_FOLDER not in member.filename:
            _check_crc(archive, member)


def _check_crc(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    try:
        with archive.open(member) as file:
            while file.read(bulk.PIECE_BYTES):
                pass
    except zipfile.BadZipFile as error:
        raise ValueError(f"it is damaged in {member.filename!r}.") from error


def read(path: FilePath) -> Any:
    """The content of any safetensors file, or `torch.save` file of plain data, on the CPU.

    One of ours comes in the present format, with its `fingerprint`. Its `bulk` is not read yet.
    """
    with blaming(path), open_for_reading(path) as file:
        content = _read_container(file)
        if not is_ours(content):
            return content
        if content[MARKER] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"it has format version {content[MARKER]!r}, and this torchnorm reads up to "
                f"{FORMAT_VERSION}. If a newer torchnorm saved it, upgrade."
            )
        if content[MARKER] == 1:
            _require_checksum("its content", content.pop("checksum", None), content)
            content = migrations.from_format_1(content)
        else:
            checksums = content.pop("checksums")
            for name in (checksums.keys() | content.keys()) - {MARKER}:
                _require_checksum(f"its {name!r}", checksums.get(name), content.get(name))
            large, place = content["bulk"].items(), resolved(path)
            content["bulk"] = {name: bulk.Stored(place, name, entry) for name, entry in large}
        if content[MARKER] == 2:
            content = migrations.from_format_2(content)
        return {**content, "fingerprint": _fingerprint(file)}


def to_text(sections: Mapping[str, object]) -> str:
    """For another library's file, which can hold nothing else of ours."""
    torch.save({**sections, "checksum": _checksum(sections)}, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def from_text(text: object) -> dict[str, object]:
    try:
        sections = dict(_read_container(io.BytesIO(base64.b64decode(str(text)))))
        _require_checksum("its probe", sections.pop("checksum", None), sections)
    except Exception as error:
        raise ValueError(f"its probe or step model is damaged ({error})") from error
    return sections


def fingerprint(path: FilePath) -> str | None:
    """Equal for files of equal content, whatever their names and times. None for a foreign one."""
    try:
        with open_for_reading(path) as file:
            return _fingerprint(file)
    except (ValueError, zipfile.BadZipFile):
        return None


def _fingerprint(file: BinaryIO) -> str:
    """The pickle, or the header, holds the checksums of all else."""
    if (kind := kind_of(file)) is Kind.SAFETENSORS:
        return hashlib.sha256(safetensors.header(file)).hexdigest()
    if kind not in TORCH_ZIPS:
        raise ValueError(_OF_ANOTHER_KIND[kind])
    with zipfile.ZipFile(file) as archive:
        pickled = read_member(archive, pickle_in(archive).filename, MAX_PICKLE_BYTES)
        return hashlib.sha256(pickled).hexdigest()


def _require_checksum(what: str, recorded: object, content: object) -> None:
    if recorded != _checksum(content):
        raise ValueError(f"the checksum of {what} is wrong, so it was damaged or edited.")


def is_ours(content: object) -> bool:
    return isinstance(content, dict) and MARKER in content


def _checksum(content: object) -> str:
    """Over the values as they were read, so that no damage to the container can slip by."""
    digest = hashlib.sha256()
    budget = MAX_PICKLE_BYTES  # shared references could otherwise make a small file endless

    def visit(value: object) -> None:
        nonlocal budget
        if (budget := budget - 16) < 0:
            raise ValueError("it is past the limit on metadata.")
        if isinstance(value, torch.Tensor):
            if value.nbytes > value.untyped_storage().nbytes():
                raise ValueError("it holds a tensor that is larger than its data.")
            digest.update(f"{value.dtype}{tuple(value.shape)}".encode())
            flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
            digest.update(flat.view(torch.uint8).numpy().data)
        elif isinstance(value, Mapping | list | tuple):
            digest.update(f"[{len(value)}".encode())
            for item in value.items() if isinstance(value, Mapping) else value:
                visit(item)
        elif value is None or type(value) in (bool, int, float, str, bytes):
            digest.update(f"{value!a},".encode())
        else:
            raise TypeError(f"A checkpoint holds only plain data, not {type(value).__name__}.")

    visit(content)
    return digest.hexdigest()


def system_info() -> dict[str, str]:
    from importlib import metadata  # slow to import

    info = {
        "torchnorm": sys.modules["torchnorm"].__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else "none in use",
    }
    for package in ("numpy", "gymnasium", "mujoco", "numba", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            info[package] = metadata.version(package)
    return info
