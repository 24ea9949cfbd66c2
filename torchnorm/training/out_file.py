"""The file that a run saves to, guarded against other runs."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from torchnorm import files
from torchnorm.files import archive
from torchnorm.files.atomic import hidden_stem, lock


class OutFile:
    def __init__(self, path: files.FilePath, overwrite: bool) -> None:
        self.name, self.path, self.overwrite = os.fspath(path), files.resolved(path), overwrite
        self.steps: int | None = None  # of the run in the file, once that is this one
        self._fingerprint: str | None = None

    def claim(self, fingerprint: str, steps: int) -> None:
        """Record that this run has just read or written the file, and so may replace it."""
        self._fingerprint, self.steps = fingerprint, steps

    def _is_anothers(self) -> bool:
        if self.overwrite or not self.path.is_file():
            return False
        return self._fingerprint is None or archive.fingerprint(self.path) != self._fingerprint

    def require_ours(self) -> None:
        if self._is_anothers():
            state = "exists" if self._fingerprint is None else "was changed by something else"
            raise FileExistsError(
                f"{self.name} {state}. Resume it, choose another file, or allow overwriting with "
                "overwrite=True or --overwrite."
            )

    def save(self, write: Callable[[Path], str], steps: int) -> None:
        """If another run has replaced the file meanwhile, this one saves beside it instead."""
        if self._is_anothers():
            beside = self.path.with_stem(f"{self.path.stem}.step_{steps}.{os.getpid()}")
            write(beside)
            raise FileExistsError(
                f"{self.name} was changed by something else during this run, and is left alone. "
                f"This run is saved as {beside}."
            )
        self.claim(write(self.path), steps)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Without a lock, as on some clusters, each save still checks that the file is ours."""
        with contextlib.ExitStack() as held:
            is_free = None
            with contextlib.suppress(OSError):  # saving names an unwritable folder
                self.path.parent.mkdir(parents=True, exist_ok=True)
                marker = self.path.with_name(f"{hidden_stem(self.path)}.lock")
                is_free = lock(held.enter_context(open(marker, "ab")))
            if is_free is False:
                raise FileExistsError(
                    f"Another run is training into {self.name}. Stop it, or choose another file."
                )
            self.require_ours()
            yield
