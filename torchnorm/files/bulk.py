"""Large tensors, such as a replay buffer, as members of the zip beside those of `torch.save`.

`torch.load` passes them over, and they are written and read piece by piece.
"""

import contextlib
import hashlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchnorm.files.opening import FilePath, open_for_reading

BULK_FOLDER = "/torchnorm_bulk/"  # its members are checked when they are read
PIECE_BYTES = 1 << 22


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose bytes are its values in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The bytes of a contiguous tensor, as views."""
    if tensor.numel():
        yield from tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).split(PIECE_BYTES)


def write(archive: zipfile.ZipFile, name: str, tensor: Tensor) -> dict[str, object]:
    """Adds a tensor, and describes the bytes that were written, whatever it holds by then."""
    checksum, member = hashlib.sha256(), zipfile.ZipInfo(f"archive{BULK_FOLDER}{name}")
    with archive.open(member, "w", force_zip64=True) as target:
        for piece in _pieces(tensor.contiguous()):
            checksum.update(content := piece.to("cpu", copy=True).numpy().data)
            target.write(content)
    return {"dtype": str(tensor.dtype), "shape": [*tensor.shape], "sha256": checksum.hexdigest()}


def _member_name(archive: zipfile.ZipFile, name: str) -> str:
    return archive.infolist()[0].filename.partition("/")[0] + BULK_FOLDER + name


class Stored:
    """A tensor that is still in its file."""

    def __init__(self, path: FilePath, name: str, description: dict[str, Any]) -> None:
        self.path, self._name = path, name
        self._dtype, self._checksum = description["dtype"], description["sha256"]
        self.shape = torch.Size(description["shape"])

    def read(self, archive: zipfile.ZipFile, target: Tensor | None = None) -> None:
        """Without a `target`, it is only checked."""
        try:
            member = archive.getinfo(_member_name(archive, self._name))
        except KeyError:
            raise ValueError(
                "its stored transitions are missing. torch.load and torch.save leave them out, "
                "so copy a run's file as a file."
            ) from None
        if target is not None and (self._dtype, member.file_size) != (
            str(target.dtype),
            target.nbytes,
        ):
            raise ValueError(f"its {self._name} has another size or dtype than it should.")
        checksum, pieces = hashlib.sha256(), None if target is None else _pieces(target)
        with contextlib.suppress(zipfile.BadZipFile), archive.open(member) as source:
            while content := bytearray(source.read(PIECE_BYTES)):
                checksum.update(content)
                if pieces is not None:
                    next(pieces).copy_(torch.frombuffer(content, dtype=torch.uint8))
        if checksum.hexdigest() != self._checksum:
            raise ValueError(f"the checksum of its {self._name} is wrong, so it was damaged.")


def require_intact(sources: list[Stored]) -> None:
    if sources:
        with open_for_reading(sources[0].path) as file, zipfile.ZipFile(file) as archive:
            for source in sources:
                source.read(archive)


def copy_into(targets: Mapping[str, Tensor], sources: Mapping[str, Tensor | Stored]) -> None:
    """All at once, since opening a zip takes as long as it has members."""
    with contextlib.ExitStack() as cleanup:
        archive = None
        for name, target in targets.items():
            if (source := sources[name]).shape != target.shape:
                raise ValueError(
                    f"it holds shape {[*source.shape]} where {[*target.shape]} belongs."
                )
            if isinstance(source, Stored):
                archive = archive or zipfile.ZipFile(
                    cleanup.enter_context(open_for_reading(source.path))
                )
                source.read(archive, target)
            else:
                target.copy_(source)
