"""Reads and writes files: atomically, with a version and a checksum, never running their code."""

import contextlib
import hashlib
import os
import platform
import secrets
import shutil
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

FORMAT_VERSION = 1
MARKER = "torchnorm_format"
MAX_PICKLE_BYTES = 1 << 26
MAX_MEMBERS = 100_000

FilePath = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file is missing, damaged, foreign or too new, or does not fit."""


@contextlib.contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Reports whatever goes wrong while a file's content is interpreted as that file's fault."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:400]
        if not isinstance(error, ValueError | RuntimeError | OSError) or not detail:
            detail = f"it is damaged or of another kind ({type(error).__name__}: {detail})"
        raise CheckpointError(f"Cannot load {os.fspath(path)}: {detail}") from error


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {os.fspath(path)}: it is not a regular file.")
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial)
        os.replace(partial, target)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save rewraps it
        if not isinstance(cause, OSError):
            raise
        message = f"Cannot write {os.fspath(path)}: {cause.strerror or cause}."
        raise OSError(f"{message} Any earlier file there is unchanged.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write(path: FilePath, content: dict[str, Any]) -> None:
    content = {MARKER: FORMAT_VERSION, "system": system_info(), **content}
    content["checksum"] = _checksum(content)
    with replacing(path) as file:
        torch.save(content, file)


def read(path: FilePath) -> Any:
    """The content of any `torch.save` file of plain data, on the CPU."""
    with blaming(path), open_for_reading(path) as file:
        content = read_torch_zip(file)
        if is_ours(content):
            if content[MARKER] != FORMAT_VERSION:
                raise ValueError(
                    f"it has format version {content[MARKER]!r}, and this torchnorm reads "
                    f"{FORMAT_VERSION}. If a newer torchnorm saved it, upgrade."
                )
            if content.pop("checksum", None) != _checksum(content):
                raise ValueError("its checksum is wrong, so it was damaged or edited after saving.")
    return content


def is_ours(content: Any) -> bool:
    return isinstance(content, dict) and MARKER in content


def open_for_reading(path: FilePath) -> BinaryIO:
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
        if pickles[0].CRC and (broken := archive.testzip()):
            raise ValueError(f"it is damaged in {broken!r}.")
    except zipfile.BadZipFile as error:
        raise ValueError("it is truncated or damaged.") from error


def _checksum(content: Any) -> str:
    """Over the values as they were read, so that no damage to the container can slip by."""
    digest = hashlib.sha256()
    budget = MAX_PICKLE_BYTES  # shared references could otherwise make a small file endless

    def visit(value: Any) -> None:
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
