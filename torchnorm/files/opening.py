"""Opens files and zip members within fixed limits. Any failure is an error that names the file."""

import codecs
import contextlib
import os
import zipfile
from collections.abc import Iterator
from typing import BinaryIO

FilePath = str | os.PathLike[str]
MAX_PICKLE_BYTES = 1 << 26
CUT_OFF = "it is truncated or damaged at its end, as a cut-off download is."


class CheckpointError(ValueError):
    """A file cannot be loaded: it is missing, damaged, of another kind, too new, or unsuitable."""

    reason = ""  # the message without the file's name


@contextlib.contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turns any error inside the context into a `CheckpointError` that names `path`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        detail = " ".join(str(error).split())[:400]
        if not isinstance(error, ValueError | RuntimeError | OSError | ImportError) or not detail:
            detail = f"it is damaged or of another kind ({type(error).__name__}: {detail})"
        refusal = CheckpointError(f"Cannot load {os.fspath(path)}: {detail}")
        refusal.reason = detail
        raise refusal from error


def open_for_reading(path: FilePath) -> BinaryIO:
    path = os.path.expanduser(path)
    if not os.path.isfile(path):
        if os.path.isdir(path):
            raise ValueError("it is not a file, but a folder. Name one of the files in it.")
        raise ValueError("it is not a file." if os.path.exists(path) else "there is no such file.")
    if os.path.getsize(path) == 0:
        raise ValueError("the file is empty.")
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(open(path, "rb"))
        _refuse_failed_download(file.read(1024))
        file.seek(0)
        on_failure.pop_all()
    return file


def _refuse_failed_download(start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            "it is a Git LFS pointer, which only stands for the file. Fetch that with "
            "`git lfs pull`, or through the site's download button."
        )
    text = start.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if text.startswith((b"<!doctype html", b"<html", b"<head", b"<body", b"<!--")):
        raise ValueError("it is an HTML page. Download the raw file, not the page that shows it.")


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    member = archive.getinfo(name)
    if member.file_size > limit:
        raise ValueError(f"its {name!r} unpacks past the limit of {limit >> 20} MiB.")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"its {name!r} is compressed in a way that cannot be bounded.")
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # a bare read() inflates past a false size
