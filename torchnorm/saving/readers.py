"""`open_file`: the one place that asks which reader a file needs."""

from collections.abc import Callable
from typing import Any

from torch import nn

from torchnorm import files
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.exported import FORMATS
from torchnorm.policy.conversion import is_sb3_model
from torchnorm.saving.checkpoints import Checkpoint
from torchnorm.saving.exported_files import ExportedFile
from torchnorm.saving.saved_file import OpenOptions, SavedFile
from torchnorm.saving.sb3_reader import LiveSB3Model, SB3Zip

Reader = Callable[[files.FilePath, Kind, OpenOptions], SavedFile]
READERS: dict[Kind, Reader] = {
    **dict.fromkeys(Kind, Checkpoint),
    **dict.fromkeys(FORMATS, ExportedFile),
    Kind.SB3_MODEL: SB3Zip,
}


def open_file(
    source: Any, into: nn.Module | None = None, needs_probe: bool = False, **others: Any
) -> SavedFile:
    """Reads a file, or a live SB3 model. The other arguments are the fields of `OpenOptions`."""
    if into is not None and not isinstance(into, nn.Module):
        raise TypeError(f"into= takes an nn.Module, got {type(into).__name__}.")
    options = OpenOptions(into, needs_probe, **others)
    if is_sb3_model(source):
        return LiveSB3Model(source, options)
    with files.blaming(source), files.open_for_reading(source) as file:
        kind = kind_of(file)
    return READERS[kind](source, kind, options)
