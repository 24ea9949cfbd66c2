"""torchnorm's own files: plain data with a version and checksums."""

import contextlib
import hashlib
import platform
import sys
from collections.abc import Mapping
from typing import Any

import torch

from torchnorm.files.atomic import replacing
from torchnorm.files.errors import FilePath, blaming
from torchnorm.files.limits import MAX_PICKLE_BYTES, open_for_reading, read_torch_zip

FORMAT_VERSION = 1
MARKER = "torchnorm_format"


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
