"""Reading and writing: atomically, within limits, and never running a file's code."""

from torchnorm.files.atomic import replacing, resolved
from torchnorm.files.opening import (
    CheckpointError,
    FilePath,
    blaming,
    open_for_reading,
    read_member,
)

__all__ = [
    "CheckpointError",
    "FilePath",
    "blaming",
    "open_for_reading",
    "read_member",
    "replacing",
    "resolved",
]
