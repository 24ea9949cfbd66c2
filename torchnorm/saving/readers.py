"""`open_file`: the one place that asks which reader a file needs."""

from collections.abc import Callable
from typing import Any

from torch import nn

from torchnorm import files
from torchnorm.files.kinds import Kind, kind_of
from torchnorm.importers.exported import FORMATS
from torchnorm.policy.conversion import is_sb3_model
from torchnorm.saving.checkpoints import Checkpoint, ExportedFile
from torchnorm.saving.saved_file import SavedFile
from torchnorm.saving.sb3_reader import LiveSB3Model, SB3Zip

Reader = Callable[[files.FilePath, Kind, nn.Module | None, bool], SavedFile]
READERS: dict[Kind, Reader] = {
    **dict.fromkeys(Kind, Checkpoint),
    **dict.fromkeys(FORMATS, ExportedFile),
    Kind.SB3_MODEL: SB3Zip,
}


def open_file(source: Any, into: nn.Module | None = None, needs_probe: bool = False) -> SavedFile:
    """Reads a file, or a live SB3 model.

    Args:
        source: The path, or the model.
        into: The module to fill, in place of building an agent.
        needs_probe: Whether a probe that cannot be used is an error. Otherwise it is left out, with
            a warning.
    """
    if into is not None and not isinstance(into, nn.Module):
        raise TypeError(f"into= takes an nn.Module, got {type(into).__name__}.")
    if is_sb3_model(source):
        return LiveSB3Model(source, into, needs_probe)
    with files.blaming(source), files.open_for_reading(source) as file:
        kind = kind_of(file)
    return READERS[kind](source, kind, into, needs_probe)
