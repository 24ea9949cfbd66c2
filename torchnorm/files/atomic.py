"""Writes a file whole or not at all."""

import contextlib
import glob
import hashlib
import os
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from torchnorm.files.opening import FilePath

_PAUSES = 0.01, 0.03, 0.1, 0.3, 0.6, 1, 1, 2  # seconds before each new try to replace a file


def resolved(path: FilePath) -> Path:
    """The file that `path` means now, whatever the working directory becomes."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def hidden_stem(path: Path) -> str:
    """How the files that go with `path` start: short enough to add to, and its alone."""
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    return f".{path.name}" if len(path.name) <= 50 else f".{path.name[:50]}.{digest}"


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    target = resolved(path)
    _require_replaceable(target, os.fspath(path))
    stem = hidden_stem(target)
    partial = target.with_name(f"{stem}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(target.parent, stem)
        with open(partial, "x+b") as file:
            if sys.platform != "win32":  # there an open file cannot be deleted anyway
                lock(file)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            if sys.platform == "win32":
                file.close()  # it cannot rename an open file
            _replace_when_free(partial, target)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save rewraps it
        if not isinstance(cause, OSError):
            raise
        message = f"Cannot write {os.fspath(path)}: {cause.strerror or cause}."
        raise OSError(f"{message} Any earlier file there is unchanged.") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _replace_when_free(partial: Path, target: Path) -> None:
    """Windows refuses while another program, such as a virus scanner, has either file open."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(partial, target)
        time.sleep(pause)
    beside = target.with_name(f"{target.stem}.new_{secrets.token_hex(2)}{target.suffix}")
    shutil.copyfile(partial, beside)
    raise OSError(f"another program keeps it open, so the new file is {beside.name}")


def _require_replaceable(target: Path, name: str) -> None:
    if not target.exists():
        return
    if not target.is_file():
        raise OSError(f"Cannot write {name}: it is not a regular file.")
    # Renaming onto a file asks only the folder's permission.
    if not (target.stat().st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
        raise PermissionError(f"Cannot write {name}: it is read-only. Choose another file.")


def lock(file: BinaryIO) -> bool | None:
    """Marks a file as in use while this process has it open, and however the process ends.

    False if another has marked it, and None where the file system has no locks.
    """
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def _remove_abandoned(folder: Path, stem: str) -> None:
    """What killed saves left behind. An empty one may be about to be claimed."""
    for partial in folder.glob(f"{glob.escape(stem)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            with open(partial, "r+b") as file:
                is_abandoned = os.path.getsize(partial) and lock(file)
            if is_abandoned:
                partial.unlink()
