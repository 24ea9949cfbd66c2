"""One kind of error for every file that cannot be loaded, which names the file."""

import contextlib
import os
from collections.abc import Iterator

FilePath = str | os.PathLike[str]


class CheckpointError(ValueError):
    """A file cannot be loaded: it is missing, damaged, of another kind, too new, or unsuitable."""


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
        raise CheckpointError(f"Cannot load {os.fspath(path)}: {detail}") from error
